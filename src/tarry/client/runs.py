"""Starting runs, and the calls on one."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar, overload

from msgspec import Raw

from tarry.client import connection, reviving, stream_reading, streams
from tarry.client.connection import Client, on_client, perform
from tarry.client.info import RunInfo
from tarry.client.stream_reading import StreamInfo, StreamReader, read_stream
from tarry.codec import comparing, wire
from tarry.codec.custom import register_serializable
from tarry.codec.typed import ANY, Codec, codec_for
from tarry.errors import ContextError, FatalError, LimitError, UsageError
from tarry.model import events, limits
from tarry.model.commands import RunState
from tarry.model.events import AnyEvent, RunStatus
from tarry.runtime import endings, slips
from tarry.runtime.current import StepScope, body_or_none, whose
from tarry.runtime.definitions import Workflow
from tarry.store import deleting, reading
from tarry.store.rows import RunRow
from tarry.store.rules.attributes import Inspect, SetAttributes
from tarry.store.rules.ending import AwaitRun, Cancel
from tarry.store.rules.pausing import Pause, Unpause
from tarry.store.rules.starting import Start
from tarry.store.tx.request import Request
from tarry.store.waking.notices import RunLeft

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
_REASON_BYTES = 4096


class Run(Generic[T]):
    """A run's id, with the calls that can be made on it."""

    __slots__ = ("_codec", "run_id")

    def __init__(self, run_id: str, codec: Codec = ANY) -> None:
        self.run_id = run_id
        self._codec = codec

    def __repr__(self) -> str:
        return f"Run({self.run_id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.run_id == self.run_id

    def __hash__(self) -> int:
        return hash(self.run_id)

    async def status(self) -> RunStatus:
        return (await self._inspect()).status

    async def attributes(self) -> dict[str, str]:
        return (await self._inspect()).attributes

    async def info(self) -> RunInfo:
        return await on_client(_info, self.run_id)

    @overload
    async def state(self, type: type[S]) -> S | None: ...
    @overload
    async def state(self, type: Any = None) -> Any: ...
    async def state(self, type: Any = None) -> Any:
        """What the body last gave to `set_state()`, or None."""
        stored = await on_client(_state, self.run_id)
        return None if stored is None else codec_for(type).decode(stored, "the run's state")

    async def _inspect(self) -> RunState:
        if body_or_none():
            return await perform(Inspect(self.run_id), run_id=self.run_id)
        run = await on_client(_row, self.run_id)
        return RunState(run.status, run.extras().attributes)

    async def return_value(self) -> T:
        """Waits for the run to end. Raises WorkflowRunFailedError or RunCancelledError."""
        result: Any
        if body_or_none():
            result = await perform(AwaitRun(self.run_id), run_id=self.run_id)
        else:
            client = connection.current()
            ending = await client.run(client.waiting_for(self.run_id, _ending(client, self.run_id)))
            if not isinstance(ending, events.RunCompleted):
                raise endings.error_of(self.run_id, ending)
            result = ending.result
        try:
            return self._codec.decode(result, "the run's result")  # type: ignore[no-any-return]
        except FatalError as error:
            slips.mark_unreadable(error)
            raise

    async def events(self) -> list[AnyEvent]:
        """The run's current log."""
        return await on_client(_events, self.run_id)

    async def cancel(self, *, reason: str | None = None) -> None:
        """Lets running steps settle, then raises CancelledError in the body."""
        await perform(Cancel(self.run_id, _checked(reason)), run_id=self.run_id)

    async def terminate(self, *, reason: str | None = None) -> None:
        """Ends the run now, with no clean-up, and frees its tokens."""
        request = Cancel(self.run_id, _checked(reason), terminate=True)
        await perform(request, run_id=self.run_id, terminate=True)

    async def retry(self, *, force: bool = False) -> None:
        """Revives a failed run from where its failure began, or tries a stalled one now."""
        await on_client(_retry, self.run_id, force)

    async def pause(self, reason: str | None = None) -> None:
        """Holds the run. Its running steps finish and are recorded, and no other begins."""
        await on_client(_call, Pause(self.run_id, _checked(reason)))

    async def unpause(self) -> None:
        await on_client(_call, Unpause(self.run_id))

    async def rewind(self, seq: int, force: bool = False) -> None:
        """Has an ended, stalled or paused run go on from just before that event."""
        await on_client(_rewind, self.run_id, seq, force)

    async def delete(self) -> None:
        """Removes an ended run and its descendants for good, but for detached ones."""
        await on_client(_delete, self.run_id)

    def readable(
        self,
        *,
        type: Any = None,
        namespace: str | None = None,
        start_index: int | None = None,
        cursor: str | None = None,
    ) -> StreamReader[Any]:
        """What the run's steps write, until the stream is closed or the run ends."""
        name = streams.name_for(namespace)
        return read_stream(self.run_id, name, type=type, start_index=start_index, cursor=cursor)

    def readable_bytes(
        self,
        *,
        namespace: str | None = None,
        start_index: int | None = None,
        cursor: str | None = None,
    ) -> StreamReader[bytes]:
        name = streams.name_for(namespace)
        return StreamReader(self.run_id, name, stream_reading.only_bytes, start_index, cursor)

    async def stream_info(self, *, namespace: str | None = None) -> StreamInfo:
        return await on_client(stream_reading.info, self.run_id, streams.name_for(namespace))

    async def list_streams(self) -> list[str]:
        return await on_client(stream_reading.names, self.run_id)


