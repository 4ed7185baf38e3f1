"""What more workers give, what idle clients cost, and what an approval costs the server.

    python benchmarks/scaling.py [--postgres URL]

The caller is this process, and the workers are others. The server must be on this machine.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "engines"))

import asyncpg
import distance
import harness
import psutil
import tarry_peer
import uvloop
from tarry_peer import wf

import tarry

APPROVALS, CRUNCHES, IDLE_CLIENTS, ROUNDS = 8000, 400, 50, 3


@wf.step
def crunch(n: int) -> int:
    return sum(i * i for i in range(n))


@wf.step
async def crunch_on_the_loop(n: int) -> int:
    return crunch.function(n)


@wf.workflow
async def crunching(n: int, in_a_thread: bool) -> int:
    return await (crunch if in_a_thread else crunch_on_the_loop)(n)


@asynccontextmanager
async def workers(count: int, server: str | None = None) -> AsyncIterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        async with (
            tarry_peer.fresh_store(harness.Setup(Path(folder), server, {})) as store,
            tarry_peer.workers_elsewhere(store, count, __file__),
        ):
            await approvals(200)
            yield store


async def approvals(count: int = APPROVALS) -> float:
    return (await harness.approvals(tarry_peer.Engine(), count))["value"]


async def crunches(*, in_a_thread: bool) -> float:
    async def one(_: int) -> None:
        run = await tarry.start(crunching, n, in_a_thread)
        harness.check(await run.return_value(), expected)

    n, expected = 300_000, sum(i * i for i in range(300_000))
    began = time.perf_counter()
    await harness.each(CRUNCHES, one)
    return CRUNCHES / (time.perf_counter() - began)


async def on_sqlite() -> None:
    rates: dict[int, list[list[float]]] = {1: [], 2: []}
    for _ in range(ROUNDS):
        for count, found in rates.items():
            async with workers(count):
                slow = [await crunches(in_a_thread=each) for each in (True, False)]
                found.append([await approvals(), *slow])
    for count, found in rates.items():
        quick, threaded, looped = map(statistics.median, zip(*found, strict=True))
        print(
            f"SQLite, {count} worker(s): {quick:,.0f} approvals/s; CPU-bound runs/s: "
            f"{threaded:.0f} in threads, {looped:.0f} on the loop"
        )


async def stay_connected(store: str, are_waiting: bool, ready) -> None:
    async def client() -> None:
        async with tarry.connect(store):
            await (run := await tarry.start(tarry_peer.approval, uuid.uuid4().hex, 0)).status()
            await connected.wait()
            await (run.return_value() if are_waiting else asyncio.Future())

    connected = asyncio.Barrier(IDLE_CLIENTS + 1)
    async with asyncio.TaskGroup() as group:
        for _ in range(IDLE_CLIENTS):
            group.create_task(client())
        await connected.wait()
        ready.set()


def clients_process(*arguments) -> None:
    uvloop.run(stay_connected(*arguments))


async def beside_clients(server: str) -> None:
    kinds = {"no other client": None, "50 idle clients": False, "50 that await a result": True}
    rates: dict[str, list[float]] = {kind: [] for kind in kinds}
    processes = multiprocessing.get_context("spawn")
    for _ in range(ROUNDS):
        for kind, are_waiting in kinds.items():
            async with workers(1, server) as store, AsyncExitStack() as stack:
                if are_waiting is not None:
                    ready = processes.Event()
                    others = processes.Process(
                        target=clients_process, args=(store, are_waiting, ready)
                    )
                    others.start()
                    stack.callback(others.kill)
                    harness.check(await asyncio.to_thread(ready.wait, 60), True)
                rates[kind].append(await approvals())
    for kind, found in rates.items():
        print(f"PostgreSQL, {kind}: {statistics.median(found):,.0f} approvals/s")


async def usage(server: str, link: distance.Distant) -> list[float]:
    """So far: the server's CPU seconds, round trips, and bytes of its write-ahead log."""
    connection = await asyncpg.connect(server)
    try:
        written = await connection.fetchval("SELECT pg_current_wal_lsn() - '0/0'")
        main = psutil.Process(connection.get_server_pid()).parent()
        tree = [main, *main.children()]
        return [sum(sum(each.cpu_times()[:4]) for each in tree), link.round_trips(), int(written)]
    finally:
        await connection.close()


async def servers_costs(server: str) -> None:
    with distance.far_away(server) as link:
        for count in 1, 2, 4:
            async with workers(count, link.url):
                before, rate = await usage(server, link), await approvals()
                after = await usage(server, link)
            cpu, trips, written = ((b - a) / APPROVALS for a, b in zip(before, after, strict=True))
            print(
                f"1 ms away, {count} worker(s): {rate:,.0f} approvals/s, each with "
                f"{cpu * 1e6:.0f} µs of the server's CPU, {trips:.2f} round trips "
                f"and {written:,.0f} bytes of WAL"
            )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--postgres", help="URL of a local server with 200 connections to spare")
    if server := parser.parse_args().postgres:
        await beside_clients(server)
        await servers_costs(server)
    else:
        await on_sqlite()


if __name__ == "__main__":
    uvloop.run(main())
