"""Payload classes, and the hook that a workflow holds."""

from collections.abc import Generator
from types import GenericAlias, MethodType
from typing import Any, Generic, Self, TypeVar, overload

from tarry.client import connection, sending
from tarry.client.messages import ResumeMessage
from tarry.client.runs import Run, start_request
from tarry.client.sending import Hook
from tarry.codec import annotations, encoding, shapes
from tarry.codec.payloads import payload_codec
from tarry.codec.typed import codec_for
from tarry.errors import HookDisposedError, TypeValidationError, UsageError
from tarry.model import durations, limits
from tarry.model.durations import POST_TTL, Duration
from tarry.runtime.current import body_for
from tarry.runtime.definitions import BoundWorkflow
from tarry.runtime.hook import HookRecord
from tarry.store.rules.sending import Send

T = TypeVar("T")


class HookEvent(Generic[T]):
    """A hook, as its workflow holds it. Await it for one payload, or iterate for many."""

    def __init__(self, record: HookRecord) -> None:
        self._record = record

    @property
    def token(self) -> str:
        return self._record.token

    def __hash__(self) -> int:
        return self._record.rank

    def __await__(self) -> Generator[Any, None, T]:
        return self._record.take().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self._record.take()  # type: ignore[no-any-return]
        except HookDisposedError:
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._record.dispose()

    def dispose(self) -> None:
        """Frees the token, and takes no more payloads."""
        self._record.dispose()

    async def close(self) -> list[T]:
        """Disposes, and returns the payloads that were accepted and not yet taken."""
        return await self._record.close()

    async def get_conflict(self) -> Run[Any] | None:
        """Waits until the claim is decided. Returns the run that has the token, if another does."""
        owner = await self._record.conflict()
        return None if owner is None else Run(owner)

    def reply(self, payload: T, value: Any) -> None:
        """Answers the `ask()` that sent this payload. It does nothing if nobody asked."""
        self._record.reply(payload, encoding.encode(value, "the reply"))


def create_hook(
    payload_type: Any,
    token: str | None = None,
    metadata: Any = None,
    retain: Duration | None = None,
    webhook: bytes | None = None,
) -> HookRecord:
    return body_for(f"{payload_type.__name__}.wait()").hooks.create(
        None if token is None else limits.check_name("token", token),
        payload_codec(payload_type),
        metadata=None if metadata is None else encoding.encode(metadata, "metadata"),
        shape=shapes.shape_of(payload_type),
        retain=None if retain is None else durations.parse(retain),
        webhook=webhook,
    )


class _GenericPayload(GenericAlias):
    """`Reply[Item]`. Python's own alias would call `wait` on the bare class."""

    def __getattribute__(self, name: str) -> Any:
        if name != "wait":
            return super().__getattribute__(name)
        return MethodType(self.__origin__.wait.__func__, self)  # type: ignore[union-attr]


class BaseHook:
    """The base of a payload class, which is also a dataclass or a pydantic model."""

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if Generic in cls.__mro__ and not annotations.is_model(cls):
            type.__setattr__(cls, "__class_getitem__", classmethod(_GenericPayload))

    @classmethod
    def wait(
        cls, token: str | None = None, metadata: Any = None, retain: Duration | None = None
    ) -> HookEvent[Self]:
        """Registers a hook, in a workflow. Without a token, an unguessable one is made."""
        _check_class(cls)
        return HookEvent(create_hook(cls, token, metadata, retain))

    async def resume(
        self, token_or_hook: str | Hook, resume_id: str | None = None, wait: Duration | None = None
    ) -> Hook:
        """Delivers this payload, and returns once it is durable."""
        return await sending.resume(_request(self, token_or_hook, resume_id), wait)

    async def message(
        self, token_or_hook: str | Hook, resume_id: str | None = None
    ) -> ResumeMessage:
        """This as a message for `tarry.deliver()`, bound to today's hook. Writes nothing."""
        connection.current()  # refuses a workflow, as a message holds the real time
        send = _request(self, token_or_hook, resume_id)
        hook_id = send.hook_id or (await sending.get_hook_by_token(send.token)).hook_id
        return ResumeMessage(
            send.token, hook_id, send.resume_id, send.made_at, send.shape, send.payload, send.trace
        )

    async def post(
        self,
        token: str,
        resume_id: str | None = None,
        ttl: Duration = POST_TTL,
        start: BoundWorkflow[Any] | None = None,
    ) -> Run[Any] | None:
        """Delivers this payload, or keeps it for the next hook. Returns the token's owner."""
        send = post_request(self, token, resume_id, ttl, start, connection.now())
        owner = await sending.send(send)
        if owner is None:
            return None
        return Run(owner.run_id, start.workflow.signature.result) if start else Run(owner.run_id)

    @overload
    async def ask(
        self,
        token: str | Hook,
        timeout: Duration | None = None,
        resume_id: str | None = None,
        *,
        type: type[T],
        wait: Duration | None = None,
        start: BoundWorkflow[Any] | None = None,
    ) -> T: ...
    @overload
    async def ask(
        self,
        token: str | Hook,
        timeout: Duration | None = None,
        resume_id: str | None = None,
        type: Any = None,
        *,
        wait: Duration | None = None,
        start: BoundWorkflow[Any] | None = None,
    ) -> Any: ...
    async def ask(
        self,
        token: str | Hook,
        timeout: Duration | None = None,
        resume_id: str | None = None,
        type: Any = None,
        *,
        wait: Duration | None = None,
        start: BoundWorkflow[Any] | None = None,
    ) -> Any:
        """Delivers this payload, and waits for the workflow's `hook.reply()`.

        `wait` is as in `resume()`, and `start` as in `post()`.
        """
        client = connection.current()
        if start is None:
            send = sending.with_wait(_request(self, token, resume_id), wait)
        else:
            send = post_request(self, token, resume_id, POST_TTL, start, connection.now())
        limit = None if timeout is None else durations.parse(timeout)
        answer = await client.run(sending.ask(client, send, limit))
        if not answer:
            raise TypeValidationError(
                "The run skipped the payload: it does not fit the hook's type."
            )
        return codec_for(type).decode(answer, "the reply")


def _check_class(cls: Any) -> None:
    if not (hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__")):
        raise UsageError(f"{cls.__name__} must also be a @dataclass or a pydantic model.")


def post_request(
    payload: BaseHook,
    token: str | Hook,
    resume_id: str | None,
    ttl: Duration,
    start: BoundWorkflow[Any] | None,
    now: int,
) -> Send:
    send = _request(payload, token.token if isinstance(token, Hook) else token, resume_id, now)
    send.keep = durations.parse(ttl)
    if start is not None:
        if not isinstance(start, BoundWorkflow):
            raise UsageError("start= takes a workflow with its arguments: flow.bind(...).")
        send.start = start_request(start.workflow, start.args, start.kwargs, now)
        send.start.run.detached = True  # it serves every sender, not just the first
    return send


def _request(
    payload: BaseHook, target: str | Hook, resume_id: str | None, now: int | None = None
) -> Send:
    cls: type = type(payload)
    _check_class(cls)
    declared = getattr(payload, "__orig_class__", cls)
    codec = payload_codec(declared)
    data, shape = codec.encode(payload), shapes.shape_of(declared)
    if codec.needs_type_arguments(payload):
        shape = shapes.NEEDS_TYPE_ARGUMENTS
    return sending.request(target, data, shape, resume_id, now)
