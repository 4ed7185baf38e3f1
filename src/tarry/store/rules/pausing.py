"""An operator's hold on a run."""

from tarry.errors import EntityConflictError
from tarry.model import holds
from tarry.store.rows import RunRow
from tarry.store.rules import ownership, work
from tarry.store.rules.calls import existing
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Pause(Request[None]):
    """From this commit on no flush goes through. An owner stays until its steps have ended."""

    run_id: str
    reason: str | None

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        run = _unfinished(tx, self.run_id)
        if (pause := run.extras().pause) is not None and not pause.waits_for:
            return
        delayed_until = None if run.extras().is_in_line else run.wake_at
        starts_at = (delayed_until or tx.now) if run.status == "pending" else None
        run.forget_stall()
        run.set_extras(pause=holds.Pause(tx.now, self.reason, starts_at))
        run.status, run.wake_at = "paused", None
        if run.owner is None:
            work.hold(tx, run)
        else:
            ownership.alert_or_wake(tx, run, tx.now)


class Unpause(Request[None]):
    run_id: str

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        run = existing(tx, self.run_id) if self.repeated else _unfinished(tx, self.run_id)
        if run.status == "stalled" and not self.repeated:
            raise EntityConflictError(
                f"Run {run.id} is stalled, not paused. Mend the code, or retry or rewind the run."
            )
        unpause(tx, run)


def pause_until_ended(tx: Tx, run: RunRow, children: list[RunRow]) -> None:
    reason = "the children that its rewind cancelled have yet to end, and free their tokens"
    run.set_extras(pause=holds.Pause(tx.now, reason, None, [child.id for child in children]))
    run.status, run.wake_at = "paused", None
    for child in children:
        child.set_extras(holds_up_parent=True)


def child_has_ended(tx: Tx, child: RunRow) -> None:
    parent = tx.get(RunRow, child.parent)
    pause = None if parent is None else parent.extras().pause
    if parent is not None and pause is not None and child.id in pause.waits_for:
        pause.waits_for.remove(child.id)
        parent.set_extras(pause=pause)
        if not pause.waits_for:
            unpause(tx, parent)


def unpause(tx: Tx, run: RunRow) -> None:
    if (pause := run.extras().pause) is not None:
        run.status = "running" if pause.starts_at is None else "pending"
        run.set_extras(pause=None)
        ownership.alert_or_wake(tx, run, max(tx.now, pause.starts_at or 0))


def _unfinished(tx: Tx, run_id: str) -> RunRow:
    run = existing(tx, run_id)
    if run.ended_at is not None:
        raise EntityConflictError(f"Run {run.id} has ended: it is {run.status}.")
    return run
