"""Limits on a step's concurrency and rate, shared by all workers."""

import json

from msgspec import Struct, msgpack

from tarry.model.durations import Rate
from tarry.store.rows import LimitRow, WorkerRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import PermitFreed

_SLICES_OF_A_PERIOD = 100


class _Usage(Struct):
    held: dict[str, int] = {}
    queue: list[str] = []  # workers that want more, longest waiting first
    # Recent grants, as (time, count). Times are rounded up, which bounds the list and errs safely.
    grants: list[tuple[int, int]] = []


def _read(row: LimitRow | None) -> _Usage:
    return _Usage() if row is None else msgpack.decode(row.usage, type=_Usage)


class Grant(Struct):
    permits: int
    retry_at: int | None


class SetPermits(Request[Grant]):
    """States how many of a limited step's permits a worker uses, and asks for more."""

    locks_a_lease = True

    worker: str
    step: str
    concurrency: int | None
    rate: Rate | None
    using: int
    wanted: int

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)
        rows.want(LimitRow, self.step)

    def apply(self, tx: Tx) -> Grant:
        worker, rate = self.worker, self.rate
        member = tx.get(WorkerRow, worker)
        if member is None:
            return Grant(0, None)
        if self.step not in (steps := json.loads(member.limits)):
            member.limits = json.dumps([*steps, self.step])  # for whoever reaps it
        usage = _read(tx.get(LimitRow, self.step))
        usage.held[worker] = self.using
        free = [] if self.concurrency is None else [self.concurrency - sum(usage.held.values())]
        if rate is not None:
            usage.grants = [grant for grant in usage.grants if grant[0] + rate.period > tx.now]
            free.append(rate.starts - sum(count for _, count in usage.grants))
        ahead = usage.queue.index(worker) if worker in usage.queue else len(usage.queue)
        permits = max(0, min(self.wanted, min(free) - ahead))
        usage.held[worker] += permits
        if worker in usage.queue and (permits or not self.wanted):
            usage.queue.remove(worker)
        if permits < self.wanted and worker not in usage.queue:
            usage.queue.append(worker)
        if permits and rate is not None:
            _count_grant(usage, rate, permits, tx.now)
        if min(free) > permits:
            for waiting in usage.queue[: min(free) - permits]:
                if waiting != worker:
                    tx.notify(PermitFreed(PermitFreed.key_for(waiting, self.step)))
        tx.add(self.step, LimitRow(self.step, msgpack.encode(usage)))
        return Grant(permits, usage.grants[0][0] + rate.period if rate and usage.grants else None)


def _count_grant(usage: _Usage, rate: Rate, permits: int, now: int) -> None:
    width = max(rate.period // _SLICES_OF_A_PERIOD, 1)
    when = (now // width + 1) * width
    if usage.grants and usage.grants[-1][0] == when:
        permits += usage.grants.pop()[1]
    usage.grants.append((when, permits))


def free_all(tx: Tx, member: WorkerRow) -> None:
    worker = member.id
    for row in tx.get_all(LimitRow, json.loads(member.limits)):
        usage = _read(row)
        usage.held.pop(worker, None)
        usage.queue = [each for each in usage.queue if each != worker]
        row.usage = msgpack.encode(usage)
        for waiting in usage.queue:
            tx.notify(PermitFreed(PermitFreed.key_for(waiting, row.step)))
