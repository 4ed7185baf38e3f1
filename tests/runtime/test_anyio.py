"""anyio in a body, as agent frameworks use it."""

import asyncio
import contextvars
import gc
import weakref

import anyio
import pytest

import tarry
from tests.support.composing import Note
from tests.support.waiting import result, until


async def test_a_scope_cancels_its_tasks_in_the_order_that_they_began(wf, worker):
    @wf.step
    async def release(n: int) -> int:
        return n

    async def hold(n, released):
        with anyio.CancelScope():
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    released.append(n)
                    await release(n)

    @wf.workflow
    async def flow() -> list[int]:
        released = []
        async with anyio.create_task_group() as group:
            for n in range(40):
                group.start_soon(hold, n, released)
            await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        for _ in range(3):
            await tarry.sleep(0.01)
        return released

    async with worker():
        assert await result(await tarry.start(flow)) == [*range(40)]


@pytest.mark.parametrize("seconds", [0.0000004, 0.0100004, 0.1 / 3])
async def test_a_deadline_passes_once_however_it_is_rounded(wf, worker, seconds):
    @wf.workflow
    async def flow() -> list[bool]:
        caught = []
        for _ in range(3):
            with anyio.move_on_after(seconds) as scope:
                await Note.wait()
            caught.append(scope.cancelled_caught)
        return caught

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == [True] * 3
        assert [event.type for event in await run.events()].count("wait_created") <= 3


async def test_memory_streams_replay_alike(wf, worker):
    @wf.step
    async def double(n: int) -> int:
        return 2 * n

    async def produce(send, numbers):
        async with send:
            for n in numbers:
                await send.send(await double(n))

    @wf.workflow
    async def flow() -> list[int]:
        send, receive = anyio.create_memory_object_stream[int](1)
        async with anyio.create_task_group() as group, receive:
            with send:
                for first in range(3):
                    group.start_soon(produce, send.clone(), range(first, 9, 3))
            got = [await double(n) async for n in receive]
        await tarry.sleep(0.01)
        return got

    async with worker():
        assert sorted(await result(await tarry.start(flow))) == [*range(0, 36, 4)]


async def test_a_cancelled_scope_waits_for_a_task_that_sits_out_its_cancels(wf, worker):
    async def stubborn(hook):
        waiting = asyncio.ensure_future(hook)
        while not waiting.done():
            try:
                await asyncio.shield(waiting)
            except asyncio.CancelledError:
                continue

    @wf.workflow
    async def flow() -> str:
        async with anyio.create_task_group() as group:
            group.start_soon(stubborn, Note.wait("go"))
            await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        return "left"

    async with worker():
        run = await tarry.start(flow)
        await until(lambda: _has(run, "wait_completed"))
        await Note().resume("go")
        assert await result(run) == "left"


async def _has(run, kind):
    return any(event.type == kind for event in await run.events())


async def test_a_run_that_is_cancelled_leaves_its_task_group(wf, worker):
    @wf.step
    async def tidy() -> None: ...

    @wf.workflow
    async def flow() -> None:
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(anyio.sleep_forever)
                await Note.wait("never")
        finally:
            await tidy()

    async with worker():
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("never", wait=5)
        await run.cancel()
        with pytest.raises(tarry.RunCancelledError):
            await result(run)
        assert await _has(run, "step_completed")


async def test_a_body_that_is_dropped_in_a_task_group_is_freed(wf, sqlite_store):
    class Held:
        pass

    alive, current = weakref.WeakSet(), contextvars.ContextVar("current")

    async def serve(lock):
        async with lock, Note.wait("ping") as hook:
            async for note in hook:
                with anyio.fail_after(60):
                    hook.reply(note, None)

    @wf.workflow
    async def flow() -> None:
        current.set(Held())
        alive.add(current.get())
        anyio.lowlevel.RunVar("held").set(current.get())
        async with anyio.create_task_group() as outer, anyio.create_task_group() as inner:
            outer.start_soon(anyio.sleep_forever)
            inner.start_soon(serve, anyio.Lock())

    async with tarry.Worker(wf, sqlite_store, max_resident=0):
        await tarry.start(flow)
        for _ in range(20):
            await Note().ask("ping", timeout=20, wait=20)
        await until(lambda: gc.collect() >= 0 and not alive)


async def test_a_dropped_bodys_generator_unwinds_in_its_own_context(wf, sqlite_store):
    tenant, seen = contextvars.ContextVar("tenant", default="none"), []

    async def pages():
        token = tenant.set("a")
        try:
            yield
        finally:
            tenant.reset(token)
            seen.append(tenant.get())

    @wf.workflow
    async def flow() -> None:
        async for _ in pages():
            await Note.wait()

    async with tarry.Worker(wf, sqlite_store, max_resident=0):
        await tarry.start(flow)
        assert await until(lambda: seen) == ["none"]
