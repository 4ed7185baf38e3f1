"""What a run is waiting for, worked out from its row and the end of its log. No I/O."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tarry.codec import decoding
from tarry.model import events
from tarry.model.clock import to_datetime
from tarry.store.rows import RunRow, TokenRow
from tarry.store.rules.ending import AwaitRun

Kind = Literal["worker", "start", "cancel", "hook", "step", "retry", "run", "timer"]


class Wait(Struct):
    kind: Kind
    subject: str | None = None  # the token, the step or the other run
    since: datetime | None = None
    until: datetime | None = None
    # False for a timer that the body may have cancelled, which format 1 did not record.
    certain: bool = True


def waits(run: RunRow, tail: list[events.AnyEvent], hooks: list[TokenRow], now: int) -> list[Wait]:
    if run.ended_at is not None:
        return []
    found = []
    if run.is_held:  # its `wake_at` is no timer's
        run = replace(run, wake_at=None)
    elif run.wake_at is not None and run.wake_at <= now:
        found.append(Wait("worker", run.workflow, to_datetime(run.wake_at)))
    elif run.wake_at is not None and run.status == "pending":
        return [Wait("start", until=to_datetime(run.wake_at))]
    if (cancel := run.extras().cancel) is not None:
        found.append(Wait("cancel", cancel.reason, cancel.at))
    found += [Wait("hook", row.token, to_datetime(row.created_at)) for row in hooks]
    found += [wait for event in _unanswered(tail) if (wait := _wait_for(event, run, now))]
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
