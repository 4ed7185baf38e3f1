"""`tarry.Worker`: a client that also runs workflows."""

import asyncio
from contextlib import AsyncExitStack
from contextvars import copy_context
from dataclasses import dataclass
from typing import Self

from tarry.actors import collector
from tarry.actors.host import Host, Settings
from tarry.actors.membership import release
from tarry.actors.worker import Supervisor
from tarry.client.connection import Client
from tarry.errors import ContextError, StoreError
from tarry.model import durations
from tarry.model.durations import Duration
from tarry.model.events import PROTOCOL_VERSION
from tarry.runtime.definitions import Workflows, as_list, by_name
from tarry.store import reading
from tarry.store.locations import Location


@dataclass(frozen=True)
class Health:
    healthy: bool  # it can reach its store, holds its lease, and takes work
    worker_id: str
    release: str
    resume_version: int  # of the carried messages that it accepts
    workflows: list[str]
    resident_runs: int
    running_steps: int


class Worker(Client):
    def __init__(
        self,
        workflows: Workflows | list[Workflows],
        store: Location | None = None,
        *,
        max_resident: int = Settings.max_resident,
        max_steps: int = Settings.max_steps,
        lease: Duration = Settings.lease,
        grace: Duration = Settings.grace,
    ) -> None:
        super().__init__(store)
        self._apps = as_list(workflows)
        self._settings = Settings(
            max_resident,
            max_steps,
            durations.length_in_seconds("lease", lease),
            durations.length_in_seconds("grace", grace),
        )
        self._exit = AsyncExitStack()
        self.supervisor: Supervisor

    async def __aenter__(self) -> Self:
        workflows = by_name(self._apps)
        async with AsyncExitStack() as stack:
            await super().__aenter__()
            stack.push_async_callback(super().__aexit__)
            stand_in = Client.stand_in if self._joined else None
            for app in self._apps:
                if app.lifespan is not None and not (stand_in and app in stand_in._apps):
                    await stack.enter_async_context(app.lifespan())
            if stand_in is not None:
                await stand_in.run(stand_in._adopt(self._apps))
            else:
                stack.enter_context(collector.relaxed())
                self.host = Host(self.tokens, workflows, self._settings)
                self.supervisor = Supervisor(self.host)
                stack.push_async_callback(self._stop)
                await self.supervisor.start()
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._exit.aclose()

    async def _stop(self) -> None:
        stopping = asyncio.ensure_future(self.supervisor.stop())
        try:
            await asyncio.shield(stopping)
        except asyncio.CancelledError:
            stopping.cancel()
            raise

    async def _adopt(self, apps: list[Workflows]) -> None:
        """Runs the workflows of a worker that has joined this one."""
        assert self.host is not None
        self.host.workflows.update(by_name([*self._apps, *apps]))
        self.host.context = copy_context()
        await self.supervisor.start_schedules()
        self.supervisor.intake.wakeup.ring()

    async def health(self) -> Health:
        host = self.host
        if host is None:
            raise ContextError("The worker is not open. Use it in `async with`.")
        try:
            rows = await self.run(reading.workers(self.store))
        except StoreError:
            rows = []
        is_member = any(row.id == host.id and row.lease_until > host.clock.now() for row in rows)
        return Health(
            is_member and not host.draining,
            host.id,
            release(),
            PROTOCOL_VERSION,
            list(host.workflows),
            len(host.residents.by_id),
            len(host.attempts),
        )
