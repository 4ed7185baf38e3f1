"""The job that measures the backlog, for a worker that exports metrics."""

from collections.abc import Iterable

import anyio

from tarry.store.store import Store

_EVERY_SECONDS = 10
_COUNTED_AT_MOST = 100_000


async def measure_backlog(store: Store, workflows: Iterable[str]) -> None:
    while store.telemetry is not None:
        for name in list(workflows):
            ((count,),) = await store.read(
                "due_count", workflow=name, now=store.clock.now(), limit=_COUNTED_AT_MOST
            )
            store.telemetry.backlog.set(count, {"tarry.workflow": name})
        await anyio.sleep(_EVERY_SECONDS)