register_serializable(Run, class_id="tarry.Run", serialize=lambda run: run.run_id, deserialize=Run)


def _checked(reason: str | None) -> str | None:
    if reason is not None and (size := limits.text_size("reason", reason)) > _REASON_BYTES:
        raise LimitError(f"The reason has {size:,} bytes; the limit is {_REASON_BYTES:,}.")
    return reason


async def _row(client: Client, run_id: str) -> RunRow:
    return await reading.run(client.store, run_id)


async def _state(client: Client, run_id: str) -> bytes | None:
    return await reading.state(client.store, run_id)


async def _events(client: Client, run_id: str) -> list[AnyEvent]:
    run = await reading.run(client.store, run_id)
    return [event async for page in reading.log(client.store, run) for event in page]


async def _ending(client: Client, run_id: str) -> events.Ending:
    asked_at = client.store.clock.now()
    with client.store.switchboard.watch((RunLeft, run_id)) as watch:
        if client.has_in_memory(run_id):
            await watch.wait(is_near=True)
        while True:
            # Word of an earlier ending may come late, when the run has since been revived.
            if (left := watch.first(RunLeft)) and left.ending and left.ending.time >= asked_at:
                return left.ending
            if ending := await reading.ending(client.store, run_id):
                return ending
            await watch.wait()


async def _info(client: Client, run_id: str) -> RunInfo:
    run = await reading.run(client.store, run_id)
    return RunInfo.of(run, (await reading.failures(client.store, [run])).get(run.id))


async def _call(client: Client, request: Request[None]) -> None:
    await client.store.call(request)


async def _retry(client: Client, run_id: str, force: bool) -> None:
    await reviving.retry(client.store, await reading.run(client.store, run_id), force=force)


async def _rewind(client: Client, run_id: str, seq: int, force: bool) -> None:
    await reviving.rewind(client.store, await reading.run(client.store, run_id), seq, force=force)


async def _delete(client: Client, run_id: str) -> None:
    await deleting.delete(client.store, run_id, client.outboxes())


def start_request(
    workflow: Workflow[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], now: int
) -> Start:
    if not isinstance(workflow, Workflow):
        raise UsageError(
            f"Only a function marked with @wf.workflow can be started, not {workflow!r:.80}. "
            "Pass the function and then its arguments, as in tarry.start(flow, 1)."
        )
    return Start(workflow.new_run(args, kwargs, now))


async def start(workflow: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
    """Starts a run, and returns once that is durable. In a workflow, the run is its child."""
    request = start_request(workflow, args, kwargs, connection.now())
    if body := body_or_none():
        # Without the defaults, so that the child may gain a parameter while its parent waits.
        given, older = workflow.signature.encode(args, kwargs), None
        if body.journal.format == 1:
            older = workflow.signature.encode_as_format_1(args, kwargs)
        is_same = partial(_is_same_start, workflow, given, older)
        run_id = await perform(request, is_same, **_as_logged(workflow, workflow.name, given))
    else:
        client = connection.current()
        run_id = await client.run(_start(client, request))
    return Run(run_id, workflow.signature.result)


def _as_logged(workflow: Workflow[..., Any], name: str, arguments: bytes) -> dict[str, Any]:
    return {"workflow": name, "arguments": Raw(arguments), "key": workflow.options.key}


def _is_same_start(
    workflow: Workflow[..., Any], given: bytes, in_format_1: bytes | None, recorded: bytes
) -> bool:
    forms = [(comparing.same, given), (comparing.same_as_unconverted, in_format_1)]
    return any(
        same(recorded, wire.pack(_as_logged(workflow, name, arguments)))
        for name in workflow.names
        for same, arguments in forms
        if arguments is not None
    )


async def _start(client: Client, request: Start) -> str:
    client.place(request)
    if client.store.telemetry is None:
        return await client.store.call(request)
    with client.store.telemetry.starting(request.run):
        return await client.store.call(request)


@overload
def get_run(run_id: str, type: type[T]) -> Run[T]: ...
@overload
def get_run(run_id: str, type: Any = None) -> Run[Any]: ...
def get_run(run_id: str, type: Any = None) -> Run[Any]:
    """The run with that id. Whether there is one shows at the first call on it."""
    return Run(limits.check_name("run id", run_id).strip(), codec_for(type))


async def set_attributes(
    attributes: Mapping[str, str] | None = None,
    /,
    *,
    allow_reserved_attributes: bool = False,
    **more: str,
) -> None:
    """Labels the current run, from its body or from a step."""
    changes = limits.as_attributes(attributes) | limits.as_attributes(more)
    await _change_attributes(changes, allow_reserved_attributes)


async def remove_attributes(*keys: str, allow_reserved_attributes: bool = False) -> None:
    await _change_attributes(dict.fromkeys(keys), allow_reserved_attributes)


async def _change_attributes(changes: Mapping[str, str | None], allow_reserved: bool) -> None:
    limits.check_attributes(changes, allow_reserved=allow_reserved)
    where = whose()
    if where is None:
        raise ContextError("Attributes are set from a workflow or a step.")
    if changes and where.run_id:  # a step that is called plainly has no run to label
        plain = {str.__str__(key): value and str.__str__(value) for key, value in changes.items()}
        worker = where.author if isinstance(where, StepScope) else None
        await perform(SetAttributes(where.run_id, plain, worker), changes=plain)
