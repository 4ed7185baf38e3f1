"""Steps that do things to their own task, thread and process. Run by `tarry worker`."""

import asyncio
import multiprocessing
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import anyio

import tarry

wf = tarry.Workflows(step_defaults={"max_retries": 2, "backoff": 0})


@wf.step
async def exits() -> None:
    sys.exit(0)


@wf.step(timeout=30)
def exits_in_a_thread() -> None:
    sys.exit(0)


@wf.step
async def interrupts() -> None:
    raise KeyboardInterrupt


@wf.step(timeout=30)
def interrupts_in_a_thread() -> None:
    raise KeyboardInterrupt


@wf.step
async def exits_in_a_task() -> None:
    asyncio.ensure_future(asyncio.sleep(1)).cancel()
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep_forever)
        await asyncio.gather(exits(), interrupts())


@wf.step
async def cancels_itself() -> None:
    asyncio.current_task().cancel()
    await asyncio.sleep(30)


@wf.step
def ends_its_children() -> list[int]:
    children = [
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(30,)) for _ in range(5)
    ]
    for child in children:
        child.start()
        child.terminate()
        child.join(20)
    return [child.exitcode for child in children]


def _fork_and_exit() -> int:
    if (pid := os.fork()) == 0:
        sys.exit(7)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@wf.step
async def forks_on_the_loop() -> int:
    return _fork_and_exit()


wf.step(name="forks_in_a_thread")(_fork_and_exit)
wf.step(name="forks_in_a_process", process=True)(_fork_and_exit)


class ExitingError(Exception):
    def __str__(self):
        sys.exit(0)


@wf.step
async def exits_in_its_message() -> None:
    raise ExitingError


@wf.step(timeout=0.1, max_retries=0)
async def blocks_past_its_timeout() -> None:
    time.sleep(600)


@wf.step
async def blocks_at_first() -> int:
    Path("began").touch()
    if (attempt := tarry.get_step_metadata().attempt) == 1:
        time.sleep(600)
    return attempt


@wf.step
async def holds_the_gil() -> None:
    Path("began").touch()
    re.match(r"(a+)+$", "a" * 100 + "b")


@wf.step
async def sticks_in_a_thread() -> None:
    Path("began").touch()
    await asyncio.to_thread(time.sleep, 600)


@wf.step
async def will_not_stop() -> None:
    Path("began").touch()
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(600)


@wf.step
async def blocks_the_loop() -> None:
    Path("began").touch()
    time.sleep(600)


@wf.workflow
async def call(name: str):
    return await wf.steps[name]()
