"""A worker's life: putting its parts together, joining, and handing everything over as it stops."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup

from tarry import logs
from tarry.actors.run.actor import RunActor
from tarry.actors.run.ports import Terms
from tarry.actors.token import TokenActors
from tarry.errors import StoreError
from tarry.model.clock import SECOND
from tarry.model.holds import Build
from tarry.runtime.definitions import Workflows
from tarry.store import reading
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.outbox.database import LockedError, Outbox, ServesAnotherError
from tarry.store.rows import WorkflowRow
from tarry.store.rules.leases import Reap
from tarry.store.waking.notices import RunAlert
from tarry.worker.catalog import Catalog
from tarry.worker.jobs import signatures
from tarry.worker.jobs.admission import Admission
from tarry.worker.jobs.backlog import keep_measuring
from tarry.worker.jobs.courier import Courier
from tarry.worker.jobs.declarations import Declarations
from tarry.worker.jobs.dispatcher import Dispatcher
from tarry.worker.jobs.housekeeping import keep_house
from tarry.worker.jobs.intake import Intake
from tarry.worker.jobs.membership import Membership
from tarry.worker.jobs.requeueing import Requeueing
from tarry.worker.jobs.revival import Revival
from tarry.worker.jobs.scheduler import Scheduler
from tarry.worker.jobs.sweep import Sweep
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.outfitter import Outfitter
from tarry.worker.peers import Peers
from tarry.worker.progress import Progress
from tarry.worker.residents import Residents
from tarry.worker.settings import Settings
from tarry.worker.steps.congestion import Congestion
from tarry.worker.steps.gates import Gates
from tarry.worker.steps.outgoing import Router
from tarry.worker.steps.processes import cores
from tarry.worker.steps.run_steps import RunSteps
from tarry.worker.steps.runner import Runner
from tarry.worker.steps.taken import TakenSteps
from tarry.worker.trouble import StoreTrouble
from tarry.worker.watchdog import Watchdog

_RESTART_SECONDS = 0.2
_UNWINDING_SECONDS = 2  # for a step that has been cancelled


class Supervisor:
    """Makes a worker's parts, gives each the ones that it needs, and starts and stops them.

    No part refers back to it. Only the `Worker` that made it calls it.
    """

    def __init__(
        self,
        tokens: TokenActors,
        catalog: Catalog,
        settings: Settings,
        outboxes: Sequence[Outbox] = (),
    ) -> None:
        self._store = store = tokens.store
        self._grace = settings.grace
        self._trouble, self._progress, peers = StoreTrouble(store), Progress(), Peers(store)
        self._watchdog = Watchdog(store, settings.lease)
        self._catalog, workflows = catalog, catalog.workflows
        self.workflows = workflows
        self.lease = Lease(store, settings.lease, settings.build, catalog, self._trouble)
        self.gates = Gates(settings.max_steps, settings.max_threads, cores())
        self.runner = Runner(store, self.lease, self._progress, self.gates)
        dispatching = Wakeup(store.clock)
        congestion = Congestion(self.runner.attempts, dispatching.now)
        router = Router(catalog, store.id, settings.build)
        make_steps = partial(RunSteps, self.runner, self.gates, congestion, router)
        stall_limit = round(settings.stall_limit * SECOND)
        terms = Terms(Build(settings.build), stall_limit, peers.read_all, asyncio.Lock())

        def make_actor(run_id: str) -> RunActor:
            home, outfit = self.residents, self.outfitter.outfit
            return RunActor(run_id, tokens, home, make_steps, outfit, self._trouble, terms)

        self.residents = Residents(workflows, settings, self.lease, self._progress, make_actor)
        self.outfitter = Outfitter(store, workflows, self.residents, peers)
        self._membership = Membership(store, self.lease, peers, self._trouble)
        self._intake = Intake(store, workflows, self.residents, peers, self._progress)
        self._sweep = Sweep(store, self.residents, self.runner)
        self._revival = Revival(store, workflows, self.residents, self.lease, self._progress)
        self._requeueing = Requeueing(store, catalog, self.lease, peers)
        self._admission = Admission(
            store, workflows, self.residents, self._progress, self._requeueing.is_outdated
        )
        self._taken = TakenSteps(
            self.runner,
            catalog,
            self.residents,
            self._trouble,
            self._progress.made,
            self._admission.once_admitted,
        )
        self._dispatcher = Dispatcher(
            self.runner, self.gates, catalog, self._taken, dispatching, self._progress
        )
        self._declarations = Declarations(
            store, catalog, self.lease, peers, self._requeueing.is_due.set
        )
        self._scheduler = Scheduler(store, workflows, self.lease, self.outfitter)
        self._couriers = [
            Courier(outbox, tokens, workflows, self.lease, peers, self.outfitter)
            for outbox in (*outboxes, *filter(None, [store.backend.outbox]))
        ]
        self._prune_after = settings.prune_after
        self._wakeups = [
            each.wakeup
            for each in (self._intake, self._dispatcher, self._admission, self._scheduler)
        ]
        self._jobs: TaskGroup | None = None
        self._supervising: asyncio.Task[None] | None = None

    async def start(self) -> None:
        store = self._store
        store.halves_bursts = False
        store.switchboard.listen(RunAlert, store.id, self.residents.on_alert)
        await self.lease.renew()
        # In a task of its own, as the caller may enter and leave a worker from different tasks.
        started = anyio.Event()
        self._supervising = self.runner.sentinel = store.loop.create_task(self._supervise(started))
        await started.wait()
        await self._membership.look()
        await self._declarations.declare()
        await self._start_couriers()
        self._start_job("declarations", self._declarations.serve)
        self._start_job("requeueing", self._requeueing.serve)
        self._start_job("dispatcher", self._dispatcher.serve)
        self._start_job("admission", self._admission.serve)
        self._start_job("scheduler", self._scheduler.serve)
        self._start_job("membership", self._membership.serve)
        self._start_job("intake", self._intake.serve)
        self._start_job("revival", self._revival.serve)
        self._start_job("sweep", self._sweep.serve)
        self._start_job("backlog", partial(keep_measuring, store, self.workflows))
        self._start_job("signatures", partial(signatures.publish, store, self.workflows))
        self._watchdog.start()
        for queue, steps in self._catalog.queues().items():
            if not steps:
                logs.warn("queue_has_no_steps", queue=queue)
        await self._check_handlers()
        logs.get_logger().info("worker_started", worker_id=store.id, store=store.backend.name)

    async def _check_handlers(self) -> None:
        handlers = {each.on_failure.name for each in self.workflows.values() if each.on_failure}
        if unknown := handlers - self.workflows.keys():
            async for page in reading.pages(self._store, WorkflowRow):
                unknown -= {name for name, _ in page}
        for name in sorted(unknown):
            logs.warn("on_failure_unknown", workflow=name, cause="no worker has ever had it")

    @property
    def outboxes(self) -> list[Outbox]:
        return [courier.outbox for courier in self._couriers]

    async def _start_couriers(self) -> None:
        joined: dict[str, Courier] = {}
        for courier in [*self._couriers]:
            try:
                if joined.setdefault(await courier.join(), courier) is not courier:
                    self._couriers.remove(courier)  # one database, under two URLs
            except LockedError:
                pass  # it joins once the application's transaction is over
            except ServesAnotherError as error:
                if courier.outbox is not self._store.backend.outbox:
                    raise
                logs.warn("outbox_not_served", cause=str(error))
                self._couriers.remove(courier)
        for courier in self._couriers:
            self._start_job("outbox", courier.serve)
        if (outboxes := self.outboxes) or self._prune_after is not None:
            self._start_job(
                "housekeeping", partial(keep_house, self._store, self._prune_after, outboxes)
            )

    async def add(self, apps: list[Workflows]) -> None:
        self._catalog.add(apps)
        await self._declarations.declare()
        self.look_now()

    def look_now(self) -> None:
        """Has the jobs look at the store for work, ahead of their next poll."""
        for wakeup in (*self._wakeups, self._sweep.wakeup, *(c.wakeup for c in self._couriers)):
            wakeup.now()

    @property
    def is_looking_for_work(self) -> bool:
        wakeups = (*self._wakeups, *(courier.wakeup for courier in self._couriers))
        return not all(wakeup.is_asleep for wakeup in wakeups)

    async def _supervise(self, started: anyio.Event) -> None:
        async with anyio.create_task_group() as self._jobs:
            self._start_job("lease", self.lease.serve)
            self._start_job("standby", self.lease.stand_by)
            started.set()

    def _start_job(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        assert self._jobs is not None
        self._jobs.start_soon(self._keep_going, name, job, name=f"tarry {name}")

    async def _keep_going(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await job()
            except StoreError as error:
                self._trouble.store_failed(error)
            except Exception as error:
                logs.error("job_failed", error, job=name)
            await anyio.sleep(_RESTART_SECONDS)

    async def stop(self) -> None:
        store = self._store
        try:
            await self._drain()
        finally:
            await self.abort()
        for courier in self._couriers:
            await courier.finish()
        with suppress(StoreError):  # failing that, its lease lapses
            await store.call(Reap(store.id))
        logs.get_logger().info("worker_stopped", worker_id=store.id)

    async def _drain(self) -> None:
        """Lets running steps finish, within the grace period, and releases every run."""
        attempts, actors = self.runner.attempts, self.residents.by_id
        self.lease.begin_draining(announce=True)
        for actor in list(actors.values()):
            actor.wake()
        await self._until(lambda: not attempts, self._grace)
        self.runner.stop_all()
        await self._until(lambda: not attempts, _UNWINDING_SECONDS)
        self.runner.give_up_on_all()
        await self._until(self._has_handed_over, PATIENCE_SECONDS)

    def _has_handed_over(self) -> bool:
        has_steps = self._dispatcher.is_taking or not self._taken.are_reported
        return not (has_steps or self.residents.by_id)

    async def _until(self, is_done: Callable[[], bool], seconds: float) -> None:
        with anyio.move_on_after(seconds):
            while not is_done():
                await self._progress.next()

    def let_go(self) -> None:
        """Drops every run from memory, and writes nothing."""
        self.lease.begin_draining(announce=False)
        self._taken.close()
        self._store.switchboard.unlisten(RunAlert, self._store.id, self.residents.on_alert)
        for actor in list(self.residents.by_id.values()):
            actor.dismiss()

    async def abort(self) -> None:
        """Stops at once, and writes nothing."""
        self._watchdog.stop()
        self.let_go()
        self.runner.stop_all()
        for wakeup in self._wakeups:
            wakeup.cancel()
        if self._jobs is not None:
            self._jobs.cancel_scope.cancel()
        if self._supervising is not None:
            self._supervising.cancel()  # it may not have begun
            await asyncio.wait([self._supervising])
        await self.runner.processes.close()
