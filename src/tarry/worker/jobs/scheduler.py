"""The job that starts a scheduled workflow at its ticks. The store lets one worker win each."""

from typing import Any

from tarry.runtime.definitions import Workflow
from tarry.store.rules.starting import Start, Tick
from tarry.store.store import Store
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.outfitter import Outfitter

_LOOK_SECONDS = 60


class Scheduler:
    def __init__(
        self, store: Store, workflow: Workflow[..., Any], lease: Lease, outfitter: Outfitter
    ) -> None:
        assert workflow.schedule is not None
        self._store = store
        self._workflow = workflow
        self._schedule = workflow.schedule
        self._lease = lease
        self._outfitter = outfitter
        self._wakeup = Wakeup(store.clock)
        self._next_tick = 0

    async def tick(self) -> None:
        schedule, now = self._schedule, self._store.clock.now()
        if now >= self._next_tick and not self._lease.is_draining:
            start = Start(self._workflow.new_run((), {}, now))
            self._outfitter.place(start)
            # Under its oldest name, so that workers from before a rename share each tick.
            schedule_id = f"{self._workflow.names[-1]} {schedule.line} {schedule.zone.key}"
            await self._store.call(Tick(schedule_id, schedule.latest(now), start))
            self._next_tick = schedule.next_after(now)

    async def serve(self) -> None:
        try:
            while not self._lease.is_draining:
                await self.tick()
                self._wakeup.by(self._next_tick)
                await self._wakeup.wait(_LOOK_SECONDS)
        finally:
            self._wakeup.cancel()
