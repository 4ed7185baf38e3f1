"""The job that starts a scheduled workflow at its ticks. The store lets one worker win each."""

from typing import Any

from tarry.actors.host import Host
from tarry.actors.wakeup import Wakeup
from tarry.runtime.definitions import Workflow
from tarry.store.requests import Tick

_LOOK_SECONDS = 60


class Scheduler:
    def __init__(self, host: Host, workflow: Workflow[..., Any]) -> None:
        assert workflow.schedule is not None
        self._host = host
        self._workflow = workflow
        self._schedule = workflow.schedule
        self._wakeup = Wakeup(host.clock)
        self._next_tick = 0

    async def tick(self) -> None:
        host, schedule = self._host, self._schedule
        now = host.clock.now()
        if now >= self._next_tick and not host.draining:
            start = self._workflow.start_request((), {}, now)
            host.offer(start)
            name = f"{self._workflow.name} {schedule.line} {schedule.zone.key}"
            await host.store.call(Tick(name, schedule.latest(now), start))
            self._next_tick = schedule.next_after(now)

    async def serve(self) -> None:
        try:
            while not self._host.draining:
                await self.tick()
                self._wakeup.ring_by(self._next_tick)
                await self._wakeup.wait(_LOOK_SECONDS)
        finally:
            self._wakeup.cancel()
