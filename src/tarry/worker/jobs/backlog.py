"""The job that measures the backlog, for a worker that exports metrics."""

from collections.abc import Iterable

import anyio

from tarry.metrics import Metrics
from tarry.model import lines
from tarry.model.clock import SECOND
from tarry.store.store import Store

_EVERY_SECONDS = 10
_COUNTED_AT_MOST = 100_000


async def keep_measuring(store: Store, workflows: Iterable[str]) -> None:
    while store.metrics is not None:
        await measure(store, store.metrics, workflows)
        await anyio.sleep(_EVERY_SECONDS)


async def measure(store: Store, metrics: Metrics, workflows: Iterable[str]) -> None:
    now = store.clock.now()
    for name in list(workflows):
        ((stalled, due, oldest),) = await store.read(
            "backlog_of_workflow", workflow=name, now=now, limit=_COUNTED_AT_MOST
        )
        metrics.expect(name)
        metrics.stalled(stalled, name)
        metrics.backlog(due, name)
        metrics.backlog_age(max(now - (oldest or now), 0) / SECOND, name)
    queued = dict.fromkeys({*metrics.lines, (lines.DEFAULT_QUEUE, "")}, (0, now))
    for (manner,) in await store.read("manners"):
        ((route, limit, since, count),) = await store.read(
            "backlog_in_manner", manner=manner, limit=_COUNTED_AT_MOST
        )
        if count:
            line = lines.Route.of(route).shown_queue, limit or ""
            others, oldest = queued.get(line, (0, now))
            queued[line] = others + count, min(oldest, since)
    for line, (count, oldest) in queued.items():
        metrics.queued(count, *line)
        metrics.queued_age((now - oldest) / SECOND, *line)
    metrics.lines = {line for line, (count, _) in queued.items() if count}
