"""Mixed load on a store while its workers are killed, with every result checked.

    python benchmarks/soak.py STORE --minutes 20    a steady rate; does anything grow?
    python benchmarks/soak.py STORE --kills 1000    kill -9 upon kill -9; is anything lost?

Give it a store of its own, since it prunes finished runs. It exits 1 on any fault.
"""

import argparse
import asyncio
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import asyncpg
import psutil
import soak_load

import tarry
from tarry.store import listing
from tarry.store.rules.prune import Prune

FORKS = multiprocessing.get_context("forkserver")
# What a worker would import on first use is imported once, which keeps each kill cheap.
FORKS.set_forkserver_preload(
    [
        *(
            "tarry",
            "tarry.store.postgres.backend",
            "tarry.store.sqlite.backend",
            "anyio._backends._asyncio",
        ),
        *("psutil", "structlog", "pydantic.type_adapter", "pydantic.main", "pydantic.fields"),
    ]
)
MIB = 2**20
STORM_SCENARIOS = 12  # under way at any moment
SCENARIO_SECONDS = 600
# How far a peak in the last quarter may lie above the peak of the first half.
ALLOWED_GROWTH = {"memory MiB": 5, "open files": 3, "connections": 1, "threads": 4, "WAL MiB": 32}


def work(store, lease, commits, is_doomed, ready):
    async def serve():
        asyncio.get_running_loop().add_reader(
            multiprocessing.parent_process().sentinel, os._exit, 1
        )
        apps = [soak_load.wf, soak_load.poison] if is_doomed else soak_load.wf
        async with tarry.Worker(apps, store, lease=lease) as worker:
            while worker.store.commits < commits:
                await asyncio.sleep(0.01)
            ready.send(True)
            await asyncio.Event().wait()

    logging.basicConfig(level=logging.ERROR)
    asyncio.run(serve())


