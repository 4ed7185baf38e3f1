"""Steps and bodies that kill or block their workers, and healthy ones to run beside them."""

import asyncio
import signal
import sys
import time

import tarry
from tests.processes import app

wf = tarry.Workflows(step_defaults={"max_retries": 1, "backoff": 0})
_UNSEEN = {"die": lambda: signal.raise_signal(signal.SIGKILL)}  # by the determinism check


def workflows():
    return wf


@wf.step
async def healthy(n: int) -> int:
    await asyncio.sleep(0.1)
    return n


@wf.step(max_retries=None)
async def deadly() -> None:
    await asyncio.sleep(0.02)
    _UNSEEN["die"]()


@wf.step(max_retries=None)
def deadly_thread() -> None:
    _UNSEEN["die"]()


@wf.step(max_retries=None)
async def exiting() -> None:
    asyncio.get_running_loop().call_later(0.02, sys.exit, 3)
    await asyncio.sleep(600)


@wf.step
async def blocking() -> None:
    app.record("blocking")
    time.sleep(600)


@wf.workflow
async def neighbour(n: int) -> int:
    return await healthy(n)


@wf.workflow
async def in_a_step(name: str) -> list[int | str]:
    """Among siblings."""
    calls = [*map(healthy, range(20)), wf.steps[name]()]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [each if isinstance(each, int) else str(each) for each in outcomes]


@wf.workflow
async def deadly_body(after: str) -> None:
    if after == "a step":
        await healthy(0)
    elif after == "a payload":
        await app.Note.wait("poison")
    elif after == "an interrupt":
        raise KeyboardInterrupt
    _UNSEEN["die"]()
