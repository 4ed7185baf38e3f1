"""Limits on a step's concurrency and rate, shared by all workers."""

import json

from msgspec import Struct, msgpack

from tarry.model.durations import Rate
from tarry.store import channels
from tarry.store.requests import Grant, SetPermits
from tarry.store.rows import LimitRow, WorkerRow
from tarry.store.tx.snapshot import Tx

_SLICES_OF_A_PERIOD = 100


class _Usage(Struct):
    held: dict[str, int] = {}
    queue: list[str] = []  # workers that want more, longest waiting first
    # Recent grants, as (time, count). Times are rounded up, which bounds the list and errs safely.
    grants: list[tuple[int, int]] = []


def _read(row: LimitRow | None) -> _Usage:
    return _Usage() if row is None else msgpack.decode(row.usage, type=_Usage)


def set_permits(tx: Tx, request: SetPermits) -> Grant:
    worker, rate = request.worker, request.rate
    member = tx.get(WorkerRow, worker)
    if member is None:
        return Grant(0, None)
    if request.step not in (steps := json.loads(member.limits)):
        member.limits = json.dumps([*steps, request.step])  # for whoever reaps it
    usage = _read(tx.get(LimitRow, request.step))
    usage.held[worker] = request.using
    free = [] if request.concurrency is None else [request.concurrency - sum(usage.held.values())]
    if rate is not None:
        usage.grants = [grant for grant in usage.grants if grant[0] + rate.period > tx.now]
        free.append(rate.starts - sum(count for _, count in usage.grants))
    ahead = usage.queue.index(worker) if worker in usage.queue else len(usage.queue)
    permits = max(0, min(request.wanted, min(free) - ahead))
    usage.held[worker] += permits
    if worker in usage.queue and (permits or not request.wanted):
        usage.queue.remove(worker)
    if permits < request.wanted and worker not in usage.queue:
        usage.queue.append(worker)
    if permits and rate is not None:
        _count_grant(usage, rate, permits, tx.now)
    if min(free) > permits:
        for waiting in usage.queue[: min(free) - permits]:
            if waiting != worker:
                tx.ring(channels.permits(waiting, request.step))
    tx.add(request.step, LimitRow(request.step, msgpack.encode(usage)))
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
            tx.ring(channels.permits(waiting, row.step))
