"""Finding a run, and summing it up."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tarry.client.info import RunFacts, facts_of
from tarry.errors import RunNotFoundError, UsageError, WorkflowRunFailedError
from tarry.model import events, limits
from tarry.model.failure import Failure
from tarry.operating import holds, timeline, waits
from tarry.operating.values import display, display_failure
from tarry.store import listing, reading
from tarry.store.rows import LimitRow, MailRow, RunRow, TokenRow, WorkRow
from tarry.store.store import Store

UNFINISHED: tuple[events.RunStatus, ...] = ("pending", "running", "stalled", "paused")
LISTED = 100  # of a run's hooks, children and inbox
_TAIL_EVENTS = 4096
_TAIL_BYTES = 8 * 2**20
_CANDIDATES = 4


@dataclass(frozen=True, kw_only=True)
class RunView(RunFacts):
    error: dict[str, Any] | None  # its type and the start of its message, in a list of runs
    worker_id: str | None  # of the worker that has it in memory
    event_count: int

    @classmethod
    def of(cls, run: RunRow, failure: Failure | None = None) -> "RunView":
        error = None if failure is None else display_failure(failure, brief=True)
        return cls(*facts_of(run), error=error, worker_id=run.owner, event_count=run.length)


class Summary(Struct):
    run: RunView
    arguments: Any
    result: Any
    state: Any
    error: dict[str, Any] | None  # type, message and traceback
    stall: holds.StallView | None
    pause: holds.PauseView | None
    cancel_reason: str | None
    waiting_for: list[waits.Wait]
    looked_from: int  # steps, timers and awaited runs that began before this event are not listed
    inbox: list[timeline.EventView]  # the first of what is accepted and not yet in the log
    inbox_count: int
    untaken: int  # payloads in the log that the body has not taken
    children: list[RunView]


async def find(store: Store, prefix: str) -> RunRow:
    """The one run whose id starts so, in either case."""
    prefix = limits.check_name("run id", prefix.strip())
    first, last = listing.prefix_range(prefix.upper())
    found = await store.read("run_ids_between", first=first, last=last, limit=_CANDIDATES + 1)
    if not found:
        raise RunNotFoundError(prefix)
    if len(found) > 1:
        some = ", ".join(run_id for (run_id,) in found[:_CANDIDATES])
        more = " and more" if len(found) > _CANDIDATES else ""
        raise UsageError(f"Several runs start with {prefix!r}: {some}{more}.")
    return await reading.run(store, found[0][0])


async def summary(store: Store, run: RunRow, *, brief: bool = False) -> Summary:
    """With `brief`, long arguments and results are cut short."""
    is_over = run.ended_at is not None
    window = 1 if is_over else max(1, min(_TAIL_EVENTS, _TAIL_BYTES * run.length // run.size))
    tail = await timeline.read(store, run, None, window)
    created = tail[0] if tail[0].seq == 0 else (await timeline.read(store, run, 0, 1))[0]
    hooks = await store.rows(TokenRow, "live_tokens_of_run", run_id=run.id, limit=LISTED)
    children = await store.rows(RunRow, "children_of_run", run_id=run.id, limit=LISTED)
    queued = [] if is_over or run.packed_extras is None else await _queued(store, run)
    inbox_count = run.mail_end - run.mail_taken
    fitting = max(1, min(LISTED, _TAIL_BYTES * inbox_count // max(1, run.mail_bytes)))
    mail = await store.rows(MailRow, "mail_of_run", run_id=run.id, limit=fitting)
    state = await reading.state(store, run.id) if run.extras().has_state else None
    ending = tail[-1] if isinstance(tail[-1], events.RunEnded) else None
    stall = run.extras().stall if run.status == "stalled" else None
    failure = getattr(ending or stall, "failure", None)
    return Summary(
        RunView.of(run),
        display(getattr(created, "arguments", None), brief=brief),
        display(getattr(ending, "result", None), brief=brief),
        display(state, brief=brief),
        failure and display_failure(failure),
        holds.stall_of(run),
        holds.pause_of(run),
        getattr(ending or run.extras().cancel, "reason", None),
        waits.waits(run, tail, hooks, queued, store.clock.now()),
        0 if is_over else tail[0].seq,
        [timeline.describe(events.decode_message(row.event)) for row in mail],
        inbox_count,
        run.buffered if ending is None else ending.untaken,
        [*map(RunView.of, children)],
    )


async def _queued(store: Store, run: RunRow) -> list[waits.Wait]:
    rows = await store.rows(WorkRow, "work_of_run", run_id=run.id, limit=LISTED)
    found = {
        line: LimitRow(*values)
        for line in {row.limit_line for row in rows if row.limit_line}
        for values in await store.read("limit", line=line)
    }
    return [wait for row in rows if (wait := waits.queued(row, found.get(row.limit_line or "")))]


async def listed(store: Store, **filters: Any) -> list[RunView]:
    found = listing.with_failures(store, listing.runs(store, **filters))
    return [RunView.of(*each) async for each in found]


async def diverged(store: Store) -> AsyncIterator[RunRow]:
    """The runs that failed because the code no longer matched their logs, newest first."""
    async for run in listing.runs(store, statuses=("failed",)):
        if run.error_code == "REPLAY_DIVERGENCE":
            yield run


async def failed_by_deploy(store: Store) -> list[RunRow]:
    """The diverged runs, and the parents that failed because they awaited one of those."""
    found = [run async for run in diverged(store)]
    seen = {run.id for run in found}
    for run in found:
        if run.parent is not None and run.parent not in seen:
            with suppress(RunNotFoundError):
                ending = await reading.ending(store, run.parent)
                if isinstance(ending, events.RunFailed) and _stems_from(ending.failure, run.id):
                    found.append(await reading.run(store, run.parent))
                    seen.add(run.parent)
    return found


def _stems_from(failure: Failure, run_id: str) -> bool:
    if failure.name == WorkflowRunFailedError.__name__:
        return bool(display(failure.attributes.get("run_id")) == run_id)
    return any(_stems_from(each, run_id) for each in (failure.cause, *failure.members) if each)
