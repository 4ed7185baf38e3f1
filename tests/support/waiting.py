"""Waiting for what a run or another process does."""

import asyncio
import inspect


async def until(probe, seconds=20):
    """The first true value that `probe`, plain or async, gives."""
    async with asyncio.timeout(seconds):
        while True:
            found = probe()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await asyncio.sleep(0.005)


async def types(run, prefix=""):
    return [event.type for event in await run.events() if event.type.startswith(prefix)]


async def until_logged(run, event_type, count=1):
    """The run's events of that type, once there are enough."""

    async def probe():
        found = [event for event in await run.events() if event.type == event_type]
        return len(found) >= count and found

    return await until(probe)


async def result(run, seconds=20):
    return await asyncio.wait_for(run.return_value(), seconds)


async def until_status(run, status):
    async def has_it():
        return await run.status() == status

    await until(has_it)
