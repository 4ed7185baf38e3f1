"""What a run is waiting for, worked out from its row and the end of its log. No I/O."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tarry.codec import decoding
from tarry.model import events
from tarry.model.clock import to_datetime
from tarry.model.lines import Route
from tarry.store.rows import Called, LimitRow, RunRow, TokenRow, WorkRow
from tarry.store.rules.ending import AwaitRun
from tarry.store.rules.work import is_admitted

Kind = Literal[
    "worker", "start", "cancel", "hook", "step", "cut_off", "retry", "run", "timer", "limit", "slot"
]


class Wait(Struct):
    kind: Kind  # cut_off: a step whose worker has gone
    subject: str | None = None  # the token, the step or the other run
    since: datetime | None = None
    until: datetime | None = None
    # False for a timer that the body may have cancelled, which format 1 did not record.
    certain: bool = True
    # Of a step, or the run itself, that waits for a limit or a slot.
    limit: str | None = None
    per: str | None = None
    queue: str | None = None
    op: int | None = None  # of a step
    checkpoint: Any = None


class Scene(NamedTuple):
    tail: list[events.AnyEvent]
    inbox: list[events.AnyEvent]
    hooks: list[TokenRow]
    work: list[WorkRow]
    limits: Mapping[str, LimitRow]  # by line
    dead: Mapping[str, int]  # workers, and when each was last heard from
    now: int


def waits(run: RunRow, scene: Scene) -> list[Wait]:
    now, found = scene.now, []
    if run.is_held:  # its `wake_at` is no timer's
        run = replace(run, wake_at=None)
    elif (due_since := _due_since(run, scene)) is not None:
        found.append(Wait("worker", run.workflow, to_datetime(due_since)))
    elif run.wake_at is not None and run.status == "pending" and not scene.work:
        return [Wait("start", until=to_datetime(run.wake_at))]
    if (cancel := run.extras().cancel) is not None:
        found.append(Wait("cancel", cancel.reason, cancel.at))
    found += [Wait("hook", row.token, to_datetime(row.created_at)) for row in scene.hooks]
    queued = [*_queued(scene)]
    ops = {each.op for each in queued}
    logged = [_wait_for(event, run, scene) for event in _unanswered(scene) if event.op not in ops]
    # Timers come last, as most are the time limits of the others.
    found += sorted([*filter(None, logged), *queued], key=lambda each: each.kind == "timer")
    if run.wake_at is not None and run.wake_at > now:  # the run's time limit, or an old timer
        wakes_at = to_datetime(run.wake_at)
        if all(wait.until != wakes_at for wait in found):
            found.append(Wait("timer", until=wakes_at))
    return found


def _due_since(run: RunRow, scene: Scene) -> int | None:
    """A run that a dead worker had, or had a step of, needs another to take it up."""
    holders = [run.owner] if run.owner else [row.worker or "" for row in scene.work]
    times = [scene.dead[each] for each in holders if each in scene.dead]
    if run.wake_at is not None and run.wake_at <= scene.now:
        times.append(run.wake_at)
    return min(times, default=None)


def _queued(scene: Scene) -> Iterator[Wait]:
    for row in scene.work:
        call, since = row.call() if row.name else None, to_datetime(row.since)
        wait = Wait("slot", call.name if call else None, since, op=call.op if call else None)
        if row.line is None:
            if call and row.called != Called.OFF:
                yield _running(wait, scene.dead.get(row.worker or ""))
        elif is_admitted(row):
            yield replace(wait, queue=Route.of(row.route).shown_queue)
        else:
            limit = scene.limits.get(row.limit_line or "")
            yield replace(wait, kind="limit", limit=row.limit_name, per=limit and limit.per)


def _running(wait: Wait, lost_at: int | None) -> Wait:
    if lost_at is None or wait.since is None:
        return replace(wait, kind="step")
    return replace(wait, kind="cut_off", since=max(wait.since, to_datetime(lost_at)))


def _unanswered(scene: Scene) -> list[events.OperationEvent]:
    """The last event of each operation that the body has not given up."""
    known = [*scene.tail, *scene.inbox]
    latest = {event.op: event for event in known if isinstance(event, events.OperationEvent)}
    given_up = {event.op for event in known if isinstance(event, events.GivenUp)}
    return [event for op, event in latest.items() if op not in given_up]


def _wait_for(event: events.OperationEvent, run: RunRow, scene: Scene) -> Wait | None:
    match event:
        case events.StepStarted():
            is_elsewhere = (run.extras().queued_steps or 0) > len(scene.work)  # and not listed
            lost_at = scene.dead.get(run.owner or "") if run.owner or is_elsewhere else event.time
            return _running(Wait("step", event.name, event.at, op=event.op), lost_at)
        case events.StepRetrying():
            return Wait("retry", event.name, event.at, to_datetime(event.retry_at), op=event.op)
        case events.CallMade(name=AwaitRun.logged_as, failure=None):
            return Wait("run", decoding.decode_for_display(event.arguments)["run_id"], event.at)
        case events.WaitCreated() if _may_be_live(event, run, scene):
            certain = run.last_build is not None or event.deadline == run.wake_at
            return Wait("timer", None, event.at, to_datetime(event.deadline), certain)
        case _:
            return None


def _may_be_live(timer: events.WaitCreated, run: RunRow, scene: Scene) -> bool:
    if run.first_build is not None:  # so its log has each timer that was cancelled
        return True
    if run.owner is not None or run.is_held:
        return timer.deadline > scene.now
    # A run that no worker has in memory wakes for the first of its live timers, at the latest.
    return run.wake_at is not None and timer.deadline >= run.wake_at


def log_of_step(op: int, created: events.RunCreated, tail: list[events.AnyEvent]) -> int:
    """The log that its id names: the last in which it began anew."""
    retries = [each for each in tail if isinstance(each, events.RunRetried)]
    logs = [each.log for each in retries if op >= each.first_op]
    return max(
        created.log, 0, *logs, *(each.log for each in created.rewinds if op >= each.first_op)
    )