class Soak:
    def __init__(self, client, store, folder):
        self.client, self.store, self.folder = client, store, folder
        self.counts = Counter()
        self.faults = []
        self.workers = []
        self.under_way = {}  # each scenario's task, and when it began
        self.scenarios = itertools.cycle(soak_load.SCENARIOS)
        self.random = random.Random(0)

    async def start_worker(self, lease, commits=0, is_doomed=False):
        """Returns once the worker has made that many commits. A doomed one also takes poison."""
        ours, theirs = FORKS.Pipe(duplex=False)
        arguments = self.store, lease, commits, is_doomed, theirs
        worker = FORKS.Process(target=work, args=arguments, daemon=True)
        with ours:
            with theirs:
                worker.start()
            self.workers.append(worker)
            await asyncio.to_thread(ours.poll, None)
        return worker

    async def kill(self, worker):
        """Whether it was still alive."""
        worker.kill()
        while worker.is_alive():  # not join() in a thread, which races others for the exit code
            await asyncio.sleep(0.001)
        if (code := worker.exitcode) == soak_load.POISONED:
            self.counts["deaths by poison"] += 1
        elif code != -signal.SIGKILL:
            self.faults.append(f"a worker ended by itself, with code {code}")
        self.workers.remove(worker)
        worker.close()
        return code == -signal.SIGKILL

    async def keep_killing(self, lease, lifetime, kills):
        """Each worker makes some commits, however slowly, then lives up to `lifetime` s more."""
        for _ in kills:
            was_killed = False
            while not was_killed:
                worker = await self.start_worker(lease, self.random.randrange(12), is_doomed=True)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.random.uniform(0, lifetime)):
                        while worker.is_alive():
                            await asyncio.sleep(0.01)
                was_killed = await self.kill(worker)
            self.counts["kills"] += 1

    def begin_scenario(self, scenario=None):
        task = asyncio.create_task(self._check(scenario or next(self.scenarios)))
        self.under_way[task] = self.client.store.clock.now()
        task.add_done_callback(self.under_way.pop)
        return task

    async def _check(self, scenario):
        token = uuid.uuid4().hex
        try:
            async with asyncio.timeout(SCENARIO_SECONDS):
                self.counts.update(await scenario(token, self.folder), scenarios=1)
        except Exception as error:
            self.faults.append(f"{scenario.__name__} {token}: {error!r}")

    async def load_at_rate(self, rate):
        began = time.monotonic()
        for count in itertools.count(1):
            self.begin_scenario()
            await asyncio.sleep(began + count / rate - time.monotonic())

    async def load_flat_out(self):
        while True:
            await asyncio.shield(self.begin_scenario())

    async def keep_poisoning(self, pause):
        while True:
            await self.begin_scenario(soak_load.poison_the_workers)
            await asyncio.sleep(pause)

    async def keep_pruning(self):
        store = self.client.store
        while True:
            await asyncio.sleep(5)
            checked_upto = min(self.under_way.values(), default=store.clock.now())
            old = listing.runs(store, before=(checked_upto, ""), limit=500)
            run_ids = [run.id async for run in old]
            pruned = await store.call(Prune(run_ids, checked_upto))
            self.counts["runs pruned"] += len(pruned)

    async def sample(self, worker):
        process = psutil.Process(worker.pid)
        wal, size = await disk_use(self.store, self.client.store.backend.name)
        return {
            "memory MiB": process.memory_info().rss / MIB,
            "open files": process.num_fds(),
            "connections": len(process.net_connections("tcp")),
            "threads": process.num_threads(),
            "WAL MiB": wal / MIB,
            "store MiB": size / MIB,
            "CPU s": sum(process.cpu_times()[:2]),
        }

    async def soak(self, minutes, rate):
        steady = await self.start_worker(lease=10)
        samples, began = [], time.monotonic()
        async with asyncio.TaskGroup() as group:
            jobs = [self.keep_killing(10, 30, itertools.count()) for _ in range(2)]
            jobs += [self.load_at_rate(rate), self.keep_pruning(), self.keep_poisoning(60)]
            tasks = [group.create_task(job) for job in jobs]
            for count in range(1, 21):
                await asyncio.sleep(began + minutes * 3 * count - time.monotonic())
                samples.append(await self.sample(steady))
                figures = ", ".join(f"{name} {value:.4g}" for name, value in samples[-1].items())
                print(f"minute {minutes * count / 20:g}: {figures}", flush=True)
            for task in tasks:
                task.cancel()
        self.faults += growth(samples)

    async def storm(self, kills):
        to_go = iter(range(kills))
        async with asyncio.TaskGroup() as group:
            jobs = [self.keep_pruning(), *(self.load_flat_out() for _ in range(STORM_SCENARIOS))]
            tasks = [group.create_task(job) for job in (*jobs, self.keep_poisoning(0))]
            await asyncio.gather(*(self.keep_killing(1, 0.1, to_go) for _ in range(3)))
            for task in tasks:
                task.cancel()
        await self.start_worker(lease=10)


async def disk_use(store, name):
    """Bytes of write-ahead log, and of tables."""
    if not name.startswith("postgresql://"):
        return Path(f"{name}-wal").stat().st_size, Path(name).stat().st_size
    connection = await asyncpg.connect(store)
    try:
        return await connection.fetchrow(
            "SELECT sum(size)::bigint, pg_database_size(current_database()) FROM pg_ls_waldir()"
        )
    finally:
        await connection.close()


def growth(samples):
    for name, allowed in ALLOWED_GROWTH.items():
        values = [sample[name] for sample in samples]
        early, late = max(values[: len(values) // 2]), max(values[-len(values) // 4 :])
        if late > early + allowed:
            yield f"{name} grew from {early:.4g} to {late:.4g}"


async def main(options):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.connect(options.store) as client:
            soak = Soak(client, options.store, folder)
            try:
                if options.kills:
                    await soak.storm(options.kills)
                else:
                    await soak.soak(options.minutes, options.rate)
                await asyncio.gather(*soak.under_way)
            finally:
                for worker in list(soak.workers):
                    await soak.kill(worker)
    figures = ", ".join(f"{count} {name}" for name, count in sorted(soak.counts.items()))
    print(f"{figures}, {len(soak.faults)} faults, in {time.monotonic() - began:.0f} s")
    for fault in soak.faults:
        print(fault)
    return 1 if soak.faults else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=20)
    length.add_argument("--kills", type=int)
    parser.add_argument("--rate", type=float, default=2, help="scenarios a second, in a soak")
    sys.exit(asyncio.run(main(parser.parse_args())))
