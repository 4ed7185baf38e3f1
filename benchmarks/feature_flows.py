"""The workflows that features.py and latency.py time."""

import asyncio
import os
import time
from dataclasses import dataclass

import tarry

wf = tarry.Workflows()


@dataclass
class Note(tarry.BaseHook):
    value: int


@wf.step
async def echo(value: int) -> int:
    return value


@wf.step
def blocking_echo(value: int) -> int:
    return value


@wf.step(concurrency=50)
async def limited_echo(value: int) -> int:
    return value


@wf.step
async def mirror(data: bytes) -> bytes:
    return data


@wf.step
async def clock() -> float:
    return time.time()


@wf.step
async def write_chunks(n: int, pause: float) -> None:
    async with tarry.get_writable() as out:
        for i in range(n):
            if pause:
                await asyncio.sleep(pause)
            await out.write((i, time.time()))


@wf.workflow
async def in_a_row(n: int, blocking: bool = False, then_wait: str | None = None) -> int:
    total = sum([await (blocking_echo if blocking else echo)(1) for _ in range(n)])
    return total + (await Note.wait(then_wait)).value if then_wait else total


@wf.workflow
async def at_once(n: int, kind: str) -> int:
    step = {"plain": echo, "blocking": blocking_echo, "limited": limited_echo}[kind]
    return sum(await asyncio.gather(*(step(1) for _ in range(n))))


@wf.workflow
async def child_tree(depth: int) -> int:
    return depth and 1 + await (await tarry.start(child_tree, depth - 1)).return_value()


@wf.workflow
async def children(n: int) -> int:
    async def one() -> int:
        return await (await tarry.start(in_a_row, 1)).return_value()

    return sum(await asyncio.gather(*(one() for _ in range(n))))


@wf.workflow
async def streaming(n: int, pause: float = 0) -> None:
    await write_chunks(n, pause)


@wf.workflow
async def many_hooks(prefix: str, n: int) -> int:
    hooks = [Note.wait(f"{prefix}:{i}") for i in range(n)]
    return sum([(await hook).value for hook in hooks])


@wf.workflow
async def many_timers(n: int) -> int:
    return len(await asyncio.gather(*(tarry.sleep(0.001 * (i % 50)) for i in range(n))))


@wf.workflow
async def token_chain(token: str, n: int) -> int:
    for _ in range(n):
        async with Note.wait(token):
            pass
    return n


@wf.workflow
async def listener(token: str, n: int) -> int:
    total, hook = 0, Note.wait(token)
    for _ in range(n):
        note = await hook
        hook.reply(note, note.value)
        total += note.value
    return total


@wf.workflow
async def generations(left: int, done: int = 0) -> int:
    if left:
        await tarry.continue_as_new(left - 1, done + 1)
    return done


@wf.workflow
async def labelling(n: int) -> int:
    for i in range(n):
        await tarry.set_attributes(progress=str(i))
    return n


@wf.workflow
async def big_value(data: bytes) -> int:
    return len(await mirror(data))


NOISE = os.urandom(10 * 2**20 + 100)


@wf.step
async def noise(n: int) -> bytes:
    return NOISE[n : n + 10 * 2**20]


@wf.workflow
async def distinct_results(count: int) -> None:
    for n in range(count):
        await noise(n)


@wf.workflow
async def park(token: str) -> float:
    await Note.wait(token)
    return await clock()


@wf.workflow
async def broken() -> None:
    raise ValueError
