"""A run's beginning and end, and the calls that others make on it."""

from operator import eq

from msgspec.structs import replace

from tarry.codec import wire
from tarry.errors import EntityConflictError, RunNotFoundError
from tarry.model import commands, events, limits
from tarry.store import channels
from tarry.store.requests import Inbox, Taken, Tick
from tarry.store.rows import (
    AttributeRow,
    MailRow,
    RunRow,
    ScheduleRow,
    StartKeyRow,
    TokenRow,
    WatcherRow,
    WorkerRow,
)
from tarry.store.rules import claims, inbox, log
from tarry.store.tx.snapshot import Tx

_SECRET_BYTES = 32
_STATUS: dict[type, events.RunStatus] = {
    events.RunCompleted: "completed",
    events.RunFailed: "failed",
    events.RunCancelled: "cancelled",
}


def existing(tx: Tx, run_id: str) -> RunRow:
    run = tx.get(RunRow, run_id)
    if run is None:
        raise RunNotFoundError(run_id)
    return run


def start(tx: Tx, start: commands.Start, parent: RunRow | None = None) -> str:
    if start.repeated and tx.get(RunRow, start.run_id):
        return start.run_id
    if start.key is not None and (first := _claim_key(tx, start, start.key)):
        return first
    # Runs that share a commit still list in the order of their starts.
    tx.last_created = max(tx.now, tx.last_created + 1)
    secret, seed = start.entropy[:_SECRET_BYTES], start.entropy[_SECRET_BYTES:]
    run = RunRow(start.run_id, start.workflow, "pending", tx.last_created, secret)
    tx.add(run.id, run)
    begins = tx.now if start.delay is None else max(tx.now, start.delay.deadline(tx.now))
    created = events.RunCreated(0, tx.now, start.workflow, start.arguments, seed)
    created.deadline = start.timeout and start.timeout.deadline(begins)
    created.attributes, created.trace = start.attributes, start.trace
    log.append(tx, run, [created])
    if start.attributes:
        _change_attributes(tx, run, dict(start.attributes))
    if start.key is not None:
        run.set_extras(key=(start.key, start.namespace))
    if parent is not None:
        run.parent = parent.id
        if start.detached:
            run.set_extras(detached=True)
        parent.set_extras(has_children=True)
    worker = tx.get(WorkerRow, start.owner) if start.owner and begins == tx.now else None
    if worker is None or worker.draining:
        inbox.make_due(tx, run, begins, channels.NEW)
    else:
        run.owner, run.alert = worker.id, 1
        tx.ring(worker.id, run.id, Taken(replace(run), Inbox([], 0, tx.now), [created]))
    return run.id


def _claim_key(tx: Tx, start: commands.Start, key: str) -> str | None:
    """The run that already has the key."""
    # With and without defaults: it is the same call if respelt, or if a default has been added.
    digests = wire.digest(start.arguments), wire.digest(start.given or start.arguments)
    digest = wire.pack((start.workflow, *digests))
    first = tx.get(StartKeyRow, (key, start.namespace))
    if first is None:
        tx.add((key, start.namespace), StartKeyRow(key, start.namespace, start.run_id, digest))
        return None
    workflow, *earlier = wire.decode(first.digest)
    if workflow != start.workflow or not any(map(eq, earlier, digests)):
        raise EntityConflictError(
            f"The key {key!r} started run {first.run_id}, with another workflow or other arguments."
        )
    return first.run_id


def tick(tx: Tx, tick: Tick) -> None:
    schedule = tx.get(ScheduleRow, tick.schedule)
    if schedule is None:  # ticks from before anyone knew the schedule were not missed
        tx.add(tick.schedule, ScheduleRow(tick.schedule, tick.tick))
    elif schedule.last_tick < tick.tick:
        start(tx, tick.start)
        schedule.last_tick = tick.tick


def end(
    tx: Tx,
    run: RunRow,
    ending: events.Ending,
    before: list[events.AnyEvent],
    hooks: list[tuple[str, str]] | None,
) -> None:
    """Logs `before`, all that is still in the inbox, and the ending; and frees the tokens."""
    late = inbox.take_payloads(tx, run, lambda _: True) if run.mail_taken < run.mail_end else []
    for seq in range(run.mail_taken, run.mail_end):
        tx.delete(MailRow, (run.id, seq))
    if hooks is None:
        hooks = [(row.token, row.hook_id or "") for row in tx.find(TokenRow, "run_id", run.id)]
    for token, hook_id in hooks:
        claims.free(tx, token, hook_id, retain=True)
    ending = replace(ending, time=tx.now, untaken=run.buffered + len(late))
    log.append(tx, run, [*before, *late, ending])
    run.status, run.ended_at = _STATUS[type(ending)], tx.now
    run.error_code = ending.code if isinstance(ending, events.RunFailed) else None
    run.owner = run.wake_at = None
    run.epoch += 1
    run.mail_taken = run.mail_end
    run.alert = run.mail_bytes = run.buffered = run.buffered_bytes = 0
    tx.ring(run.id, "", ending)
    if run.packed_extras is not None:
        _tell_others(tx, run, ending)


