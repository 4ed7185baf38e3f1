"""What an outbox, encryption, a delete and a copy cost.

python benchmarks/application.py POSTGRES_URL [outbox] [encryption] [delete] [copy] [--runs N]

It makes and drops databases of its own on that server.
"""

import argparse
import asyncio
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import asyncpg
import psutil

import tarry
from tarry.store.secrecy.keys import new_key

wf = tarry.Workflows()
began_at: asyncio.Queue[float] = asyncio.Queue()
WAKES, ENTRIES, ROUNDS = 100, 20_000, 7
ORDINARY = {"approvals": 4000, "steps": 4000, "fanout": 20_000, "inbox": 3000}


@wf.step
async def begin(order: int) -> None:
    began_at.put_nowait(time.perf_counter())


@wf.workflow
async def fulfil(order: int) -> None:
    await begin(order)


@asynccontextmanager
async def database(server):
    """A new one on that server, or with None a SQLite file."""
    if server is None:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/file.db"
        return
    admin, name = await asyncpg.connect(server), f"bench_{uuid.uuid4().hex}"
    await admin.execute(f"CREATE DATABASE {name}")
    try:
        yield f"{server.rpartition('/')[0]}/{name}"
    finally:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await admin.close()


class Application:
    def __init__(self, url):
        self._url, self._is_sqlite = url, not url.startswith("postgres")

    async def commit(self, count):
        """Gives the time just before its commit."""
        if self._is_sqlite:
            with closing(sqlite3.connect(self._url)) as connection, connection:
                for order in range(count):
                    tarry.outbox(connection).start(fulfil, order)
                return time.perf_counter()
        connection = await asyncpg.connect(self._url)
        async with connection.transaction():
            for order in range(count):
                await tarry.outbox(connection).start(fulfil, order)
            before = time.perf_counter()
        await connection.close()
        return before


async def time_outbox(title, store, url):
    application, waits = Application(url), []
    async with tarry.Worker(wf, store, outboxes=[url]):
        for round in range(WAKES):
            await asyncio.sleep(round % 10 / 100)  # so that it meets a poll at any phase
            committed_at = await application.commit(1)
            waits.append(await began_at.get() - committed_at)
    await application.commit(ENTRIES)
    began = time.perf_counter()
    async with tarry.Worker(wf, store, outboxes=[url]) as worker:
        while await worker.outboxes()[0].has_entries():
            await asyncio.sleep(0.05)
        emptied = time.perf_counter() - began
        for _ in range(ENTRIES):
            await began_at.get()
        ran = time.perf_counter() - began
    waits = sorted(1000 * each for each in waits)
    print(
        f"{title}: to the first step {statistics.median(waits):.1f} ms, at most {waits[-1]:.1f}; "
        f"{ENTRIES / emptied:,.0f} entries a second, and {ENTRIES / ran:,.0f} with their runs"
    )


async def outbox(options):
    server = options.server
    async with database(server) as store:
        await time_outbox("the store's own database", store, store)
    for title, of_store, of_application in [
        ("another PostgreSQL database", server, server),
        ("SQLite store, PostgreSQL outbox", None, server),
        ("two SQLite files", None, None),
    ]:
        async with database(of_store) as store, database(of_application) as url:
            await time_outbox(title, store, url)


async def encryption(options):
    driver = Path(__file__).parent / "engines/ordinary_peer.py"

    def seconds(workload, server, keys):
        command = [
            sys.executable,
            driver,
            workload,
            str(ORDINARY[workload]),
            "--tune",
            "loop=asyncio",
        ]
        command += ["--store", server] if server else []
        printed = subprocess.run(command, env=os.environ | keys, capture_output=True, check=True)
        return json.loads(printed.stdout.splitlines()[-1])["seconds"]

    kinds = {}, {"TARRY_ENCRYPTION_KEYS": new_key()}
    for title, server in (("SQLite", None), ("PostgreSQL", options.server)):
        for workload in ORDINARY:
            rounds = [[seconds(workload, server, keys) for keys in kinds] for _ in range(ROUNDS)]
            clear, encrypted = map(statistics.median, zip(*rounds, strict=True))
            print(f"{title}, {workload}: {encrypted / clear - 1:+.1%} time with a key")


async def fill(store, count):
    async with tarry.Worker(wf, store):
        for first in range(0, count, 2000):
            orders = range(first, min(count, first + 2000))
            runs = await asyncio.gather(*(tarry.start(fulfil, order) for order in orders))
            for _ in orders:
                await began_at.get()
    return runs


async def delete(options):
    for title, server in (("SQLite", None), ("PostgreSQL", options.server)):
        for count in (1000, options.runs // 10):
            async with database(server) as store:
                runs, times = await fill(store, count), []
                async with tarry.connect(store):
                    for run in runs[:9]:
                        began = time.perf_counter()
                        await run.delete()
                        times.append(time.perf_counter() - began)
                size = "" if server else f", {os.path.getsize(store) / 2**20:,.0f} MiB"
                each = statistics.median(times) * 1000
                print(f"{title}, {count:,} runs{size}: a delete takes {each:.0f} ms")


async def copy(options):
    async with AsyncExitStack() as stack:
        servers = None, options.server, None
        first, second, third = [await stack.enter_async_context(database(each)) for each in servers]
        await fill(first, options.runs)
        for title, ends in (("to PostgreSQL", (first, second)), ("to SQLite", (second, third))):
            began, peak = time.perf_counter(), 0
            command = [sys.executable, "-m", "tarry", "copy", *ends, "--json"]
            with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
                while child.poll() is None:
                    peak = max(peak, child.memory_info().rss)
                    time.sleep(0.1)
                done = json.loads(child.stdout.read())
            print(
                f"{title}: {done['runs']:,} runs, {done['rows']:,} rows, "
                f"{time.perf_counter() - began:.0f} s, {peak / 2**20:.0f} MiB"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (outbox, encryption, delete, copy)}
    parser = argparse.ArgumentParser()
    parser.add_argument("server")
    parser.add_argument("parts", nargs="*", default=[*parts])
    parser.add_argument("--runs", type=int, default=1_000_000)
    options = parser.parse_args()
    with asyncio.Runner() as runner:
        for name in options.parts:
            runner.run(parts[name](options))
