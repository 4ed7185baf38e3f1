"""What `process=True` gains and costs, and what a heartbeat costs.

python benchmarks/process_steps.py STORE
"""

import asyncio
import statistics
import sys
import time

import tarry

wf = tarry.Workflows(namespace="processes")
CALLS, BEATS, JOBS = 500, 300_000, 8


def nothing() -> None: ...


def crunch() -> int:
    return sum(n * n for n in range(5_000_000))


def beat(kind: str) -> float:
    checkpoint = {"none": None, "number": 7, "dict": {"file": "orders.csv", "row": 7}}[kind]
    began = time.perf_counter()
    for _ in range(BEATS):
        tarry.heartbeat(checkpoint)
    return (time.perf_counter() - began) / BEATS


for function in (nothing, crunch, beat):
    wf.step(name=f"{function.__name__} in a thread")(function)
    wf.step(name=f"{function.__name__} in a process", process=True)(function)


@wf.workflow
async def in_a_row(name: str, count: int, arguments: list[str]) -> list[float | int | None]:
    return [await wf.steps[name](*arguments) for _ in range(count)]


async def run(name, count, *arguments):
    return await (await tarry.start(in_a_row, name, count, [*arguments])).return_value()


async def seconds(work):
    times = []
    for _ in range(6):  # the first warms up
        began = time.perf_counter()
        await work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


async def measure(place):
    call = await seconds(lambda: run(f"nothing {place}", CALLS)) / CALLS
    jobs = await seconds(lambda: asyncio.gather(*(run(f"crunch {place}", 1) for _ in range(JOBS))))
    print(f"{place}: an empty step {call * 1e3:.2f} ms; {JOBS} CPU-bound steps {jobs:.2f} s")
    for kind in ("none", "number", "dict"):
        each = statistics.median(await run(f"beat {place}", 3, kind))
        print(f"  heartbeat, checkpoint {kind}: {each * 1e6:.2f} µs")


async def main(store):
    async with tarry.Worker(wf, store):
        for place in ("in a thread", "in a process"):
            await measure(place)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
