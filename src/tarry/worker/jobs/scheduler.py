"""The job that starts the runs of schedules, for the workflows that this worker has."""

import asyncio
import os
from collections.abc import Iterable

from tarry import logs
from tarry.errors import StoreError
from tarry.model import bounds, ids
from tarry.model.commands import ENTROPY_BYTES
from tarry.store.rules.scheduling import CLOCK_SLACK, Seed, Tick
from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, ScheduleChanged
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.outfitter import Outfitter


class Scheduler:
    def __init__(
        self, store: Store, workflows: Iterable[str], lease: Lease, outfitter: Outfitter
    ) -> None:
        self._store, self._workflows, self._lease = store, workflows, lease
        self._outfitter = outfitter
        self.wakeup = Wakeup(store.clock)
        store.switchboard.listen(ScheduleChanged, EVERYONE, lambda _: self.wakeup.now())

    async def serve(self) -> None:
        while not self._lease.is_draining:
            if not await self.tick():
                await self.wakeup.wait(self._store.backend.doorbell.poll_seconds)

    async def tick(self) -> bool:
        """Whether there may be more to do."""
        store, most = self._store, bounds.TICKS
        rows = await store.read("next_ticks", workflows=as_list(self._workflows))
        now, due = store.clock.now(), dict[str, str]()  # each with its workflow
        if rows and (rows[0][2] or 0) > now + CLOCK_SLACK:
            ahead = await store.read("schedules_checked_after", after=now + CLOCK_SLACK, limit=most)
            due |= {name: "" for (name,) in ahead}
        for workflow, next_at, _ in rows:
            if next_at is not None and next_at <= now:
                names = await store.read("schedules_due", workflow=workflow, now=now, limit=most)
                due |= {name: workflow for (name,) in names}
            elif next_at is not None:
                self.wakeup.by(next_at)
        ticks, placed = [], 0
        for name, workflow in () if self._lease.is_draining else due.items():
            owner = self._outfitter.owner_for(workflow, placed)
            placed += owner is not None
            ticks.append(
                self._call(Tick(name, Seed(ids.new_id(now), os.urandom(ENTROPY_BYTES), owner)))
            )
        return bool(ticks) and all(await asyncio.gather(*ticks))

    async def _call(self, tick: Tick) -> bool:
        try:
            await self._store.call(tick)
        except StoreError:
            raise
        except Exception as error:  # such as a time zone that this machine lacks
            logs.error("tick_failed", error, schedule=tick.name)
            return False
        return True
