"""A worker's lease, which covers every run and queued step that it holds."""

from msgspec import Struct
from msgspec.structs import replace

from tarry.store.rows import RunRow, WorkerRow
from tarry.store.rules import counters, dispatch, names, releasing
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import WorkersChanged


class Renewed(Struct):
    until: int
    before: int | None  # when the lease ran until. None if the store had no such worker
    arrival: int


class Renew(Request[Renewed]):
    """Joins, or extends the lease."""

    locks_a_lease = True

    worker: WorkerRow

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker.id)

    def apply(self, tx: Tx) -> Renewed:
        worker = replace(self.worker, lease_until=tx.now + self.worker.lease)
        before = tx.get(WorkerRow, worker.id)
        if before is not None:
            worker.arrival = before.arrival
        if before is None or before.lease_until <= tx.now or before.workflows != worker.workflows:
            # Under the counter's lock, so whoever sees this arrival has seen all earlier ones.
            arrivals = counters.named(tx, counters.ARRIVALS)
            worker.arrival = arrivals.value = arrivals.value + 1
            names.note(tx, worker.workflow_names())
        tx.add(worker.id, worker)
        if before is None or before.draining != worker.draining:
            tx.notify(WorkersChanged())
        return Renewed(
            worker.lease_until, None if before is None else before.lease_until, worker.arrival
        )


class Reap(Request[None]):
    """Frees all that a worker holds, unless it has renewed its lease since that was read."""

    locks_a_lease = True

    worker: str
    lease_until: int | None = None  # None frees it regardless

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)

    def apply(self, tx: Tx) -> None:
        worker = tx.get(WorkerRow, self.worker)
        if worker is None or self.lease_until not in (None, worker.lease_until):
            return
        dead_by = min(tx.now, worker.lease_until)
        for run in tx.find(RunRow, "owner", worker.id):
            run.set_extras(deaths=run.extras().deaths.one_more(dead_by))
            releasing.let_go(tx, run, tx.now)
        dispatch.free_all(tx, worker.id, dead_by)
        tx.delete(WorkerRow, worker.id)
        tx.notify(WorkersChanged())
