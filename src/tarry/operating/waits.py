"""What a run is waiting for, worked out from its row and the end of its log. No I/O."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tarry.codec import decoding
from tarry.model import events, lines
from tarry.model.clock import to_datetime
from tarry.model.lines import Route
from tarry.store.rows import Called, LimitRow, RunRow, TokenRow, WorkRow
from tarry.store.rules.ending import AwaitRun
from tarry.store.rules.work import is_admitted

Kind = Literal[
    "worker", "start", "cancel", "hook", "step", "retry", "run", "timer", "limit", "slot"
]


class Wait(Struct):
    kind: Kind
    subject: str | None = None  # the token, the step or the other run
    since: datetime | None = None
    until: datetime | None = None
    # False for a timer that the body may have cancelled, which format 1 did not record.
    certain: bool = True
    # Of a step, or the run itself, that waits for a limit or a slot.
    limit: str | None = None
    per: str | None = None
    queue: str | None = None


def queued(row: WorkRow, limit: LimitRow | None) -> Wait | None:
    name, since = row.call().name if row.name else None, to_datetime(row.since)
    if row.line is None:
        return Wait("step", name, since) if name and row.called != Called.OFF else None
    if not is_admitted(row):
        return Wait("limit", name, since, limit=row.limit_name, per=limit.per if limit else None)
    queue = Route.of(row.route).queue
    return Wait("slot", name, since, queue=lines.DEFAULT_QUEUE if queue == lines.BOUND else queue)


def waits(
    run: RunRow, tail: list[events.AnyEvent], hooks: list[TokenRow], work: list[Wait], now: int
) -> list[Wait]:
    if run.ended_at is not None:
        return []
    found = []
    if run.is_held:  # its `wake_at` is no timer's
        run = replace(run, wake_at=None)
    elif run.wake_at is not None and run.wake_at <= now:
        found.append(Wait("worker", run.workflow, to_datetime(run.wake_at)))
    elif run.wake_at is not None and run.status == "pending" and not work:
        return [Wait("start", until=to_datetime(run.wake_at))]
    if (cancel := run.extras().cancel) is not None:
        found.append(Wait("cancel", cancel.reason, cancel.at))
    found += [Wait("hook", row.token, to_datetime(row.created_at)) for row in hooks]
    found += [wait for event in _unanswered(tail) if (wait := _wait_for(event, run, now))]
    running = {(each.subject, each.since) for each in found if each.kind == "step"}
    found += [e for e in work if e.kind != "step" or (e.subject, e.since) not in running]
    if run.wake_at is not None and run.wake_at > now:  # the run's time limit, or an old timer
        wakes_at = to_datetime(run.wake_at)
        if all(wait.until != wakes_at for wait in found):
            found.append(Wait("timer", until=wakes_at))
    return found


def _unanswered(tail: list[events.AnyEvent]) -> list[events.OperationEvent]:
    """The last event of each operation that the body has not given up."""
    latest = {event.op: event for event in tail if isinstance(event, events.OperationEvent)}
    given_up = {event.op for event in tail if isinstance(event, events.GivenUp)}
    return [event for op, event in latest.items() if op not in given_up]


def _wait_for(event: events.OperationEvent, run: RunRow, now: int) -> Wait | None:
    match event:
        case events.StepStarted():
            return Wait("step", event.name, event.at)
        case events.StepRetrying():
            return Wait("retry", event.name, event.at, to_datetime(event.retry_at))
        case events.CallMade(name=AwaitRun.logged_as, failure=None):
            return Wait("run", decoding.decode_for_display(event.arguments)["run_id"], event.at)
        case events.WaitCreated() if _may_be_live(event.deadline, run, now):
            certain = run.last_build is not None or event.deadline == run.wake_at
            return Wait("timer", None, event.at, to_datetime(event.deadline), certain)
        case _:
            return None


def _may_be_live(deadline: int, run: RunRow, now: int) -> bool:
    if run.owner is not None or run.is_held:
        return deadline > now
    # A run that no worker has in memory wakes for the first of its live timers, at the latest.
    return run.wake_at is not None and deadline >= run.wake_at
