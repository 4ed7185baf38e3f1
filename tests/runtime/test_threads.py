"""A body may not hand work to a thread, nor be woken by one."""

import _thread
import asyncio
import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool

import anyio
import pytest
from asgiref.sync import sync_to_async

import tarry
from tests.support.composing import Note, failure
from tests.support.waiting import result, types

Thread = {"class": threading.Thread}  # so that the check before the run does not see it
ROUTES = {
    "to_thread": lambda work, pools: asyncio.to_thread(work),
    "run_in_executor": lambda work, pools: asyncio.get_running_loop().run_in_executor(None, work),
    "anyio": lambda work, pools: anyio.to_thread.run_sync(work),
    "asgiref": lambda work, pools: sync_to_async(work, thread_sensitive=False)(),
    "Thread": lambda work, pools: Thread["class"](target=work).start(),
    "_thread": lambda work, pools: _thread.start_new_thread(work, ()),
    "an idle executor": lambda work, pools: pools[0].submit(work).result(),
    "an idle pool": lambda work, pools: pools[1].apply(work),
    "wrap_future": lambda work, pools: asyncio.wrap_future(Future()),
}


@pytest.fixture
def pools():
    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool:
        executor.submit(int).result()
        yield executor, pool


@pytest.mark.parametrize("is_swallowed", [False, True], ids=["raised", "swallowed"])
@pytest.mark.parametrize("route", ROUTES)
async def test_a_thread_fails_the_run_before_it_runs(wf, sqlite_store, pools, route, is_swallowed):
    ran = []

    @wf.step
    async def charge() -> None:
        ran.append("step")

    @wf.workflow
    async def flow() -> str:
        with suppress(BaseException if is_swallowed else ()):
            await ROUTES[route](lambda: ran.append("thread"), pools)
        await charge()
        return "done"

    async with tarry.Worker(wf, sqlite_store):
        error = (await failure(await tarry.start(flow))).error
    assert type(error) is tarry.NondeterminismError
    assert f"uses a thread at {__file__}:" in str(error)
    assert not ran


async def test_a_swallowed_refusal_fails_a_run_that_then_returns_or_waits(wf, worker):
    @wf.workflow
    async def flow(waits: bool) -> str:
        with suppress(Exception):
            await asyncio.to_thread(int)
        return (await Note.wait()).text if waits else "done"

    async with worker():
        for waits in (False, True):
            assert "uses a thread" in str((await failure(await tarry.start(flow, waits))).error)


async def test_a_thread_in_a_librarys_task_is_traced_to_the_bodys_line(wf, sqlite_store):
    @wf.workflow
    async def flow() -> None:
        await asyncio.create_task(anyio.Path("/").exists())

    async with tarry.Worker(wf, sqlite_store):
        error = (await failure(await tarry.start(flow))).error
    assert f"under {__file__}:{flow.function.__code__.co_firstlineno + 2}," in str(error)


async def test_a_step_and_a_log_handler_may_start_threads(wf, worker):
    started = []

    class Shipping(logging.Handler):
        def emit(self, record):
            started.append(Thread["class"](target=int))
            started[-1].start()

    logger = logging.Logger("shipped")
    logger.addHandler(Shipping())

    @wf.step
    async def threaded() -> int:
        return await anyio.to_thread.run_sync(abs, -1) + await asyncio.to_thread(abs, -1)

    @wf.workflow
    async def flow() -> int:
        logger.warning("begun")
        return await threaded()

    async with worker():
        assert await result(await tarry.start(flow)) == 2
    assert started


async def test_call_soon_threadsafe_from_the_body_is_an_ordinary_call(wf, worker):
    @wf.workflow
    async def flow() -> list[int]:
        loop, order = asyncio.get_running_loop(), []
        loop.call_soon(order.append, 1)
        loop.call_soon_threadsafe(order.append, 2)
        loop.call_soon(order.append, 3)
        await tarry.sleep(0.01)
        return order

    async with worker():
        assert await result(await tarry.start(flow)) == [1, 2, 3]


@pytest.mark.parametrize("by_thread", [False, True])
async def test_a_step_that_wakes_its_body_fails_the_run(wf, sqlite_store, by_thread):
    @wf.workflow
    async def flow() -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()

        async def on_the_loop():
            with suppress(Exception):
                event.set()

        def in_a_thread():
            with suppress(Exception):
                loop.call_soon_threadsafe(event.set)

        waking = tarry.run_step("wake", in_a_thread if by_thread else on_the_loop)
        await asyncio.gather(event.wait(), waking)

    async with tarry.Worker(wf, sqlite_store):
        run = await tarry.start(flow)
        assert f"woken from outside at {__file__}:" in str((await failure(run)).error)
        assert await types(run, "step_started") == ["step_started"]
