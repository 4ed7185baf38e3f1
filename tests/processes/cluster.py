"""Real processes on one store. They fork from a server that has tarry imported, so are cheap."""

import asyncio
import logging
import multiprocessing
import os
import signal
from contextlib import ExitStack, closing
from typing import NamedTuple

import psutil

import tarry
from tarry.store.postgres import statements as postgres_statements
from tarry.store.sqlite import statements as sqlite_statements
from tarry.store.sqlite.lock import WriteLock
from tarry.store.tx import unlocked
from tests.processes import app
from tests.support.databases import is_sqlite, path_of
from tests.support.waiting import until

FORKS = multiprocessing.get_context("forkserver")
_USED_LATER = ("pydantic.main", "pydantic.type_adapter", "anyio._backends._asyncio", "structlog")
FORKS.set_forkserver_preload(["pytest", "tarry.store.sqlite.backend", *_USED_LATER, __name__])
# Outlasts any test, so a takeover that is seen owes nothing to the lease.
LONG_LEASE = 3600
SHORT_LEASE = 0.3


class Trap(NamedTuple):
    """Has a process signal itself around its `count`th commit with a `request` in it."""

    request: type
    count: int
    moment: str  # before, during (written and not committed) or after (committed, not answered)
    signal: int = signal.SIGKILL

    def set(self, store):
        transact, seen = store.backend.transact, 0

        def trapped(work, done):
            nonlocal seen
            matches = any(type(request) is self.request for request in work.requests)
            seen += matches
            if not matches or seen != self.count:
                return transact(work, done)
            if self.moment == "before":
                self._spring()
            elif self.moment == "during":
                self._spring_at_commit()

            def answer(outcome):
                if self.moment == "after":
                    self._spring()
                done(outcome)

            transact(work, answer)

        store.backend.transact = trapped

    def _spring(self):
        signal.raise_signal(self.signal)

    def _spring_at_commit(self):
        on_sqlite, on_postgres = sqlite_statements.transact, postgres_statements.transact
        attempts = unlocked.attempts

        def with_locks(work):  # as a checked write has no such moment
            work.is_contended = True
            unlocked.attempts = attempts
            return attempts(work)

        def sqlite_transact(connection, *rest):
            sqlite_statements.transact = on_sqlite
            connection.set_trace_callback(lambda text: text == "COMMIT" and self._spring())
            try:
                return on_sqlite(connection, *rest)
            finally:
                connection.set_trace_callback(None)

        async def postgres_transact(*arguments):
            outcome = await on_postgres(*arguments)
            postgres_statements.transact = on_postgres  # only now, as it may have had to go again
            self._spring()
            return outcome

        unlocked.attempts = with_locks
        sqlite_statements.transact = sqlite_transact
        postgres_statements.transact = postgres_transact


def _main(folder, pipe, function, arguments):
    async def run():
        parent = multiprocessing.parent_process().sentinel
        asyncio.get_running_loop().add_reader(parent, os._exit, 1)
        pipe.send(await function(pipe.send, *arguments))

    app.folder = folder
    logging.basicConfig(filename=folder / f"{os.getpid()}.log", level=logging.WARNING)
    asyncio.run(run())


async def _work(tell, store, workflows, trap, settings):
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with tarry.Worker(
        workflows() if callable(workflows) else getattr(app, workflows), store, **settings
    ) as worker:
        if trap is not None:
            trap.set(worker.store)
        tell(worker.store.id)
        await stopping.wait()


async def _be_client(tell, store, trap, function, arguments):
    async with tarry.connect(store) as client:
        if trap is not None:
            trap.set(client.store)
        return await function(*arguments)


class Child:
    def __init__(self, folder, function, *arguments):
        self._pipe, theirs = FORKS.Pipe(duplex=False)
        self._process = FORKS.Process(target=_main, args=(folder, theirs, function, arguments))
        with theirs:
            self._process.start()
        self.pid = self._process.pid
        self.worker_id = None
        self._log = folder / f"{self.pid}.log"

    async def answer(self):
        await until(self._pipe.poll, 60)
        return self._pipe.recv()

    @property
    def is_alive(self):
        return self._process.is_alive()

    async def exit_code(self):
        await until(lambda: not self.is_alive)
        return self._process.exitcode

    async def kill(self):
        self._process.kill()
        assert await self.exit_code() == -signal.SIGKILL

    def terminate(self):
        self._process.terminate()

    async def until_stopped(self):
        await until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def go_on(self):
        os.kill(self.pid, signal.SIGCONT)

    async def until_warned(self, event):
        lines = await until(lambda: [x for x in self._log.read_text().splitlines() if event in x])
        return lines[0]

    def close(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


class Cluster:
    def __init__(self, store, folder):
        self.store, self._folder = store, folder
        self._children = []

    def spawn(self, function, *arguments):
        """Runs `await function(tell, *arguments)`. What it tells or returns is an `answer()`."""
        self._children.append(Child(self._folder, function, *arguments))
        return self._children[-1]

    def client(self, function, *arguments, trap=None):
        return self.spawn(_be_client, self.store, trap, function, arguments)

    def spawn_worker(self, workflows="wf", trap=None, lease=LONG_LEASE, **settings):
        return self.spawn(_work, self.store, workflows, trap, settings | {"lease": lease})

    async def worker(self, *arguments, **settings):
        child = self.spawn_worker(*arguments, **settings)
        child.worker_id = await child.answer()
        return child

    async def victim(self, **settings):
        """A worker that will be killed. On PostgreSQL a short lease is quickest to show it."""
        lease = LONG_LEASE if is_sqlite(self.store) else SHORT_LEASE
        return await self.worker(lease=lease, **settings)

    async def pause(self, child):
        """Stops a process at a moment when it holds no lock on a SQLite file."""
        with ExitStack() as stack:
            if is_sqlite(self.store):
                stack.enter_context(stack.enter_context(closing(WriteLock(path_of(self.store)))))
            os.kill(child.pid, signal.SIGSTOP)
            await child.until_stopped()

    def close(self):
        for child in self._children:
            child.close()
