"""The job that measures the backlog, for a worker that exports metrics."""

import asyncio

from tarry.actors.host import Host

_EVERY_SECONDS = 10
_COUNTED_AT_MOST = 100_000


async def measure_backlog(host: Host) -> None:
    while host.telemetry is not None:
        for name in list(host.workflows):
            ((count,),) = await host.store.read(
                "due_count", workflow=name, now=host.clock.now(), limit=_COUNTED_AT_MOST
            )
            host.telemetry.backlog.set(count, {"tarry.workflow": name})
        await asyncio.sleep(_EVERY_SECONDS)
