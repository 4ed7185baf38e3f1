"""A run's streams: written by its steps, and read as they grow."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, overload

from tarry.client import connection
from tarry.client.connection import Client
from tarry.codec import encoding
from tarry.codec.custom import register_serializable
from tarry.codec.typed import ANY, Codec, codec_for
from tarry.errors import (
    ContextError,
    EntityConflictError,
    RunNotFoundError,
    TypeValidationError,
    UsageError,
)
from tarry.model import bounds, ids, limits
from tarry.runtime.current import StepScope, body_or_none, step_scope, whose
from tarry.store import reading
from tarry.store.backend import UnavailableError
from tarry.store.rules.streams import WriteStream
from tarry.store.waking.notices import RunLeft, StreamWritten

T = TypeVar("T")


@dataclass(frozen=True)
class StreamInfo:
    tail_index: int  # -1 before anything is written
    done: bool


def name_for(namespace: str | None) -> str:
    return "default" if namespace is None else limits.check_name("stream namespace", namespace)


class _Buffer:
    """What one attempt has written to one stream, on its way to the store in order."""

    def __init__(self, scope: StepScope, run_id: str, name: str) -> None:
        self._client = connection.current()
        self._run_id, self._name = run_id, name
        self._step_id, self._step_run_id = scope.step_id, scope.run_id
        self._worker = scope.worker_id or ""
        self._values: list[bytes] = []
        self._size = 0
        self._closing = self._closed = False
        self._sending: asyncio.Task[None] | None = None
        self._request: WriteStream | None = None

    def disown(self) -> None:
        self._worker = ""
        if self._request is not None:  # it may yet be repeated
            self._request.worker = ""

    # A plain `def` step calls these from a loop of its own, which ends before the sending does.

    async def write(self, value: bytes) -> None:
        await self._client.run(self._write(value))

    async def close(self) -> None:
        await self._client.run(self._close())

    async def drain(self) -> None:
        await self._client.run(self._drain())

    async def _write(self, value: bytes) -> None:
        if self._closed:
            raise EntityConflictError(f"The stream {self._name!r} is closed.")
        self._values.append(value)
        self._size += len(value)
        sending = self._send_soon()
        if (
            sending.done()
            or len(self._values) >= bounds.STREAM_BUFFER_CHUNKS
            or self._size >= bounds.STREAM_BUFFER_BYTES
        ):
            await self._drain()

    async def _close(self) -> None:
        if not self._closed:
            self._closing = self._closed = True
            self._send_soon()
        await self._drain()

    async def _drain(self) -> None:
        if (sending := self._sending) is not None:
            await asyncio.wait([sending])  # not shield(), which logs the error if this is cancelled
            sending.result()

    def _send_soon(self) -> asyncio.Task[None]:
        if self._sending is None:  # after a failure it stays, so that nothing overtakes the gap
            self._sending = asyncio.create_task(self._send())
            # A step that is cut off never asks how it went.
            self._sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._sending

    async def _send(self) -> None:
        store = self._client.store
        while self._values or self._closing:
            request = self._request = WriteStream(
                run_id=self._run_id,
                name=self._name,
                write_id=ids.new_id(store.clock.now()),
                values=self._values,
                close=self._closing,
                step_id=self._step_id,
                step_run_id=self._step_run_id,
                worker=self._worker,
            )
            self._values, self._size, self._closing = [], 0, False
            while True:
                try:
                    await store.call(request)
                    break
                except UnavailableError:  # an outage costs the step no attempt
                    request.repeated = True
        self._sending = None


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

    def _buffer(self) -> _Buffer | None:
        scope = None if body_or_none() else step_scope.get()
        if scope is None:
            raise ContextError("Only a step can write to a stream. Pass the writable to one.")
        if scope.worker_id is None:  # a step that is called plainly has no reader
            return None
        if self._key() not in scope.writers:
            scope.writers[self._key()] = _Buffer(scope, *self._key())
        return scope.writers[self._key()]  # type: ignore[no-any-return]

    async def write(self, value: T) -> None:
        """Appends one chunk. It is durable after `drain()`, or else before the step is."""
        buffer = self._buffer()
        is_typed = self._codec is not ANY
        data = self._codec.encode(value, "chunk") if is_typed else encoding.encode(value, "chunk")
        if buffer is not None:
            await buffer.write(data)

    async def write_from(self, source: AsyncIterable[T]) -> None:
        async for value in source:
            await self.write(value)

    async def drain(self) -> None:
        if buffer := self._buffer():
            await buffer.drain()

    async def close(self) -> None:
        if buffer := self._buffer():
            await buffer.close()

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


async def _page(
    client: Client, run_id: str, name: str, first: int, count: int
) -> tuple[StreamInfo, list[bytes]]:
    rows = await client.store.read(
        "stream_page", run_id=run_id, name=name, first=first, upto=first + count
    )
    if not rows:
        raise RunNotFoundError(run_id)
    ended_at, length, closed, _ = rows[0]
    state = StreamInfo((length or 0) - 1, bool(closed) or ended_at is not None)
    return state, [row[3] for row in rows if row[3] is not None]


async def info(client: Client, run_id: str, name: str) -> StreamInfo:
    return (await _page(client, run_id, name, 0, 0))[0]


async def names(client: Client, run_id: str) -> list[str]:
    await reading.run(client.store, run_id)
    return [name for (name,) in await client.store.read("streams", run_id=run_id)]


async def _next_chunks(
    client: Client, run_id: str, name: str, first: int, count: int
) -> list[bytes]:
    """Waits for chunks from `first` on. None come once the stream has ended."""
    with client.store.switchboard.watch((StreamWritten, run_id), (RunLeft, run_id)) as watch:
        while True:
            state, values = await _page(client, run_id, name, first, count)
            if values or state.done:
                return values
            await watch.wait()


async def read_stream(
    run_id: str, name: str, *, type: Any = None, start_index: int | None = None
) -> AsyncGenerator[Any, None]:
    """A stream's chunks from `start_index` on, which counts from the end if it is negative."""
    client, codec = connection.current(), codec_for(type)
    limits.check_name("run id", run_id)
    limits.check_name("stream name", name)
    if start_index is not None and not (isinstance(start_index, int) and abs(start_index) < 2**62):
        raise UsageError(f"start_index must be the place of a chunk, not {start_index!r:.40}.")
    first, count = start_index or 0, 4
    if first < 0:
        first = max(0, (await client.run(info(client, run_id, name))).tail_index + 1 + first)
    while values := await client.run(
        client.waiting_for(_next_chunks(client, run_id, name, first, count))
    ):
        first += len(values)
        count = max(
            1,
            min(
                bounds.STREAM_PAGE_CHUNKS,
                4 * count,
                bounds.STREAM_PAGE_BYTES // max(map(len, values)),
            ),
        )
        for value in values:
            yield codec.decode(value, "chunk")


async def only_bytes(chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(chunks):
        async for chunk in chunks:
            if not isinstance(chunk, bytes):
                raise TypeValidationError(f"A chunk is {type(chunk).__name__}, not bytes.")
            yield chunk
