"""A worker's life: joining, its background jobs, and handing everything over as it stops."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from tarry import logs
from tarry.actors.attempt import Stop
from tarry.actors.backlog import measure_backlog
from tarry.actors.host import Host
from tarry.actors.intake import Intake
from tarry.actors.membership import Membership
from tarry.actors.scheduler import Scheduler
from tarry.errors import StoreError
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.requests import Reap

_RESTART_SECONDS = 0.2


class Supervisor:
    def __init__(self, host: Host) -> None:
        self.host = host
        self.membership = Membership(host)
        self.intake = Intake(host)
        self._scheduled: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        host = self.host
        host.store.switchboard.listen(host.id, host.hear)
        await self.membership.renew(joining=True)
        await self.membership.look_at_peers()
        await self.start_schedules()
        self._supervise(self.membership.serve, self.intake.serve, self._measure_backlog)
        host.watchdog.start()
        logs.get_logger().info("worker_started", worker_id=host.id, store=host.store.backend.name)

    async def _measure_backlog(self) -> None:
        await measure_backlog(self.host)

    async def start_schedules(self) -> None:
        for name, workflow in self.host.workflows.items():
            if workflow.schedule is not None and name not in self._scheduled:
                self._scheduled.add(name)
                scheduler = Scheduler(self.host, workflow)
                await scheduler.tick()
                self._supervise(scheduler.serve)

    def _supervise(self, *jobs: Callable[[], Awaitable[None]]) -> None:
        async def run_all() -> None:
            async with anyio.create_task_group() as group:
                for job in jobs:
                    group.start_soon(self._keep_going, job)

        # In a task of its own, as the caller may enter and leave a worker from different tasks.
        self._tasks.append(self.host.loop.create_task(run_all()))

    async def _keep_going(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except StoreError as error:
                self.host.report(error)
            except Exception as error:
                logs.error("job_failed", error, job=job.__qualname__)
            await asyncio.sleep(_RESTART_SECONDS)

    async def stop(self) -> None:
        host = self.host
        try:
            await self._drain()
        finally:
            await self.abort()
        with suppress(StoreError):  # failing that, its lease lapses
            await host.store.call(Reap(host.id, gone=True))
        logs.get_logger().info("worker_stopped", worker_id=host.id)

    async def _drain(self) -> None:
        host = self.host
        host.draining = True
        host.store.submit(self.membership.renewal(), lambda answer: None)
        for actor in list(host.residents.by_id.values()):
            actor.poke()
        await self._until(lambda: not host.attempts, host.settings.grace)
        for attempt in list(host.attempts):
            attempt.stop(Stop.SHUTDOWN)
        await self._until(lambda: not host.attempts and not host.residents.by_id, PATIENCE_SECONDS)

    async def _until(self, is_done: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not is_done():
                    changed = asyncio.Event()
                    self.host.on_change = changed.set
                    await changed.wait()

    async def abort(self) -> None:
        """Stops at once, and writes nothing."""
        host = self.host
        host.draining = True
        host.watchdog.stop()
        host.store.switchboard.unlisten(host.id, host.hear)
        self.intake.wakeup.cancel()
        for actor in list(host.residents.by_id.values()):
            actor.leave()
        for attempt in list(host.attempts):
            attempt.stop(Stop.SHUTDOWN)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
