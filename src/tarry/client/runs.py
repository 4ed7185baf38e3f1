"""Starting runs, and the calls on one."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar, overload

from msgspec import Raw

from tarry.client import connection, streams
from tarry.client.connection import Client, on_client, perform
from tarry.codec import comparing, decoding, wire
from tarry.codec.custom import register_serializable
from tarry.codec.typed import ANY, Codec, codec_for
from tarry.errors import ContextError, HookConflictError, LimitError, UsageError
from tarry.model import events, limits
from tarry.model.clock import to_datetime, to_micros
from tarry.model.commands import RunState
from tarry.model.events import AnyEvent, RunStatus
from tarry.model.failure import Failure
from tarry.runtime import endings
from tarry.runtime.current import StepScope, body_or_none, whose
from tarry.runtime.definitions import Workflow
from tarry.store import listing, reading
from tarry.store.rows import RunRow
from tarry.store.rules.attributes import Inspect, SetAttributes
from tarry.store.rules.ending import AwaitRun, Cancel
from tarry.store.rules.retry import Retry
from tarry.store.rules.starting import Start
from tarry.store.store import Store
from tarry.store.waking.notices import RunLeft

P = ParamSpec("P")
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
            ending = await client.run(client.waiting_for(_ending(client, self.run_id)))
            if not isinstance(ending, events.RunCompleted):
                raise endings.error_of(self.run_id, ending)
            result = ending.result
        return self._codec.decode(result, "the run's result")  # type: ignore[no-any-return]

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
        """Revives a failed run from where its failure began."""
        await on_client(_retry, self.run_id, force)

    def readable(
        self, *, type: Any = None, namespace: str | None = None, start_index: int | None = None
    ) -> AsyncGenerator[Any, None]:
        """What the run's steps write, until the stream is closed or the run ends."""
        name = streams.name_for(namespace)
        return streams.read_stream(self.run_id, name, type=type, start_index=start_index)

    def readable_bytes(
        self, *, namespace: str | None = None, start_index: int | None = None
    ) -> AsyncGenerator[bytes, None]:
        return streams.only_bytes(self.readable(namespace=namespace, start_index=start_index))

    async def stream_info(self, *, namespace: str | None = None) -> streams.StreamInfo:
        return await on_client(streams.info, self.run_id, streams.name_for(namespace))

    async def list_streams(self) -> list[str]:
        return await on_client(streams.names, self.run_id)


register_serializable(Run, class_id="tarry.Run", serialize=lambda run: run.run_id, deserialize=Run)


def _checked(reason: str | None) -> str | None:
    if reason is not None and (size := limits.text_size("reason", reason)) > _REASON_BYTES:
        raise LimitError(f"The reason has {size:,} bytes; the limit is {_REASON_BYTES:,}.")
    return reason


async def _row(client: Client, run_id: str) -> RunRow:
    return await reading.run(client.store, run_id)


async def _events(client: Client, run_id: str) -> list[AnyEvent]:
    run = await reading.run(client.store, run_id)
    return [event async for page in reading.log(client.store, run) for event in page]


async def _ending(client: Client, run_id: str) -> events.Ending:
    with client.store.switchboard.watch((RunLeft, run_id)) as watch:
        if client.has_in_memory(run_id):
            await watch.wait()
        while True:
            left = watch.first(RunLeft)
            if ending := (left and left.ending) or await reading.ending(client.store, run_id):
                return ending
            await watch.wait()


async def _retry(client: Client, run_id: str, force: bool) -> None:
    await retry(client.store, await reading.run(client.store, run_id), force=force)


async def retry(store: Store, run: RunRow, *, force: bool) -> None:
    """Does nothing if the run has been revived since that row was read."""
    ending = await reading.ending(store, run.id)
    tokens = _in_conflict(ending.failure) if isinstance(ending, events.RunFailed) else set()
    await store.call(Retry(run.id, force, run.log, tokens))