def _tell_others(tx: Tx, run: RunRow, ending: events.Ending) -> None:
    extras = run.extras()
    for row in tx.get_all(TokenRow, extras.reserved):
        if row.reserved_for == run.id:
            row.reserved_for = None
    watchers = tx.find(WatcherRow, "run_id", run.id) if extras.watched else []
    waiters = {each.id: each for each in tx.get_all(RunRow, [each.waiter for each in watchers])}
    for watcher in watchers:
        tx.delete(WatcherRow, (run.id, watcher.waiter, watcher.op))
        waiter = waiters.get(watcher.waiter)
        if waiter is not None and waiter.ended_at is None:
            inbox.put(tx, waiter, events.AwaitedRunEnded(0, tx.now, watcher.op, run.id, ending))


def await_run(tx: Tx, call: commands.AwaitRun, waiter: RunRow, op: int) -> None:
    run = existing(tx, call.run_id)
    if run.id == waiter.id:
        raise EntityConflictError("A run cannot wait for its own result.")
    key = (run.id, waiter.id, op)
    if run.ended_at is not None:
        ending: events.Ending = log.last_event(tx, run)  # type: ignore[assignment]
        inbox.put(tx, waiter, events.AwaitedRunEnded(0, tx.now, op, run.id, ending))
    elif not run.extras().watched or tx.get(WatcherRow, key) is None:
        tx.add(key, WatcherRow(*key))
        run.set_extras(watched=True)


def cancel(tx: Tx, cancel: commands.Cancel, caller: RunRow | None = None) -> None:
    run = existing(tx, cancel.run_id)
    if run.status in ("completed", "failed"):
        raise EntityConflictError(f"Run {run.id} has already {run.status}.")
    if cancel.terminate and run is caller:
        raise EntityConflictError("A run cannot terminate itself. Return or raise instead.")
    if run.status == "cancelled":
        return
    if cancel.terminate or (run.status == "pending" and run.length == 1):
        if run.owner is not None:
            tx.ring(run.owner, run.id)
        end(tx, run, events.RunCancelled(0, 0, 0, cancel.reason, cancel.terminate), [], None)
        cancel_children(tx, run, cancel.reason)
    elif run.extras().cancel is None:
        request = events.CancelRequested(0, tx.now, cancel.reason)
        run.set_extras(cancel=request)
        inbox.put(tx, run, request)


def cancel_children(tx: Tx, run: RunRow, reason: str | None) -> None:
    for child in tx.find(RunRow, "parent", run.id) if run.extras().has_children else ():
        if child.ended_at is None and not child.extras().detached:
            cancel(tx, commands.Cancel(child.id, reason))


def inspect(tx: Tx, call: commands.Inspect, caller: RunRow | None = None) -> commands.RunState:
    run = existing(tx, call.run_id)
    return commands.RunState(run.status, run.extras().attributes)


def set_attributes(tx: Tx, call: commands.SetAttributes, caller: RunRow | None = None) -> None:
    run = existing(tx, call.run_id)
    if run.ended_at is not None:
        raise EntityConflictError(f"Run {run.id} has ended, so its attributes are final.")
    if call.worker not in (None, run.owner):
        raise EntityConflictError(f"Run {run.id} has moved to another worker.")
    _change_attributes(tx, run, call.changes)


def _change_attributes(tx: Tx, run: RunRow, changes: dict[str, str | None]) -> None:
    old = run.extras().attributes
    new = {key: value for key, value in {**old, **changes}.items() if value is not None}
    limits.check_attribute_count(len(new))
    for key in changes:
        if key in old and old[key] != new.get(key):
            tx.delete_known(AttributeRow(key, old[key], run.created_at, run.id))
        if key in new and new[key] != old.get(key):
            row_key = (key, new[key], run.created_at, run.id)
            tx.add(row_key, AttributeRow(*row_key))
    run.set_extras(attributes=new)
