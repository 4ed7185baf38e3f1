"""Large backlogs and many schedules: python benchmarks/queues.py STORE [PART ...]

The store must be empty. The parts are backlog, turns, schedules and steps.
"""

import asyncio
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import psutil
import uvloop

import tarry
from tarry.operating import health, queues

KEYS, AT_ONCE = 10_000, 500
wf = tarry.Workflows()
api = tarry.Limit("api", rate="1/1000d")
began: list[str] = []
exits = asyncio.Semaphore(0)


@wf.step(limit=api, per="key")
async def call(key: str) -> None:
    began.append(key)


@wf.workflow
async def calls(key: str, count: int) -> None:
    await asyncio.gather(*(call(key) for _ in range(count)))


@wf.step
async def hold(label: str) -> None:
    began.append(label)
    await exits.acquire()


@wf.step(concurrency=1)
async def hold_limited(label: str) -> None:
    await hold.function(label)


@wf.workflow
async def items(label: str, count: int, is_limited: bool) -> None:
    await asyncio.gather(*((hold_limited if is_limited else hold)(label) for _ in range(count)))


@wf.workflow
async def tick() -> None: ...


async def for_each(count: int, act: Callable[[int], Awaitable[object]]) -> None:
    for first in range(0, count, AT_ONCE):
        await asyncio.gather(*map(act, range(first, min(first + AT_ONCE, count))))


async def until(is_so: Callable[[], Awaitable[bool]]) -> None:
    while not await is_so():
        await asyncio.sleep(0.2)


async def until_begun(count: int) -> None:
    while len(began) < count:
        await asyncio.sleep(0.0001)


async def idle_cost(store: str) -> str:
    command = [sys.executable, "-m", "tarry", "worker", f"{__file__}:wf", "--store", store]
    with subprocess.Popen([*command, "--log-level", "warning"]) as worker:
        await asyncio.sleep(5)
        process = psutil.Process(worker.pid)
        before = sum(process.cpu_times()[:2])
        await asyncio.sleep(20)
        cpu, memory = (sum(process.cpu_times()[:2]) - before) / 20, process.memory_info().rss
        worker.terminate()
    return f"an idle worker takes {cpu:.2%} of a core and {memory / 2**20:.0f} MiB"


async def backlog(store: str) -> None:
    """Each key has a run of its own, whose first step uses up its rate."""
    keys = 0
    for total in 10, KEYS:
        async with tarry.Worker(wf, store) as worker:
            first = keys
            await for_each(total - first, lambda n, f=first: tarry.start(calls, str(f + n), 101))
            keys = total

            async def has_settled(worker=worker, keys=keys) -> bool:
                await asyncio.sleep(1)
                (limit,) = (e for e in await queues.limits(worker.store) if e.name == "api")
                return limit.waiting >= 100 * keys - 100 and not worker.supervisor.residents.busy

            await until(has_settled)
            await asyncio.sleep(5)
            own = psutil.Process().memory_info().rss / 2**20
        async with tarry.Worker(wf, store):
            times = []
            for number in range(100):
                key, started = keys - 1 - number % 10, time.perf_counter()
                await api.set(rate=f"{2 + number // 10}/1000d", per=key)
                await until_begun(len(began) + 1)
                times.append(1000 * (time.perf_counter() - started))
                await asyncio.sleep(0.03)
        print(
            f"{100 * keys:,} steps wait, over {keys:,} keys: one is admitted and begun in "
            f"{statistics.median(times):.1f} ms; {await idle_cost(store)}; "
            f"the worker that queued them has {own:.0f} MiB"
        )


@asynccontextmanager
async def then_cleared(store: str) -> AsyncIterator[None]:
    yield
    async with tarry.connect(store):
        for status in "pending", "running":
            found = [each.run_id async for each in tarry.list_runs(workflow=items, status=status)]
            await for_each(len(found), lambda n, found=found: tarry.get_run(found[n]).terminate())


