"""`tarry.Worker`: a client that also runs workflows."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from tarry.client.connection import Client
from tarry.client.on_failure import handler_for
from tarry.errors import ContextError, StoreError, UsageError
from tarry.model import durations, lines
from tarry.model.durations import Duration
from tarry.model.events import PROTOCOL_VERSION
from tarry.runtime.definitions import Workflows, as_list, by_name
from tarry.runtime.loop import internals
from tarry.store import formats, reading
from tarry.store.backend import Backend
from tarry.store.locations import Location, one_or_several, other_outboxes
from tarry.store.secrecy.keys import Given
from tarry.worker import builds, collector, forks
from tarry.worker.catalog import Catalog
from tarry.worker.lease import release
from tarry.worker.settings import Settings
from tarry.worker.steps import exits
from tarry.worker.supervisor import Supervisor


@dataclass(frozen=True)
class Health:
    healthy: bool  # it can reach its store, holds its lease, and takes work
    worker_id: str
    release: str
    resume_version: int  # of the carried messages that it accepts
    workflows: list[str]
    resident_runs: int
    running_steps: int
    build: str


class Worker(Client):
    """A client that also runs workflows and steps, for as long as its `async with` lasts.

    Leaving the block gives running steps the grace period, and hands the runs to other workers.
    """

    def __init__(
        self,
        workflows: Workflows | list[Workflows],
        store: Location | None = None,
        *,
        max_resident: int = Settings.max_resident,
        max_steps: int = Settings.max_steps,
        max_threads: int = Settings.max_threads,
        lease: Duration = Settings.lease,
        grace: Duration = Settings.grace,
        stall_limit: Duration = Settings.stall_limit,
        build: str | None = None,
        queues: Iterable[str] | None = None,
        outboxes: Iterable[Location] = (),
        prune_after: Duration | None = None,
        encryption_keys: Given = None,
    ) -> None:
        super().__init__(store, encryption_keys=encryption_keys)
        self._apps = as_list(workflows)
        self._settings = Settings(
            max_resident,
            max_steps,
            durations.length_in_seconds("lease", lease),
            durations.length_in_seconds("grace", grace),
            durations.length_in_seconds("stall_limit", stall_limit),
            builds.name_of(build, by_name(self._apps).values()),
            max_threads,
            None
            if prune_after is None
            else durations.length_in_seconds("prune_after", prune_after),
        )
        self.outbox_locations = one_or_several(outboxes)
        self._queues: list[str] | None = _as_queues(queues)
        self._exit = AsyncExitStack()

    async def _if_older(self, backend: Backend) -> None:
        await formats.wait_and_migrate(backend)

    async def __aenter__(self) -> Self:
        internals.check()
        catalog = Catalog(self._apps, self._queues)
        async with AsyncExitStack() as stack:
            await super().__aenter__()
            stack.push_async_callback(super().__aexit__)
            stand_in = self._joined if isinstance(self._joined, Worker) else None
            stack.enter_context(forks.kept_apart())
            for app in self._apps:
                if app.lifespan is not None and not (stand_in and app in stand_in._apps):
                    await stack.enter_async_context(app.lifespan())
            if stand_in is not None:
                await stand_in.run(stand_in._adopt(self._apps))
            else:
                stack.enter_context(collector.relaxed())
                stack.enter_context(exits.contained(self.store.loop))
                outboxes = await stack.enter_async_context(
                    other_outboxes(self.store.backend, self.outbox_locations, create=True)
                )
                self.store.on_failure = partial(
                    handler_for, catalog.workflows, self.store.clock.now
                )
                self.supervisor = Supervisor(self.tokens, catalog, self._settings, outboxes)
                stack.push_async_callback(_stop, self.supervisor)
                await self.supervisor.start()
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._exit.aclose()

    async def _adopt(self, apps: list[Workflows]) -> None:
        """Runs the workflows of a worker that has joined this one."""
        assert self.supervisor is not None
        self.supervisor.runner.use_current_context()
        await self.supervisor.add(as_list([*self._apps, *apps]))

    async def health(self) -> Health:
        supervisor = self.supervisor
        if supervisor is None:
            raise ContextError("The worker is not open. Use it in `async with`.")
        store = self.store
        try:
            rows = await self.run(reading.workers(store))
        except StoreError:
            rows = []
        is_member = any(row.id == store.id and row.lease_until > store.clock.now() for row in rows)
        return Health(
            healthy=is_member and not supervisor.lease.is_draining,
            worker_id=store.id,
            release=release(),
            resume_version=PROTOCOL_VERSION,
            workflows=list(supervisor.workflows),
            resident_runs=len(supervisor.residents.by_id),
            running_steps=len(supervisor.runner.attempts),
            build=supervisor.lease.build,
        )


def _as_queues(given: Iterable[str] | None) -> list[str]:
    if not isinstance(given, Iterable | None):
        raise UsageError(f"queues takes names, as in queues=['gpu'], not {given!r:.80}.")
    names = [given] if isinstance(given, str) else given or ()
    return [*dict.fromkeys(map(lines.check_queue, names))] or [lines.DEFAULT_QUEUE]


async def _stop(supervisor: Supervisor) -> None:
    # In a task of its own, so that its clean-up outlasts a caller that is cancelled again.
    stopping = asyncio.ensure_future(supervisor.stop())
    try:
        await asyncio.shield(stopping)
    except asyncio.CancelledError:
        stopping.cancel()
        raise
