"""Wake-up times within and between processes, cold replay, and what a heavy run costs the others.

python benchmarks/latency.py [--store POSTGRES_URL]
"""

import argparse
import asyncio
import logging
import random
import statistics
import sys
import time
import uuid
from contextlib import asynccontextmanager

import feature_flows as flows
import uvloop
from feature_flows import Note
from features import check, each, empty_store, finish, listening

import tarry

SAMPLES = 200


def show(name, seconds):
    ordered = sorted(1000 * each for each in seconds)
    median, p99 = statistics.median(ordered), ordered[round(0.99 * (len(ordered) - 1))]
    print(f"| {name} | {median:.2f} | {p99:.2f} | {ordered[-1]:.2f} |", flush=True)


@asynccontextmanager
async def worker_process(store):
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", store)
    try:
        async with tarry.connect(store):
            await finish(flows.in_a_row, 1)
            yield
    finally:
        process.kill()
        await process.wait()


async def wake():
    token = uuid.uuid4().hex
    run = await tarry.start(flows.park, token)
    await tarry.get_hook_by_token(token, wait=30)
    await asyncio.sleep(random.uniform(0.01, 0.02))  # go idle
    sent = time.time()
    await Note(1).resume(token)
    await asyncio.sleep(0.01)
    return await run.return_value() - sent


async def idle_asks():
    token, _ = await listening(SAMPLES)
    for _ in range(SAMPLES):
        await asyncio.sleep(random.uniform(0.01, 0.02))
        sent = time.time()
        check(await Note(1).ask(token), 1)
        yield time.time() - sent


async def idle_latencies(where):
    show(f"wake, {where}", [await wake() for _ in range(SAMPLES)])
    show(f"ask and its reply, {where}", [seconds async for seconds in idle_asks()])
    run = await tarry.start(flows.streaming, SAMPLES, 0.015)
    show(f"chunk to its reader, {where}", [time.time() - at async for _, at in run.readable()])


async def beside(name, heavy):
    """How long a one-step run takes from start to result while `heavy` goes on."""
    going, seconds = asyncio.create_task(heavy), []
    while not going.done():
        began = time.perf_counter()
        await finish(flows.in_a_row, 1)
        seconds.append(time.perf_counter() - began)
    await going
    show(f"a one-step run beside {name}", seconds)


async def big_values(make):
    for n in range(20):
        await finish(flows.big_value, make(n))


async def flood():
    token, run = await listening(50_000)
    await each(50_000, lambda _: Note(1).resume(token))
    await run.return_value()


async def replay(postgres, steps):
    async with empty_store(postgres) as store:
        async with tarry.Worker(flows.wf, store) as worker:
            began, commits = time.perf_counter(), worker.store.commits
            run = await tarry.start(flows.in_a_row, steps, False, "go")
            await tarry.get_hook_by_token("go", wait=600)
            wrote, commits = time.perf_counter() - began, worker.store.commits - commits
        async with tarry.Worker(flows.wf, store):
            began = time.perf_counter()
            await Note(0).resume("go")
            check(await run.return_value(), steps)
            replayed = time.perf_counter() - began
    each_step = f"{wrote / steps * 1e6:.0f} | {replayed / steps * 1e6:.1f}"
    print(f"| {steps:,} | {commits / steps:.2f} | {each_step} |", flush=True)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", help="URL of a PostgreSQL server; SQLite if left out")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.disable()
    if arguments.serve:
        async with tarry.Worker(flows.wf, arguments.serve):
            await asyncio.Event().wait()
    print("| ms | median | 99th percentile | worst |\n|---|--:|--:|--:|")
    async with empty_store(arguments.store) as store, worker_process(store):
        await idle_latencies("from another process")
    async with empty_store(arguments.store) as store, tarry.Worker(flows.wf, store):
        await idle_latencies("in one process")
        await beside("10 MiB values, of zeros", big_values(lambda n: bytes(10 * 2**20)))
        await beside("10 MiB of noise", big_values(lambda n: flows.NOISE[n : n + 10 * 2**20]))
        await beside("steps that return 10 MiB of noise", finish(flows.distinct_results, 20))
        await beside("a run flooded by 100 senders", flood())
        await beside("a fan-out of 50,000 steps", finish(flows.at_once, 50_000, "plain"))
    print("\n| Steps in a row | commits a step | µs a step | µs to replay one |\n|--:|--:|--:|--:|")
    for steps in (100, 10_000, 100_000):
        await replay(arguments.store, steps)


if __name__ == "__main__":
    uvloop.run(main())