def _in_conflict(failure: Failure) -> set[str]:
    """The tokens of each HookConflictError that is part of the failure."""
    related = [failure]
    for each in related:
        related += [*each.members, *([each.cause] if each.cause else [])]
    return {
        decoding.decode_leniently(each.attributes["token"])
        for each in related
        if (each.module, each.name) == (HookConflictError.__module__, HookConflictError.__name__)
    }


def start_request(
    workflow: Workflow[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Start:
    if not isinstance(workflow, Workflow):
        raise UsageError(
            f"Only a function marked with @wf.workflow can be started, not {workflow!r:.80}. "
            "Pass the function and then its arguments, as in tarry.start(flow, 1)."
        )
    return Start(workflow.new_run(args, kwargs, connection.now()))


async def start(workflow: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
    """Starts a run, and returns once that is durable. In a workflow, the run is its child."""
    request = start_request(workflow, args, kwargs)
    if body := body_or_none():
        # Without the defaults, so that the child may gain a parameter while its parent waits.
        compared, is_same = _as_logged(workflow, workflow.signature.encode(args, kwargs)), None
        if body.journal.format == 1 and (
            older := workflow.signature.encode_as_format_1(args, kwargs)
        ):
            is_same = partial(
                comparing.same_as_unconverted, today=wire.pack(_as_logged(workflow, older))
            )
        run_id = await perform(request, is_same, **compared)
    else:
        client = connection.current()
        run_id = await client.run(_start(client, request))
    return Run(run_id, workflow.signature.result)


def _as_logged(workflow: Workflow[..., Any], arguments: bytes) -> dict[str, Any]:
    return {"workflow": workflow.name, "arguments": Raw(arguments), "key": workflow.options.key}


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
        worker = where.worker_id if isinstance(where, StepScope) else None
        await perform(SetAttributes(where.run_id, plain, worker), changes=plain)


@dataclass(frozen=True)
class RunInfo:
    run_id: str
    workflow: str
    status: RunStatus
    attributes: dict[str, str]
    key: str | None
    parent_run_id: str | None
    created_at: datetime
    ended_at: datetime | None

    @classmethod
    def of(cls, run: RunRow) -> "RunInfo":
        extras = run.extras()
        return cls(
            run.id,
            run.workflow,
            run.status,
            extras.attributes,
            extras.key[0] if extras.key else None,
            run.parent,
            to_datetime(run.created_at),
            None if run.ended_at is None else to_datetime(run.ended_at),
        )


async def list_runs(
    *,
    status: RunStatus | None = None,
    workflow: Workflow[..., Any] | str | None = None,
    key: str | None = None,
    attributes: Mapping[str, str] | None = None,
    limit: int | None = None,
    after: str | RunInfo | None = None,
) -> AsyncIterator[RunInfo]:
    """Runs that match every filter, newest first. `after` is the last run of an earlier listing."""
    if status is not None and status not in listing.STATUSES:
        raise UsageError(f"{status!r} is no status. Use one of {', '.join(listing.STATUSES)}.")
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UsageError(f"limit must be a whole number from 0, not {limit!r}.")
    attributes = limits.as_attributes(attributes)
    limits.check_attributes(attributes, allow_reserved=True)
    client = connection.current()
    if not isinstance(after, RunInfo | None):
        after = RunInfo.of(await on_client(_row, get_run(after).run_id))
    if not isinstance(workflow, Workflow | None):
        limits.text_size("workflow name", workflow)
    found = listing.runs(
        client.store,
        statuses=listing.STATUSES if status is None else (status,),
        workflow=workflow.name if isinstance(workflow, Workflow) else workflow,
        key=key if key is None else limits.check_name("start key", key),
        attributes=attributes,
        limit=limit,
        before=(2**62, "") if after is None else (to_micros(after.created_at), after.run_id),
    )

    async def next_run() -> RunRow | None:
        return await anext(found, None)

    while run := await client.run(next_run()):
        yield RunInfo.of(run)
