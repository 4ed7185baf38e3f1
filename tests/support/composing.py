"""Mishaps, a virtual clock for any store, and small pieces that tests of whole workflows share."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import pytest

import tarry
from tarry.store.failures import UnavailableError
from tarry.store.rules.flush import Flush
from tests.support.waiting import result, types, until

MISHAPS = ["failed commits", "lost answers", "aborted workers"]


@dataclass
class Note(tarry.BaseHook):
    text: str = ""


class Latch:
    """Holds steps until the test opens it."""

    def __init__(self):
        self.arrivals = 0
        self._opened = asyncio.Event()

    async def hold(self):
        self.arrivals += 1
        await self._opened.wait()

    async def reached(self, count=1):
        await until(lambda: self.arrivals >= count)

    def open(self):
        self._opened.set()


def disturb(client, kind, fates):
    """Gives each commit with a request of that kind the next fate: "fail", "lose" or None."""
    backend, fates, met = client.store.backend, iter(fates), []
    transact = backend.transact
    backend.doorbell.poll_seconds = 0.02  # a lost answer takes its notices with it

    def disturbed(work, done):
        fate = next(fates, None) if any(isinstance(r, kind) for r in work.requests) else None

        def refuse(outcome=None):
            met.append(fate)
            done(UnavailableError("The test cut the connection."))

        if fate == "fail":
            asyncio.get_running_loop().call_soon(refuse)
        else:
            transact(work, refuse if fate == "lose" else done)

    backend.transact = disturbed
    return met


async def see_through(mishap, worker, run):
    """Runs workers that keep having that mishap until the run ends. Needs an open client."""
    if mishap != "aborted workers":
        async with worker() as one:
            fate = "fail" if mishap == "failed commits" else "lose"
            met = disturb(one, Flush, itertools.cycle([fate, None]))
            await until(lambda: has_ended(run))
        assert met
    lives = itertools.count()
    while not await has_ended(run):
        async with worker() as one:
            spared = [None] * (1 + next(lives) // 8)  # a step that is suspected takes more commits
            met = disturb(one, Flush, itertools.chain(spared, ["lose"], itertools.repeat("fail")))

            async def is_over(met=met):
                return met or await has_ended(run)

            await until(is_over)
            await one.supervisor.abort()


async def has_ended(run):
    return await run.status() not in ("pending", "running")


async def failure(run, seconds=20):
    with pytest.raises(tarry.WorkflowRunFailedError) as caught:
        await result(run, seconds)
    return caught.value


async def cancellation(run):
    with pytest.raises(tarry.RunCancelledError) as caught:
        await result(run)
    return caught.value


async def listed(**filters):
    return [info async for info in tarry.list_runs(**filters)]


async def last_type(run):
    return (await types(run))[-1]


@asynccontextmanager
async def several(worker, count, **settings):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(worker(**settings)) for _ in range(count)]


def on_clock(clock, worker):
    """The worker, with its store on that clock and a lease that no skip outlasts."""
    worker = worker(lease="4000 days")
    make_backend = worker._backend

    def backend():
        made = make_backend()
        made.clock = clock
        return made

    worker._backend = backend
    return worker
