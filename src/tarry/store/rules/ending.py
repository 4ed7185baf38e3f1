"""A run's end: writing it, asking for it, and waiting for it."""

from collections.abc import Container, Sequence

from msgspec.structs import replace

from tarry.errors import EntityConflictError
from tarry.model import events
from tarry.store.rows import RunRow, TokenRow, WatcherRow, WorkRow
from tarry.store.rules import claims, inbox, limiting, log, pausing, returning, starting, work
from tarry.store.rules.calls import Caller, CallRequest, existing
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert, RunLeft

_STATUS: dict[type, events.RunStatus] = {
    events.RunCompleted: "completed",
    events.RunFailed: "failed",
    events.RunCancelled: "cancelled",
}


def end(
    tx: Tx,
    run: RunRow,
    ending: events.Ending,
    *,
    after: list[events.AnyEvent],
    hooks: list[tuple[str, str]] | None,
    posts: Sequence[events.HookReceived] = (),
    took_from: Container[str] = (),
) -> None:
    """Logs `after`, then all that is still in the inbox, then the ending; and frees the tokens.

    `hooks` are the token and id of each hook that may be live. With None, they are looked up.
    `posts` are those in the log that the body has not taken. A failed run keeps them for a retry.
    """
    if hooks is None:
        hooks = [(row.token, row.hook_id or "") for row in tx.find(TokenRow, "run_id", run.id)]
    for token, hook_id in hooks:
        claims.free(tx, token, hook_id, retain=True)
    if run.packed_extras is not None:
        after = [*after, *work.drop_steps(tx, run)]
        work.leave_place(tx, run)
    late, returned = inbox.empty(tx, run), []
    if (posts or late) and type(ending) is not events.RunFailed:
        returned = returning.give_back(tx, run, [*posts, *late])
    for token, _ in hooks:
        returning.note_freed(tx, run, token)
    untaken = run.buffered + len(late) - (returning.count(returned) if returned else 0)
    ending = replace(ending, time=tx.now, untaken=untaken)
    log.append(tx, run, [*after, *late, *returned, ending])
    run.status, run.ended_at = _STATUS[type(ending)], tx.now
    run.error_code = ending.code if isinstance(ending, events.RunFailed) else None
    run.owner = run.wake_at = None
    run.epoch += 1
    run.alert = run.buffered = run.buffered_bytes = 0
    tx.notify(RunLeft(run.id, ending))
    if run.packed_extras is not None:
        run.forget_stall()
        _tell_others(tx, run, ending)
        if type(ending) is events.RunCompleted:
            returning.start_heirs(tx, run, took_from)
    if type(ending) is events.RunFailed:
        starting.start_handler(tx, run, ending.failure)


def want_others(rows: Loaded, run: RunRow) -> None:
    if run.packed_extras is None:
        return
    extras = run.extras()
    for _, waiter, _ in rows.want_found(WatcherRow, "run_id", run.id) if extras.watched else ():
        rows.want(RunRow, waiter)
    if extras.place_of is not None and (place := rows.peek(WorkRow, (extras.place_of, ""))):
        limiting.want(rows, place.limit_name, place.limit_line)


def _tell_others(tx: Tx, run: RunRow, ending: events.Ending) -> None:
    extras = run.extras()
    if extras.holds_up_parent:
        pausing.child_has_ended(tx, run)
    for row in tx.get_all(TokenRow, extras.reserved):
        if row.reserved_for == run.id:
            row.reserved_for = None
    for watcher in tx.find(WatcherRow, "run_id", run.id) if extras.watched else ():
        tx.delete(WatcherRow, (run.id, watcher.waiter, watcher.op))
        waiter = tx.get(RunRow, watcher.waiter)
        if waiter is not None and waiter.ended_at is None:
            inbox.put(tx, waiter, events.AwaitedRunEnded(0, tx.now, watcher.op, run.id, ending))


class AwaitRun(CallRequest[None]):
    """Has a run's ending sent to the inbox of the body that asks."""

    logged_as = "run_awaited"

    run_id: str

    @property
    def awaited_run(self) -> str:
        return self.run_id

    def needs(self, rows: Loaded) -> None:
        if (run := rows.peek(RunRow, self.run_id)) and run.ended_at is not None:
            log.want_ending(rows, run)

    def apply(self, tx: Tx, caller: Caller | None = None) -> None:
        assert caller is not None
        run, (waiter, op) = existing(tx, self.run_id), caller
        if run.id == waiter.id:
            raise EntityConflictError("A run cannot wait for its own result.")
        key = (run.id, waiter.id, op)
        if run.ended_at is not None:
            ended = events.AwaitedRunEnded(0, tx.now, op, run.id, log.ending(tx, run))
            inbox.put(tx, waiter, ended)
        elif not run.extras().watched or tx.get(WatcherRow, key) is None:
            tx.add(key, WatcherRow(*key))
            run.set_extras(watched=True)


class Cancel(CallRequest[None]):
    logged_as = "cancel_sent"

    run_id: str
    reason: str | None
    terminate: bool = False

    def subjects(self) -> tuple[str, ...]:
        return (self.run_id,)

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx, caller: Caller | None = None) -> None:
        run = existing(tx, self.run_id)
        if run.status in ("completed", "failed"):
            raise EntityConflictError(f"Run {run.id} has already {run.status}.")
        if self.terminate and caller is not None and run is caller.run:
            raise EntityConflictError("A run cannot terminate itself. Return or raise instead.")
        if run.status == "cancelled":
            return
        if self.terminate or not run.has_begun:
            posts = returning.unread_posts(tx, run)
            run.set_extras(pause=None)
            if run.owner is not None:
                tx.notify(RunAlert(run.owner, run.id))
            ending = events.cancelled(self.reason, terminated=self.terminate)
            end(tx, run, ending, after=[], hooks=None, posts=posts)
            cancel_children(tx, run, self.reason)
            return
        pausing.unpause(tx, run)
        if run.extras().cancel is None:
            request = events.CancelRequested(0, tx.now, self.reason)
            run.set_extras(cancel=request, is_frozen=True)
            inbox.put(tx, run, request)


def cancel_children(tx: Tx, run: RunRow, reason: str | None) -> None:
    for child in tx.find(RunRow, "parent", run.id) if run.extras().has_children else ():
        if child.ended_at is None and not child.extras().detached:
            Cancel(child.id, reason).apply(tx)
