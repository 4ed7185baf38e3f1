"""Writing to a run's streams, from its steps."""

from collections.abc import AsyncIterable
from typing import Any, Generic, Self, TypeVar, overload

from tarry.codec import encoding
from tarry.codec.custom import register_serializable
from tarry.codec.typed import ANY, Codec, codec_for
from tarry.errors import (
    ContextError,
)
from tarry.model import limits
from tarry.runtime.current import Outlet, body_or_none, step_scope, whose

T = TypeVar("T")


def name_for(namespace: str | None) -> str:
    return "default" if namespace is None else limits.check_name("stream namespace", namespace)


class WorkflowWritable(Generic[T]):
    """One of a run's streams. A workflow may hold it and pass it on; only a step can write."""

    def __init__(self, run_id: str, name: str, codec: Codec = ANY, reentrant: bool = True) -> None:
        self.run_id = run_id
        self.name = name
        self._codec = codec
        self._reentrant = reentrant

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WorkflowWritable) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[str, str]:
        return self.run_id, self.name

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """As an argument annotated `WorkflowWritable[Token]`, it arrives carrying that type."""
        from pydantic_core import core_schema

        (carried,) = getattr(source, "__args__", (None,))
        return core_schema.no_info_after_validator_function(
            lambda writable: writable.with_type(carried), core_schema.is_instance_schema(cls)
        )

    def with_type(self, type: Any) -> "WorkflowWritable[Any]":
        return WorkflowWritable(self.run_id, self.name, codec_for(type), self._reentrant)

    @staticmethod
    def _outlet() -> Outlet | None:
        """A step that is called plainly has none, and no reader."""
        scope = None if body_or_none() else step_scope.get()
        if scope is None:
            raise ContextError("Only a step can write to a stream. Pass the writable to one.")
        return scope.outlet

    async def write(self, value: T) -> None:
        """Appends one chunk. It is durable after `drain()`, or else before the step is."""
        outlet = self._outlet()
        is_typed = self._codec is not ANY
        data = self._codec.encode(value, "chunk") if is_typed else encoding.encode(value, "chunk")
        if outlet is not None:
            await outlet.send(self._key(), "write", data)

    async def write_from(self, source: AsyncIterable[T]) -> None:
        async for value in source:
            await self.write(value)

    async def drain(self) -> None:
        if outlet := self._outlet():
            await outlet.send(self._key(), "drain")

    async def close(self) -> None:
        if outlet := self._outlet():
            await outlet.send(self._key(), "close")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        # Unless told otherwise, a step that fails leaves the stream open for its next attempt.
        if kind is None or not self._reentrant:
            await self.close()


# The names that `vercel.workflow` has for what a workflow holds, and for what a step holds.
WorkflowStreamHandle = WorkflowWritable
WorkflowStreamWriter = WorkflowWritable

register_serializable(
    WorkflowWritable,
    class_id="tarry.WorkflowWritable",
    serialize=WorkflowWritable._key,
    deserialize=lambda key: WorkflowWritable(*key),
)


@overload
def get_writable(
    *, type: type[T], namespace: str | None = None, reentrant_ctx_on_err: bool = True
) -> WorkflowWritable[T]: ...
@overload
def get_writable(
    *, type: Any = None, namespace: str | None = None, reentrant_ctx_on_err: bool = True
) -> WorkflowWritable[Any]: ...
def get_writable(
    *, type: Any = None, namespace: str | None = None, reentrant_ctx_on_err: bool = True
) -> WorkflowWritable[Any]:
    where = whose()
    if where is None:
        raise ContextError("get_writable() works only in a workflow or a step.")
    return WorkflowWritable(
        where.run_id, name_for(namespace), codec_for(type), reentrant_ctx_on_err
    )
