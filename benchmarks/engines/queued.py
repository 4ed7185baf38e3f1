"""Runs through a limit of one for each of 100 keys, on tarry or on DBOS's partitioned queue.

    python queued.py tarry|dbos N [--store URL] [--poll SECONDS]

Each run does one step. They are started 100 at a time, and none ends until all have started, so
that the rest wait in the queue. The time is from the first start to the last result.
"""

import argparse
import asyncio
import json
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import harness
import uvloop

KEYS = 100
inside: Counter[int] = Counter()
all_have_started = threading.Event()


async def work(n: int) -> int:
    inside[n % KEYS] += 1
    await asyncio.sleep(0)
    while not all_have_started.is_set():
        await asyncio.sleep(0.05)
    harness.check(inside[n % KEYS], 1)
    inside[n % KEYS] -= 1
    return n


async def measure(count: int, start, result) -> harness.Report:
    async def begin(n: int) -> None:
        runs[n] = await start(n)

    async def end(n: int) -> None:
        harness.check(await result(runs[n]), n)

    for size in KEYS, count:  # the first round warms it up
        runs, began = {}, time.perf_counter()
        all_have_started.clear()
        await harness.each(size, begin)
        all_have_started.set()
        await harness.each(size, end)
    return harness.rate(count, began, "runs/s")


async def on_tarry(setup: harness.Setup, count: int, poll: float) -> harness.Report:
    import tarry_peer

    import tarry

    wf = tarry.Workflows()
    step = wf.step(work)

    @wf.workflow(concurrency=1, per=lambda n: n % KEYS)
    async def job(n: int) -> int:
        return await step(n)

    async with tarry_peer.fresh_store(setup) as store, tarry.Worker(wf, store):
        return await measure(count, lambda n: tarry.start(job, n), lambda run: run.return_value())


async def on_dbos(setup: harness.Setup, count: int, poll: float) -> harness.Report:
    import dbos_peer
    from dbos import DBOS, SetEnqueueOptions

    step = DBOS.step()(work)

    @DBOS.workflow()
    async def job(n: int) -> int:
        return await step(n)

    async def start(n: int):
        with SetEnqueueOptions(queue_partition_key=str(n % KEYS)):
            return await queue.enqueue_async(job, n)

    async with dbos_peer.launch(setup):
        queue = await DBOS.register_queue_async(
            "jobs", partition_concurrency=1, polling_interval_sec=poll
        )
        return await measure(count, start, lambda run: run.get_result(polling_interval_sec=0.1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=["tarry", "dbos"])
    parser.add_argument("n", type=int)
    parser.add_argument("--store", help="URL of a PostgreSQL server")
    parser.add_argument("--poll", type=float, default=0.01, help="DBOS's polling interval")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = on_tarry if given.engine == "tarry" else on_dbos
        setup = harness.Setup(Path(folder), given.store, {})
        print(json.dumps(uvloop.run(run(setup, given.n, given.poll))))
