"""The job that tells the store which limits and cron lines this worker's code has.

It does so again whenever workers come or go, so the newest live one's code always stands.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from tarry.errors import StoreError
from tarry.model.commands import RunTemplate
from tarry.model.permits import Terms
from tarry.runtime.definitions import Workflow
from tarry.store import reading
from tarry.store.rows import Plan, WorkerRow
from tarry.store.rules import counters
from tarry.store.rules.limiting import DeclareLimit
from tarry.store.rules.scheduling import DeclareSchedule
from tarry.store.store import Store
from tarry.store.tx.request import Request
from tarry.store.waking.notices import EVERYONE, StoreInDoubt, WorkersChanged
from tarry.worker.catalog import Catalog
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.peers import Peers

_AT_LEAST_EVERY_SECONDS = 60  # a worker may come and go unseen


class Declarations:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        lease: Lease,
        peers: Peers,
        on_declared: Callable[[], None],
    ) -> None:
        self._store, self._catalog, self._lease, self._peers = store, catalog, lease, peers
        self._declared_as_of: object = None
        self._declared_at, self._on_declared = 0.0, on_declared
        self.wakeup = Wakeup(store.clock)
        for kind in StoreInDoubt, WorkersChanged:
            store.switchboard.listen(kind, EVERYONE, self._on_change)

    def _on_change(self, notice: object) -> None:
        self._declared_as_of = None
        self.wakeup.now()

    async def serve(self) -> None:
        store = self._store
        while not self._lease.is_draining:
            is_old = store.loop.time() > self._declared_at + _AT_LEAST_EVERY_SECONDS
            if is_old or self._declared_as_of != self._state():
                await self.declare()
            await self.wakeup.wait(store.backend.doorbell.poll_seconds)

    def _state(self) -> object:
        return self._catalog.edition, self._lease.arrival, [w.arrival for w in self._peers.rows]

    async def declare(self) -> None:
        store, is_gone = self._store, self._store.backend.doorbell.is_gone
        self._declared_as_of, self._declared_at = self._state(), store.loop.time()
        try:
            last = await reading.counter(store, counters.ARRIVALS)
            workers, now = await reading.workers(store), store.clock.now()
            live = [
                each
                for each in workers
                if each.id == store.id or not (each.lease_until <= now or is_gone(each.id))
            ]
            requests = [*await self._limits(live, last), *await self._schedules(live, last)]
            await asyncio.gather(*map(store.call, requests))
        except StoreError:
            self._declared_as_of = None
            raise
        self._on_declared()

    async def _limits(self, live: list[WorkerRow], last_arrival: int) -> list[Request[None]]:
        stored = {row.name async for row in reading.terms(self._store)}
        arrival = self._lease.arrival
        arrivals = {arrival, *(each.arrival for each in live)}
        return [
            DeclareLimit(name, replace(declared, declared_by=arrival), arrivals, last_arrival)
            for name, declared in self._catalog.limits.items()
            if name in stored or declared.terms != Terms()
        ]

    async def _schedules(self, live: list[WorkerRow], last_arrival: int) -> list[Request[None]]:
        workflows, arrival = self._catalog.workflows, self._lease.arrival
        stored = await self._store.read("schedules_declared") if workflows else []
        ids = {workflows[name].name: each for each, name in stored if name in workflows}
        requests: list[Request[None]] = []
        for name, workflow in workflows.items():
            if name == workflow.name and (workflow.timing or name in ids):
                crons = [w.arrival for w in live if {*workflow.names} & {*w.duties().crons}]
                if workflow.timing or not crons:
                    plan, older = self._plan_of(workflow)
                    own = ids.get(name, name)
                    requests.append(DeclareSchedule(own, plan, arrival, crons, last_arrival, older))
        return requests

    def _plan_of(self, workflow: Workflow[..., Any]) -> tuple[Plan | None, str]:
        """And the name that format 1 gave its schedule."""
        if (timing := workflow.timing) is None:
            return None, ""
        run = RunTemplate.of(workflow.new_run((), {}, self._store.clock.now()))
        return Plan(timing, run), f"{workflow.names[-1]} {timing.cron} {timing.timezone}"