async def turns(store: str) -> None:
    """One slot, or a limit of one. The crowd is one run's steps, or runs of one step."""
    for is_limited, runs in (True, 1), (False, 1), (True, 100_000), (False, 100_000):
        began.clear()
        crowd, each = items.with_options(group="crowd"), 100_000 // runs
        async with then_cleared(store):
            async with tarry.connect(store):
                arguments = "crowd", each, is_limited
                await for_each(runs, lambda _, a=arguments, flow=crowd: tarry.start(flow, *a))
            async with tarry.Worker(wf, store, max_steps=1000 if is_limited else 1, grace=0):
                await until_begun(1)
                waits = [
                    await wait_of(label, options, is_limited)
                    for label, options in [
                        ("another tenant's", {"group": "other"}),
                        ("an urgent one", {"group": "crowd", "priority": 1}),
                    ]
                ]
        where = "a limit" if is_limited else "a slot"
        print(f"Behind 100,000 steps of {runs:,} run(s) for {where}: {'; '.join(waits)}")


async def wait_of(label: str, options: dict, is_limited: bool) -> str:
    """A turn here lasts a fifth of a second."""
    await tarry.start(items.with_options(**options), label, 1, is_limited)
    before = len(began)
    while label not in began:
        await asyncio.sleep(0.2)
        exits.release()
        await until_begun(len(began) + 1)
    return f"{label} has turn {began.index(label) - before + 1}"


async def schedules(store: str) -> None:
    async with tarry.connect(store):
        started = time.perf_counter()
        await for_each(100_000, lambda n: tarry.schedule(f"y{n}", tick.bind(), cron="0 0 29 2 *"))
        print(f"100,000 schedules are saved in {time.perf_counter() - started:.1f} s")
    print(f"Beside them, {await idle_cost(store)}")
    async with tarry.Worker(wf, store) as worker:
        await asyncio.sleep(20 - time.time() % 20)
        await for_each(10_000, lambda n: tarry.schedule(f"t{n}", tick.bind(), every=20))
        due = (await tarry.get_schedule("t0").info()).next_at
        before = await health.count(worker.store, "completed", 10**6)

        async def have_run() -> bool:
            return await health.count(worker.store, "completed", 10**6) >= before + 10_000

        await until(have_run)
        await for_each(10_000, lambda n: tarry.get_schedule(f"t{n}").delete())
        runs = [each async for each in tarry.list_runs(workflow=tick)]
        last = [max(getattr(each, at) for each in runs) - due for at in ("created_at", "ended_at")]
        print(
            f"Of {len(runs):,} that tick together, the last starts after "
            f"{last[0].total_seconds():.1f} s, and ends after {last[1].total_seconds():.1f} s"
        )


async def steps(store: str) -> None:
    """What the way through the store costs a step that has nothing to wait for."""
    app = tarry.Workflows()

    async def nothing() -> None: ...

    kinds = {"with no limit": {}, "under a limit of 1,000": {"concurrency": 1000}}
    kinds["under a limit of 1"] = {"concurrency": 1}
    by_name = {name: app.step(name=name, **options)(nothing) for name, options in kinds.items()}

    @app.workflow
    async def flow(name: str, rounds: int, width: int) -> None:
        for _ in range(rounds):
            await asyncio.gather(*(by_name[name]() for _ in range(width)))

    async with tarry.Worker(app, store) as worker:
        for name in kinds:
            costs = []
            for rounds, width in (1000, 1), (1, 2000):
                started, commits = time.perf_counter(), worker.store.commits
                await (await tarry.start(flow, name, rounds, width)).return_value()
                count, commits = rounds * width, worker.store.commits - commits
                micros = 1e6 * (time.perf_counter() - started) / count
                costs.append(f"{micros:,.0f} µs and {commits / count:.2g} commits")
            print(f"A step {name}: in a row, {costs[0]}; 2,000 at once, {costs[1]}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for part in sys.argv[2:] or ["steps", "turns", "schedules", "backlog"]:
        uvloop.run(globals()[part](sys.argv[1]))
