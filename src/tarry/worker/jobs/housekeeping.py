"""The job that prunes, and removes the `tarry.once` records of runs that are gone."""

import anyio

from tarry import logs
from tarry.model.clock import SECOND
from tarry.store import pruning
from tarry.store.outbox.database import Outbox
from tarry.store.store import Store

_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 3600


async def keep_house(store: Store, prune_after: float | None, outboxes: list[Outbox]) -> None:
    pause = float(_LONGEST_PAUSE_SECONDS)
    if prune_after is not None:
        pause = min(max(prune_after / 10, _SHORTEST_PAUSE_SECONDS), pause)
    swept_at = None
    while True:
        pruned = 0
        if prune_after is not None:
            ended_before = max(0, store.clock.now() - round(prune_after * SECOND))
            async for totals in pruning.prune(store, ended_before):
                pruned = totals.pruned
        if pruned:
            logs.get_logger().info("runs_pruned", runs=pruned)
        if pruned or swept_at is None or store.loop.time() >= swept_at + _LONGEST_PAUSE_SECONDS:
            swept_at = store.loop.time()
            await pruning.forget_records(store, outboxes)
        await anyio.sleep(pause)
