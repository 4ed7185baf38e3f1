"""Summing up a run."""

from typing import Any

from msgspec import Struct

from tarry.codec import homes
from tarry.model import events
from tarry.operating import finding, holds, timeline, waits, workers
from tarry.operating.finding import RunView
from tarry.operating.values import display, display_failure
from tarry.store import listing, reading
from tarry.store.rows import CheckpointRow, LimitRow, MailRow, RunRow, TokenRow, WorkRow
from tarry.store.store import Store

LISTED = 100  # of a run's hooks, children and inbox
MOST_WAITS = 20
_TAIL_EVENTS = 4096


class Summary(Struct):
    run: RunView
    arguments: Any
    result: Any
    state: Any
    error: dict[str, Any] | None  # type, message, traceback, and a group's members
    stall: holds.StallView | None
    pause: holds.PauseView | None
    cancel_reason: str | None
    waiting_for: list[waits.Wait]
    looked_from: int  # steps, timers and awaited runs that began before this event are not listed
    inbox: list[timeline.EventView]  # the first of what is accepted and not yet in the log
    inbox_count: int
    untaken: int  # payloads in the log that the body has not taken
    children: list[RunView]  # the newest
    log: int  # the current one. continue_as_new, retry and rewind each begin another
    first_log: int  # that has not been pruned


async def summary(store: Store, run: RunRow, *, brief: bool = False) -> Summary:
    """With `brief`, long arguments and results are cut short."""
    is_over, extras = run.ended_at is not None, run.extras()
    window = 1 if is_over else timeline.fitting(run, _TAIL_EVENTS)
    tail = await timeline.read(store, run, None, window)
    created = tail[0] if tail[0].seq == 0 else (await timeline.read(store, run, 0, 1))[0]
    children = [each async for each in listing.runs(store, parent=run.id, limit=LISTED)]
    inbox_count = run.mail_end - run.mail_taken
    fitting = max(1, min(LISTED, timeline.MOST_BYTES * inbox_count // max(1, run.mail_bytes)))
    mail = await store.rows(MailRow, "mail_of_run", run_id=run.id, limit=fitting)
    inbox = [events.decode_message(row.event) for row in mail]
    ending = tail[-1] if isinstance(tail[-1], events.RunEnded) else None
    failure = getattr(
        ending or (extras.stall if run.status == "stalled" else None), "failure", None
    )
    return Summary(
        RunView.of(run, ending),
        display(getattr(created, "arguments", None), brief=brief),
        display(getattr(ending, "result", None), brief=brief),
        display(await reading.state(store, run.id) if extras.has_state else None, brief=brief),
        failure and display_failure(failure),
        holds.stall_of(run),
        holds.pause_of(run),
        getattr(ending or extras.cancel, "reason", None),
        [] if is_over else await _waits(store, run, [created, *tail], inbox, brief),
        0 if is_over else tail[0].seq,
        [*map(timeline.describe, inbox)],
        inbox_count,
        run.buffered if ending is None else ending.untaken,
        await finding.views(store, children),
        run.log,
        extras.first_log,
    )


async def _waits(
    store: Store,
    run: RunRow,
    tail: list[events.AnyEvent],
    inbox: list[events.AnyEvent],
    brief: bool,
) -> list[waits.Wait]:
    hooks = await store.rows(TokenRow, "live_tokens_of_run", run_id=run.id, limit=LISTED)
    work = await store.rows(WorkRow, "work_of_run", run_id=run.id, limit=LISTED)
    limits = {
        line: LimitRow(*values)
        for line in {row.limit_line for row in work if row.limit_line}
        for values in await store.read("limit", line=line)
    }
    dead, now = (await workers.roll(store)).dead, store.clock.now()
    found = waits.waits(run, waits.Scene(tail, inbox, hooks, work, limits, dead, now))
    for wait in found[:MOST_WAITS]:
        if wait.op is not None and isinstance(created := tail[0], events.RunCreated):
            logs = dict.fromkeys([run.log, waits.log_of_step(wait.op, created, tail)])
            step_ids = [f"{run.id}.{log}.{wait.op}" for log in logs]
            wait.checkpoint = display(await _checkpoint(store, run, step_ids), brief=brief)
    return found


async def _checkpoint(store: Store, run: RunRow, step_ids: list[str]) -> bytes | None:
    for step_id in step_ids:
        for row in await store.rows(CheckpointRow, "checkpoint", run_id=run.id, step_id=step_id):
            return homes.contents(row.value)
    return None
