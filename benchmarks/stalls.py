"""A worker joins beside many stalled runs: python benchmarks/stalls.py STORE [RUNS]

The store must be empty. Prints the time of a one-step run, and what the stalled runs cost.
"""

import asyncio
import logging
import statistics
import sys
import time
from dataclasses import dataclass

import tarry
from tarry.operating.health import count

_AT_ONCE = 500


@dataclass
class Go(tarry.BaseHook):
    pass


def release(is_bad):
    wf = tarry.Workflows()

    @wf.step
    async def work() -> None: ...

    @wf.workflow
    async def waits(token: str) -> None:
        if is_bad:
            await work()
        await Go.wait(token)

    @wf.workflow
    async def healthy() -> None:
        await work()

    return wf


async def for_each(runs, call):
    for first in range(0, runs, _AT_ONCE):
        await asyncio.gather(*(call(str(n)) for n in range(first, min(first + _AT_ONCE, runs))))


async def serve_healthy_runs(title, wf, is_over):
    began, times = time.perf_counter(), []
    while len(times) < 200 or not await is_over():
        started = time.perf_counter()
        await (await tarry.start(wf.workflows["healthy"])).return_value()
        times.append(1000 * (time.perf_counter() - started))
        await asyncio.sleep(0.01)
    print(
        f"{title}, {time.perf_counter() - began:.0f} s: a healthy run takes "
        f"{statistics.median(times):.1f} ms, p99 {statistics.quantiles(times, n=100)[-1]:.1f}, "
        f"at most {max(times):.0f}"
    )


async def main(location, runs):
    good, bad = release(False), release(True)
    async with tarry.Worker(good, location, build="good") as worker:
        await for_each(runs, lambda token: tarry.start(good.workflows["waits"], token))
        await for_each(runs, lambda token: tarry.get_hook_by_token(token, wait=60))

        async def at_once():
            return True

        await serve_healthy_runs("With none stalled", good, at_once)
    async with tarry.Worker(bad, location, build="bad") as worker:
        await for_each(runs, Go().resume)
        while await count(worker.store, "stalled", runs) < runs:
            await asyncio.sleep(0.5)
        cpu = time.process_time()
        await asyncio.sleep(5)
        print(f"Idle beside {runs:,} stalled: {(time.process_time() - cpu) / 5:.2%} of a core")
    for title, wf in (("bad", bad), ("good", good)):
        async with tarry.Worker(wf, location, build=title) as worker:

            async def has_tried_all(worker=worker):
                arrival = worker.supervisor.lease.arrival
                return not await worker.store.read(
                    "untried", workflow="waits", arrival=arrival, limit=1
                )

            await serve_healthy_runs(f"A {title} worker tries them all", wf, has_tried_all)


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    asyncio.run(main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100_000))
