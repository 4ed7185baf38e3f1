"""Deleting finished runs and earlier logs, in batches so small that workers hardly notice."""

import asyncio
import heapq
from collections.abc import AsyncIterator
from typing import NamedTuple

from tarry.model.events import RunStatus
from tarry.store import listing
from tarry.store.outbox.database import Outbox
from tarry.store.rows import PastLogRow
from tarry.store.rules.prune import Prune, PruneLogs
from tarry.store.sql import as_list
from tarry.store.store import Store

_FINISHED: tuple[RunStatus, ...] = ("completed", "failed", "cancelled")
_PAGE = 500
_BATCH_RUNS = 100
_BATCH_LOGS = 10
_BATCH_EVENTS = 10_000


class Progress(NamedTuple):
    pruned: int
    spared: int  # old enough, but retained or needed by a parent
    fraction: float  # of the span of time that there is to go through


class _Candidate(NamedTuple):
    created_at: int
    id: str
    ended_at: int
    length: int
    status: RunStatus


async def prune(
    store: Store, ended_before: int, *, dry_run: bool = False
) -> AsyncIterator[Progress]:
    """Prunes as it is iterated, and gives the totals so far after each batch."""
    pruned = spared = 0
    oldest = None
    gone: set[str] = set()
    async for batch in _batches(store, ended_before):
        oldest = oldest or batch[0].created_at
        began = store.loop.time()
        went = set(await store.call(Prune([run.id for run in batch], ended_before, dry_run, gone)))
        if dry_run:
            gone.update(run.id for run in batch if run.id in went and run.status == "failed")
        pruned, spared = pruned + len(went), spared + len(batch) - len(went)
        fraction = (batch[-1].created_at - oldest) / max(1, ended_before - oldest)
        yield Progress(pruned, spared, fraction)
        await _give_way(store, began)
    while not dry_run and (
        logs := await store.rows(
            PastLogRow, "past_logs_ended", before=ended_before, limit=_BATCH_LOGS
        )
    ):
        began = store.loop.time()
        await store.call(PruneLogs(logs))
        await _give_way(store, began)


async def forget_records(store: Store, outboxes: list[Outbox]) -> None:
    """Those of `tarry.once` whose runs are gone. A failed run that is there may yet be retried."""
    for outbox in outboxes:
        if await outbox.id_for((await store.read_charter()).charter) is not None:
            async for run_ids in outbox.runs_with_records():
                if absent := await store.read("runs_absent", runs=as_list(run_ids)):
                    await outbox.forget([run_id for (run_id,) in absent])


async def _give_way(store: Store, began: float) -> None:
    await asyncio.sleep((store.loop.time() - began) / 2)  # SQLite's write lock has no queue


async def _batches(store: Store, ended_before: int) -> AsyncIterator[list[_Candidate]]:
    batch: list[_Candidate] = []
    events = 0
    async for run in _oldest_first(store, ended_before):
        if run.ended_at >= ended_before:
            continue
        batch.append(run)
        events += run.length
        if len(batch) == _BATCH_RUNS or events >= _BATCH_EVENTS:
            yield batch
            batch, events = [], 0
    if batch:
        yield batch


async def _oldest_first(store: Store, before: int) -> AsyncIterator[_Candidate]:
    """Merges the index's ranges, so that a parent goes before the children that it needs."""
    ranges = [
        _range(store, status, workflow, before)
        for status in _FINISHED
        for workflow in await listing.workflows_with(store, status)
    ]
    heads = [(run, n) for n, each in enumerate(ranges) if (run := await anext(each, None))]
    heapq.heapify(heads)
    while heads:
        run, n = heapq.heappop(heads)
        yield run
        if following := await anext(ranges[n], None):
            heapq.heappush(heads, (following, n))


async def _range(
    store: Store, status: RunStatus, workflow: str, before: int
) -> AsyncIterator[_Candidate]:
    last = _Candidate(created_at=0, id="", ended_at=0, length=0, status=status)
    where = {"status": status, "workflow": workflow, "before": before, "limit": _PAGE}
    while rows := await store.read("oldest_runs", after=last.created_at, after_id=last.id, **where):
        for values in rows:
            yield (last := _Candidate(*values))
