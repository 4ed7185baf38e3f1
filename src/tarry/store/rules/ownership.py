"""Which worker has which run. Each change of hands raises the run's epoch."""

from msgspec.structs import replace

from tarry.store.custody import Fence, Stale, Taken
from tarry.store.rows import Called, RunRow, WorkerRow, WorkRow
from tarry.store.rules import inbox, log
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.operations import DUE
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert


class Take(Request[list[Taken]]):
    """Takes runs that are due and have no owner."""

    locks_a_lease = searches = True

    worker: str
    workflows: tuple[str, ...]
    limit: int

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)
        for run_id in rows.want_found(RunRow, DUE, (self.workflows, self.limit)):
            want_to_give(rows, run_id)

    def apply(self, tx: Tx) -> list[Taken]:
        if tx.get(WorkerRow, self.worker) is None:  # nobody would ever free what it took
            return []
        return [
            give(tx, run, self.worker)
            for run in tx.due_runs(self.workflows, self.limit)
            if run.owner is None and run.wake_at is not None and run.wake_at <= tx.now
        ]


class TakeThese(Request[list[Taken]]):
    """Takes those of these runs that are due in turn, or stalled and new to the worker."""

    locks_a_lease = searches = True

    worker: str
    run_ids: list[str]

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)
        for run_id in self.run_ids:
            want_to_give(rows, run_id)

    def apply(self, tx: Tx) -> list[Taken]:
        worker = tx.get(WorkerRow, self.worker)
        return [
            give(tx, run, self.worker)
            for run in tx.get_all(RunRow, self.run_ids)
            if worker and (_is_in_line(run) or _is_untried(run, worker))
        ]


def _is_in_line(run: RunRow) -> bool:
    return run.place is not None and run.wake_at is not None


def _is_untried(run: RunRow, worker: WorkerRow) -> bool:
    return run.offered_upto is not None and run.offered_upto < worker.arrival


class Retake(Request[Taken | Stale]):
    """Reads afresh a run that the worker owns, and fences off its own earlier writes."""

    worker: str
    run_id: str
    last_seen: Fence | None = None

    def subjects(self) -> tuple[str]:
        return (self.run_id,)

    def needs(self, rows: Loaded) -> None:
        want_to_give(rows, self.run_id)

    def apply(self, tx: Tx) -> Taken | Stale:
        run = tx.get(RunRow, self.run_id)
        went_back = self.last_seen is not None and self.last_seen.is_ahead_of(run)
        if run is None or run.owner != self.worker:
            return Stale(went_back)
        return give(tx, run, self.worker, went_back=went_back)


def want_to_give(rows: Loaded, run_id: str) -> None:
    if run := rows.peek(RunRow, run_id):
        inbox.want_page(rows, run, run.mail_taken)
        log.want_if_short(rows, run)


def give(tx: Tx, run: RunRow, worker: str, *, went_back: bool = False) -> Taken:
    # The alert stays until the first flush, so a worker that missed this answer still finds out.
    run.owner, run.alert = worker, 1
    run.wake_at = run.place = run.offered_upto = None
    run.epoch += 1
    page = inbox.front(tx, run, fence_moved=True)
    return Taken(replace(run), page, log.if_short(tx, run), went_back)


def disown(tx: Tx, run: RunRow, wake_at: int | None) -> None:
    run.owner, run.alert = None, 0
    run.epoch += 1
    if wake_at is not None and run.status != "paused":
        inbox.make_due(tx, run, wake_at)


def may_write(tx: Tx, run: RunRow, author: str) -> bool:
    """An attempt's author is its worker's id, and then the name of its work if it was queued."""
    worker, _, name = author.partition(" ")
    if not name:
        return run.owner == worker
    row = tx.get(WorkRow, (run.id, name))
    return row is not None and row.worker == worker and row.called != Called.OFF


def alert_or_wake(tx: Tx, run: RunRow, wake_at: int) -> None:
    """Has the run's owner look at it, or else a worker take it then."""
    if run.owner is None:
        inbox.make_due(tx, run, wake_at)
    else:
        run.alert = 1
        tx.notify(RunAlert(run.owner, run.id))
