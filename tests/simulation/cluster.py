"""The workers and senders of one history, and the faults that befall them."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from functools import partial

import tarry
from tarry.model.clock import SECOND
from tests.simulation import workflows
from tests.simulation.backend import FaultyBackend
from tests.simulation.timeline import Process
from tests.simulation.versions import Versions

LEASE_SECONDS = 2.0
_LINK_FAULTS = {
    "failed commit": (0, 0.03, 0.2),
    "refused commit": (0, 0, 0.05),
    "lost answer": (0, 0.03, 0.2),
    "failed read": (0, 0.1),
    "lost doorbell": (0, 0.3, 1),
    "slow link": (0, 0.03),
    "silent link": (0, 0, 0.01),
}
_PROCESS_FAULTS = ("crash", "pause", "shutdown", "outage", "clock_step")


class Unanswered(Exception):
    """The call's process died or lost the store, so the call may or may not have taken effect."""


class Node(Process):
    """A process with an open client, which may be a worker."""

    def __init__(self, cluster, name, is_worker):
        super().__init__(cluster.timeline)
        self.cluster, self.name, self.is_worker = cluster, name, is_worker
        self.id = self.heard = None
        self.topics = set()  # that it has asked to hear
        self.context = None  # set while it takes calls
        self.troubled_at = self.cut_off_until = self.delayed_until = 0
        self.died_at = None
        self.calls = {}
        self.queues = cluster.queues_of(name)
        self.client = cluster.new_worker(self.queues) if is_worker else tarry.connect()
        self.client._backend = partial(FaultyBackend, self)
        self._stop = self.create_future()
        self.create_task(self._live())

    @property
    def is_cut_off(self):
        return self.timeline.now < self.cut_off_until

    async def _live(self):
        with suppress(tarry.StoreError):  # one that cannot join exits, and is started again
            await self.client.__aenter__()
            self.context = copy_context()
            await self._stop
            self.context = None
            for task in self.calls:
                task.cancel()
            await self.client.__aexit__()
        self.crash()

    def hear(self, notices):
        for notice in notices if self.heard else ():
            if not self.cluster.is_distant or (type(notice), notice.key) in self.topics:
                self.heard(notice)

    def call(self, work):
        async def in_process():
            return await work()

        task = self.create_task(in_process(), context=self.context.copy())
        self.calls[task] = answer = self.cluster.director.create_future()
        task.add_done_callback(self._answer)
        return answer

    def _answer(self, task):
        answer = self.calls.pop(task)
        error = Unanswered() if task.cancelled() else task.exception()
        if answer.done():
            return
        if error is None:
            answer.set_result(task.result())
        else:
            answer.set_exception(Unanswered() if isinstance(error, tarry.StoreError) else error)

    def crash(self):
        if self.died_at is None and not self.cluster.is_over:
            self.frozen, self.died_at = True, self.timeline.now
            for answer in self.calls.values():
                if not answer.done():
                    answer.set_exception(Unanswered())
            self.cluster.replace(self)

    def shutdown(self):
        if not self._stop.done():
            self._stop.set_result(None)

    def pause(self):
        self.frozen = True
        seconds = self.cluster.random.choice((0.1, 0.6, 1.6, 1.6, 2)) * LEASE_SECONDS
        self.troubled_at = max(self.troubled_at, self.timeline.now + seconds * SECOND)
        self.cluster.director.call_later(seconds, self.thaw)

    def clock_step(self):
        self.timeline.step_the_clock(round(1.5 * LEASE_SECONDS * SECOND))
        for node in self.cluster.nodes:  # between a permit and its use, say
            node.delayed_until = max(node.delayed_until, self.timeline.now - self.timeline.stepped)

    def outage(self):
        seconds = self.cluster.random.choice((0.1, 0.5, 1.5, 3)) * LEASE_SECONDS
        self.cut_off_until = self.timeline.now + seconds * SECOND
        self.troubled_at = max(self.troubled_at, self.cut_off_until)


