"""A run's asking for its place under its workflow's limit."""

from tarry.model import lines
from tarry.model.lines import Route
from tarry.model.permits import Claim
from tarry.store.custody import Fence, Stale
from tarry.store.rows import RunRow, WorkRow
from tarry.store.rules import limiting, ownership, work
from tarry.store.rules.ending import Cancel
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


def has_place_under(run: RunRow, claim: Claim) -> bool:
    extras = run.extras()
    return extras.places.get(lines.limit_line(claim.name, claim.per), "") == extras.place_of


class AskForPlace(Request[bool | Stale]):
    """Answers whether the run may begin. If not, the worker no longer has it."""

    fence: Fence
    claim: Claim
    manner: str
    deadline: int | None  # its time limit

    def subjects(self) -> tuple[str, ...]:
        return (self.fence.run_id,)

    def needs(self, rows: Loaded) -> None:
        limiting.want(rows, self.claim.name, lines.limit_line(self.claim.name, self.claim.per))
        rows.want(RunRow, self.fence.run_id)
        rows.want(WorkRow, (self.fence.run_id, ""))

    def apply(self, tx: Tx) -> bool | Stale:
        run = tx.get(RunRow, self.fence.run_id)
        if run is None or not self.fence.holds_for(run) or run.status == "paused":
            return Stale(self.fence.is_ahead_of(run))
        is_overdue = self.deadline is not None and self.deadline <= tx.now
        if is_overdue and not run.has_begun:
            Cancel(run.id, "it reached its time limit").apply(tx)
            return False
        extras = run.extras()
        if is_overdue or extras.cancel is not None:  # it has only to clean up
            work.leave_line(tx, run)
            return True
        if not (extras.is_in_line or has_place_under(run, self.claim)):
            work.leave_place(tx, run)  # it has continued with another value
            self._line_up(tx, run)
        if run.extras().place_of is not None:
            return True
        run.status = "pending"
        run.forget_stall()
        ownership.disown(tx, run, self.deadline)
        return False

    def _line_up(self, tx: Tx, run: RunRow) -> None:
        """It may share an ancestor's place, or find its own still held by its descendants."""
        line = lines.limit_line(self.claim.name, self.claim.per)
        shared = tx.get(WorkRow, (run.extras().places.get(line, run.id), ""))
        row = shared if shared and shared.limit_line == line else tx.get(WorkRow, (run.id, ""))
        if row is not None and row.sharers:
            return work.give_place(run, row)
        route, place = (
            Route(lines.RUNS, "", False, ""),
            run.standing().place(run.created_at, run.id),
        )
        run.set_extras(is_in_line=True)
        work.add(tx, run, WorkRow(run.id, "", route.line, place, tx.now, self.manner), self.claim)
