"""One workflow for each construct of asyncio. As a script, it moves their runs on by one stage.

A workflow passes the order in which it saw things to a step, so another order diverges on replay.
"""

import asyncio
import json
import sys
from dataclasses import dataclass

import tarry

wf = tarry.Workflows()
OUTCOMES = {}
MANY = range(12)


@dataclass
class Go(tarry.BaseHook):
    pass


@wf.step
async def echo(value):
    return value


@wf.step
async def refuse():
    raise tarry.FatalError("no")


async def at_once(value):
    return value


async def never():
    await asyncio.Event().wait()


def gives(outcome):
    """None stands for all of MANY, in any order that replays alike."""

    def register(construct):
        @wf.workflow(name=construct.__name__)
        async def flow(stages: int = 0):
            seen = await construct()
            for stage in range(stages):
                await echo(seen)
                await Go.wait(f"{construct.__name__}:{stage}")
            return seen

        OUTCOMES[construct.__name__] = outcome
        return construct

    return register


@gives([[0, 1], "FatalError"])
async def gather():
    pair = asyncio.gather(echo(0), echo(1))
    both, error = await asyncio.gather(pair, refuse(), return_exceptions=True)
    return [both, type(error).__name__]


@gives(None)
async def task_group_cancels_the_rest():
    seen = []

    async def member(n):
        try:
            await never()
        finally:
            seen.append(await echo(n))

    try:
        async with asyncio.TaskGroup() as group:
            for n in MANY:
                group.create_task(member(n), name=f"member {n}")
            group.create_task(refuse())
    except* tarry.FatalError:
        pass
    return seen


@gives(None)
async def wait_for_all():
    done, _ = await asyncio.wait([asyncio.create_task(echo(n)) for n in MANY])
    return [task.result() for task in done]


@gives(None)
async def wait_for_the_first():
    pending, seen = {asyncio.create_task(echo(n)) for n in MANY}, []
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        seen += [await echo(task.result()) for task in done]
    return seen


@gives(None)
async def wait_times_out():
    numbers = {asyncio.create_task(never()): n for n in MANY}
    _, pending = await asyncio.wait(numbers, timeout=0.001)
    return [numbers[task] for task in pending]


@gives([1, "late", "late"])
async def wait_for():
    seen = [await asyncio.wait_for(echo(1), 3600)]
    for seconds in (0.001, 0):
        try:
            await asyncio.wait_for(Go.wait(), seconds)
        except TimeoutError:
            seen.append("late")
    return seen


@gives([1, True, False])
async def timeout():
    async with asyncio.timeout(3600) as outer:
        try:
            async with asyncio.timeout(None) as inner:
                first = await echo(1)
                inner.reschedule(asyncio.get_running_loop().time() + 0.001)
                await never()
        except TimeoutError:
            pass
    return [first, inner.expired(), outer.expired()]


@gives([0, 1, 2, 3])
async def sleep():
    seen = []

    async def nap(milliseconds):
        seen.append(await asyncio.sleep(milliseconds / 1000, milliseconds))

    await asyncio.gather(nap(3), nap(1), nap(0), nap(2))
    return seen


@gives([True, 1])
async def shield():
    inner = asyncio.ensure_future(echo(1))
    outer = asyncio.shield(inner)
    outer.cancel()
    return [outer.cancelled(), await inner]


@gives([0, 0, 1, 1, 2, 2])
async def lock():
    held, seen = asyncio.Lock(), []

    async def twice(n):
        async with held:
            seen.append(await echo(n))
            seen.append(await echo(n))

    await asyncio.gather(*map(twice, range(3)))
    return seen


@gives(["set", 0, 1, 2])
async def event():
    ready, seen = asyncio.Event(), []

    async def waiter(n):
        await ready.wait()
        seen.append(n)

    waiters = asyncio.gather(*map(waiter, range(3)))
    seen.append(await echo("set"))
    ready.set()
    await waiters
    return seen


@gives(None)
async def queue():
    jobs, seen = asyncio.Queue(2), []

    async def consumer():
        while True:
            seen.append(await echo(await jobs.get()))
            jobs.task_done()

    consumers = [asyncio.create_task(consumer()) for _ in range(3)]
    for n in MANY:
        await jobs.put(n)
    await jobs.join()
    consumers[0].cancel()
    return seen


@gives(3)
async def semaphore():
    slots, inside, counts = asyncio.Semaphore(3), [], []

    async def job(n):
        async with slots:
            inside.append(n)
            counts.append(len(inside))
            inside.remove(await echo(n))

    await asyncio.gather(*map(job, MANY))
    return max(counts)


@gives([1, 1])
async def condition_and_barrier():
    changed, barrier, box = asyncio.Condition(), asyncio.Barrier(2), []

    async def reader():
        await barrier.wait()
        async with changed:
            return (await changed.wait_for(lambda: box))[0]

    readers = asyncio.gather(reader(), reader())
    box.append(await echo(1))
    async with changed:
        changed.notify_all()
    return await readers


@gives(None)
async def as_completed_steps():
    return [await each for each in asyncio.as_completed([echo(n) for n in MANY])]


@gives(list(MANY))
async def as_completed_coroutines():
    return [await each for each in asyncio.as_completed([at_once(n) for n in MANY])]


@gives(None)
async def as_completed_finished_tasks():
    tasks = [asyncio.create_task(echo(n)) for n in MANY]
    await asyncio.wait(tasks)
    return [await each for each in asyncio.as_completed(set(tasks))]


@gives([0, 1, 2, "hook", 3, 4, 5])
async def as_completed_hook_among_coroutines():
    hook = Go.wait()
    await hook.get_conflict()
    await Go().resume(hook.token)
    await tarry.sleep(0.001)
    racers = [*map(at_once, range(3)), hook, *map(at_once, range(3, 6))]
    seen = [await each for each in asyncio.as_completed(racers)]
    return ["hook" if each == Go() else each for each in seen]


@gives([1, "late"])
async def as_completed_times_out():
    seen = []
    try:
        for each in asyncio.as_completed([never(), at_once(1)], timeout=0.001):
            seen.append(await each)
    except TimeoutError:
        seen.append("late")
    return seen


@gives("called")
async def call_later():
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    loop.call_later(0.001, future.set_result, "cancelled").cancel()
    loop.call_later(0.002, future.set_result, "called")
    return await future


@gives(True)
async def sets_as_step_input():
    words = {"alpha", "beta", "gamma", "delta", ("x", frozenset("pqrs"))}
    return await echo([words, dict.fromkeys(words)]) == [words, dict.fromkeys(words)]


def is_right(name, seen):
    return sorted(seen) == list(MANY) if OUTCOMES[name] is None else seen == OUTCOMES[name]


async def move_on(name, stage, stages):
    run = await tarry.start(wf.workflows[name].with_options(key=name), stages)
    if stage:
        await Go().resume(f"{name}:{stage - 1}")
    ended = asyncio.ensure_future(run.return_value())
    parked = asyncio.ensure_future(tarry.get_hook_by_token(f"{name}:{stage}", wait=100))
    done, (other,) = await asyncio.wait([ended, parked], return_when=asyncio.FIRST_COMPLETED)
    other.cancel()
    outcome = done.pop().result()
    return outcome if stage == stages else None


async def main(store, stage, stages):
    async with tarry.Worker(wf, store, max_resident=stage % 2 * 1000):
        seen = await asyncio.gather(*(move_on(name, stage, stages) for name in OUTCOMES))
    print(json.dumps(dict(zip(OUTCOMES, seen, strict=True))))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