class Cluster:
    def __init__(self, timeline, random, database, ledger, apps):
        self.timeline, self.random, self.database, self.ledger = timeline, random, database, ledger
        self.apps = apps
        self.director = Process(timeline)  # runs the stories, and nothing befalls it
        self.nodes = []
        self.last_writer = None
        self.is_over = self.is_calm = self.is_deployed = False
        workflows.victims[:] = [timeline]
        self.mistake = None  # in the code that new workers get
        self.deploying = asyncio.Lock()
        self.sees_deaths = random.random() < 0.5  # as on SQLite; PostgreSQL waits for the lease
        self.is_distant = random.random() < 0.6  # with lanes and checked writes
        self.versions = Versions(database)
        self._odds = {fault: random.choice(odds) for fault, odds in _LINK_FAULTS.items()}
        self._faults = [fault for fault in _PROCESS_FAULTS if random.random() < 0.6]
        self._odds_after_progress = random.choice((0, 0.05, 0.2))
        self._latency = random.choice((0.001, 0.01, 0.03))
        for number in range(random.choice((2, 2, 3))):
            self._start(f"worker{number}", True)
        for number in range(2):
            self._start(f"sender{number}", False)

    def queues_of(self, name):
        if name == "worker2":
            return self.random.choice((["default"], ["gpu"]))
        return ["default", "gpu"] if name == "worker0" else ["default"]

    def new_worker(self, queues):
        choice = self.random.choice
        release = workflows.patched_release if self.is_deployed else workflows.first_release
        return tarry.Worker(
            [*self.apps, release, workflows.metering(self.mistake)],
            build=f"{self.is_deployed} {self.mistake}",
            max_resident=choice((0, 1, 1000)),
            max_steps=choice((2, 1000)),
            lease=LEASE_SECONDS,
            queues=queues,
            grace=choice((0, 0.2)),
        )

    def _start(self, name, is_worker):
        if not self.is_over:
            self.nodes.append(Node(self, name, is_worker))

    def replace(self, node):
        self.nodes.remove(node)
        self.ledger.note(f"{node.name} is gone")
        self.director.call_later(
            self.random.uniform(0, 0.5), self._start, node.name, node.is_worker
        )

    async def roll_out(self, seconds_between):
        """Restarts the workers one at a time, on today's code."""
        for node in [node for node in self.nodes if node.is_worker]:
            node.shutdown()
            while node.died_at is None:
                await asyncio.sleep(0.1)
            await asyncio.sleep(self.random.random() * seconds_between)

    def latency(self):
        return self.random.random() * (0.4 if self.strikes("slow link", None) else self._latency)

    def strikes(self, fault, node=None):
        if self.is_calm or self.random.random() >= self._odds[fault]:
            return False
        self.ledger.fault(fault, node)
        return True

    async def make_trouble(self, seconds):
        """Strikes processes for that long. After it, no new fault begins."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    await asyncio.sleep(self.random.expovariate(2.5))
                    if self._faults and self.nodes:
                        weights = [1 + 3 * node.is_worker for node in self.nodes]
                        (node,) = self.random.choices(self.nodes, weights)
                        self._light_fuse(node, 40)
        self.is_calm = True
        self.ledger.note("the faults stop")

    def after_progress(self, node):
        """Faults at random times seldom fall just after a commit, where they hurt the most."""
        if self._faults and self.random.random() < self._odds_after_progress:
            self._light_fuse(node, 8)

    def _light_fuse(self, node, most_callbacks):
        node.fuse = self.random.randint(1, most_callbacks)
        node.on_fuse = partial(self._strike, node, self.random.choice(self._faults))

    def _strike(self, node, fault):
        if not self.is_calm and not node.frozen:
            self.ledger.fault(fault, None if fault == "clock_step" else node)
            getattr(node, fault)()

    async def attempt(self, work):
        """Awaits `work()` in some process."""
        while not (ready := [node for node in self.nodes if node.context is not None]):
            await asyncio.sleep(0.1)
        return await self.random.choice(ready).call(work)

    async def insist(self, work):
        """Repeats `work()` until some process has an answer to it."""
        while True:
            with suppress(Unanswered):
                return await self.attempt(work)

    def close(self):
        self.is_over = self.is_calm = True
        for process in self.timeline.processes:
            if isinstance(process, Node) and process.client.supervisor is not None:
                process.call_soon(process.client.supervisor.let_go)
        self.timeline.close()
