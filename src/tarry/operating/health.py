"""The store's workers, and the work that waits for them."""

from datetime import datetime

from msgspec import Struct

from tarry.model.clock import to_datetime
from tarry.model.events import RunStatus
from tarry.operating import holds, queues, workers
from tarry.operating.finding import UNFINISHED
from tarry.operating.queues import QueueView
from tarry.store import listing
from tarry.store.rows import WorkerRow
from tarry.store.store import Store

COUNT_LIMIT = 10_000  # counting stops here, so that the answer is quick in a store of any size


class WorkerView(Struct):
    worker_id: str
    state: workers.State
    host: str
    pid: int
    started_at: datetime
    lease_until: datetime
    release: str
    build: str
    resume_version: int
    workflows: list[str]
    runs: int  # that it holds
    queues: list[str]


class Backlog(Struct):
    workflow: str
    unfinished: int
    stalled: int
    due: int  # runs that have something to do, and no worker yet
    oldest_due: datetime | None
    workers: int  # live ones that have this workflow; with none, its runs cannot go on


class StoreHealth(Struct):
    healthy: bool  # all work has a live worker that can take it, and no run is stalled
    store: str
    at: datetime
    count_limit: int  # a count that equals this means "at least"
    workers: list[WorkerView]
    runs: dict[RunStatus, int]
    backlog: list[Backlog]
    stranded: list[str]  # workflows with unfinished runs and no live worker
    stalls: dict[str, holds.StallView]  # for each workflow that has any, its newest stalled run
    queues: list[QueueView]  # those that have work


async def health(store: Store) -> StoreHealth:
    now = store.clock.now()
    roll = await workers.roll(store)
    views = [await _worker(store, row, roll.state(row)) for row in roll.rows]
    waiting = await queues.queues(store, roll.live, COUNT_LIMIT)
    backlog = await _backlog(store, roll, now)
    stranded = [each.workflow for each in backlog if each.unfinished and not each.workers]
    runs = {status: await count(store, status) for status in listing.STATUSES}
    stalls = {
        each.workflow: stall
        for each in backlog
        if each.stalled
        async for run in listing.runs(
            store, statuses=("stalled",), workflows=[each.workflow], limit=1
        )
        if (stall := holds.stall_of(run))
    }
    healthy = not (stranded or stalls or any(each.unserved for each in waiting))
    name, at = store.backend.name, to_datetime(now)
    return StoreHealth(
        healthy, name, at, COUNT_LIMIT, views, runs, backlog, stranded, stalls, waiting
    )


async def count(store: Store, status: RunStatus, limit: int | None = None) -> int:
    ((found,),) = await store.read("count_with_status", status=status, limit=limit or COUNT_LIMIT)
    return int(found)


async def failed_since(store: Store, since: int) -> int:
    found = 0
    for name in await listing.workflows_with(store, "failed"):
        where = {"workflow": name, "since": since, "limit": COUNT_LIMIT - found}
        found += (await store.read("count_failed_since", **where))[0][0]
    return found


async def _worker(store: Store, row: WorkerRow, state: workers.State) -> WorkerView:
    ((runs,),) = await store.read("count_owned", worker=row.id, limit=COUNT_LIMIT)
    return WorkerView(
        row.id,
        state,
        row.host,
        row.pid,
        to_datetime(row.started_at),
        to_datetime(row.lease_until),
        row.release,
        row.build,
        row.protocol,
        row.workflow_names(),
        runs,
        [*queues.served_by(row)],
    )


async def _backlog(store: Store, roll: workers.Roll, now: int) -> list[Backlog]:
    left = [
        (name, count, since)
        for worker, since in roll.dead.items()
        for name, count in await store.read(
            "left_by_worker", worker=worker, now=now, limit=COUNT_LIMIT
        )
    ]
    names = {name for status in UNFINISHED for name in await listing.workflows_with(store, status)}
    found = []
    for name in sorted(names):
        where = {"workflow": name, "limit": COUNT_LIMIT}
        ((unfinished,),) = await store.read("count_unfinished", **where)
        ((stalled, due, oldest),) = await store.read("backlog_of_workflow", now=now, **where)
        for _, count, since in (each for each in left if each[0] == name):
            due, oldest = min(due + count, COUNT_LIMIT), min(oldest or since, since)
        due_since = None if oldest is None else to_datetime(oldest)
        found.append(Backlog(name, unfinished, stalled, due, due_since, roll.able(name)))
    return found
