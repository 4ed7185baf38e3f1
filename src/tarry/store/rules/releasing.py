"""A worker lets a run go."""

from tarry.store.custody import Fence, Stale
from tarry.store.rows import RunRow
from tarry.store.rules import ownership, work
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Release(Request[Stale | None]):
    """Leaves a run for any worker to take when it is next due."""

    fence: Fence
    wake_at: int | None
    applied: int | None = None

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.fence.run_id)

    def apply(self, tx: Tx) -> Stale | None:
        run = tx.get(RunRow, self.fence.run_id)
        if run is None or not self.fence.holds_for(run):
            return Stale(self.fence.is_ahead_of(run))
        if self.applied is not None:
            run.applied = self.applied
        let_go(tx, run, tx.now if run.mail_taken < run.mail_end else self.wake_at)
        return None


def let_go(tx: Tx, run: RunRow, wake_at: int | None) -> None:
    ownership.disown(tx, run, wake_at)
    if run.status == "paused":  # and its owner had yet to hear of that
        work.hold(tx, run)
