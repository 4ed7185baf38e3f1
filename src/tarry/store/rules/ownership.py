"""Which worker has which run. A lease belongs to a worker; a change of hands raises the epoch."""

from msgspec.structs import replace

from tarry.store import channels, requests
from tarry.store.rows import RunRow, WorkerRow
from tarry.store.rules import inbox, log, permits
from tarry.store.rules.flush import fenced
from tarry.store.tx.snapshot import Tx


def take(tx: Tx, take: requests.Take) -> list[requests.Taken]:
    if tx.get(WorkerRow, take.worker) is None:  # nobody would ever free what it took
        return []
    due = tx.find(RunRow, "due", (take.workflows, take.limit))
    return [
        _give(tx, run, take.worker)
        for run in due
        if run.owner is None and run.wake_at is not None and run.wake_at <= tx.now
    ]


def retake(tx: Tx, retake: requests.Retake) -> requests.Taken | None:
    run = tx.get(RunRow, retake.run_id)
    return _give(tx, run, retake.worker) if run and run.owner == retake.worker else None


def _give(tx: Tx, run: RunRow, worker: str) -> requests.Taken:
    # The alert stays until the first flush, so a worker that missed this answer still finds out.
    run.owner, run.alert, run.wake_at = worker, 1, None
    run.epoch += 1
    events = log.whole(tx, run) if log.is_short(run) else None
    return requests.Taken(replace(run), inbox.front(tx, run), events)


def release(tx: Tx, release: requests.Release) -> None:
    if run := fenced(tx, release.run_id, release.epoch):
        if release.applied is not None:
            run.applied = release.applied
        _disown(tx, run, tx.now if run.mail_taken < run.mail_end else release.wake_at)


def _disown(tx: Tx, run: RunRow, wake_at: int | None) -> None:
    run.owner, run.alert = None, 0
    run.epoch += 1
    if wake_at is not None:
        inbox.make_due(tx, run, wake_at)


def hand_over(tx: Tx, request: requests.HandOver) -> bool:
    others = tx.get_all(WorkerRow, request.candidates)
    run = fenced(tx, request.run_id, request.epoch)
    if run is None:
        return True
    refused_by = [*run.extras().refused_by, request.worker]
    for other in others:
        if other.id not in refused_by and other.lease_until > tx.now and not other.draining:
            run.set_extras(refused_by=refused_by)
            run.owner, run.alert = other.id, 1
            run.epoch += 1
            tx.ring(other.id, run.id)
            return True
    return False


def record_hang(tx: Tx, request: requests.RecordHang) -> None:
    if run := tx.get(RunRow, request.run_id):
        run.set_extras(hangs=run.extras().hangs + 1)


def renew(tx: Tx, renew: requests.Renew) -> bool:
    worker = replace(renew.worker, lease_until=tx.now + renew.lease)
    before = tx.get(WorkerRow, worker.id)
    if before is not None:
        worker.limits = before.limits
    tx.add(worker.id, worker)
    if before is None or before.draining != worker.draining:
        tx.ring(channels.WORKERS)
    return renew.joining or before is not None


def reap(tx: Tx, reap: requests.Reap) -> None:
    worker = tx.get(WorkerRow, reap.worker)
    if worker is None or (worker.lease_until > tx.now and not reap.gone):
        return
    permits.free_all(tx, worker)
    for run in tx.find(RunRow, "owner", worker.id):
        _disown(tx, run, tx.now)
    tx.delete(WorkerRow, worker.id)
    tx.ring(channels.WORKERS)
