"""Once the body has cancelled a wait, no attempt begins, and the log says so."""

import asyncio
from contextlib import suppress

import pytest

import tarry
from tarry.operating import runs
from tarry.store import reading
from tarry.testing import Environment
from tests.support.composing import Latch, Note, cancellation
from tests.support.waiting import result, types, until_logged


async def by_timeout(call):
    with suppress(TimeoutError):
        async with asyncio.timeout(300):
            await call


async def by_wait_for(call):
    with suppress(TimeoutError):
        await asyncio.wait_for(call, 300)


async def by_cancel(call):
    task = asyncio.ensure_future(call)
    await tarry.sleep(300)
    task.cancel()


async def by_a_sibling(call):
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(call)
            await tarry.sleep(300)
            raise LookupError


@pytest.mark.parametrize("give_up", [by_timeout, by_wait_for, by_cancel, by_a_sibling])
async def test_a_step_that_is_given_up_is_not_retried_but_a_shielded_one_is(wf, give_up):
    charged, outage = [], [True]

    @wf.step(max_retries=None)
    async def charge(who: str) -> None:
        if outage:
            raise ConnectionError
        charged.append(who)

    async def shielded():
        await asyncio.shield(charge("shielded"))

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(give_up(charge("given up")), give_up(shielded()))
        await tarry.sleep("3 days")

    async with Environment(wf) as env:
        run = await tarry.start(flow)
        await env.advance("10m")
        outage.clear()
        await run.return_value()
        assert (charged, await types(run, "step_abandoned")) == (["shielded"], ["step_abandoned"])


async def test_a_step_that_waits_for_a_slot_never_begins_and_one_that_runs_finishes(wf, worker):
    latch = Latch()

    @wf.step
    async def work() -> None:
        await latch.hold()

    @wf.workflow
    async def flow() -> None:
        hook, both = Note.wait("t"), asyncio.gather(work(), work())
        await hook
        both.cancel()
        await hook

    async with worker(max_steps=1):
        run = await tarry.start(flow)
        await latch.reached()
        await Note().resume("t")
        await until_logged(run, "step_abandoned", 2)
        latch.open()
        await until_logged(run, "step_completed")
        await Note().resume("t")
        await result(run)
        assert (latch.arrivals, len(await types(run, "step_started"))) == (1, 1)


async def test_a_step_that_is_given_up_as_its_start_is_committed_does_not_begin(wf, worker):
    ran = []

    @wf.step
    async def work() -> None:
        ran.append(None)

    @wf.workflow
    async def flow() -> None:
        task = asyncio.ensure_future(work())
        await Note.wait("t").get_conflict()
        task.cancel()
        await tarry.sleep(0.01)

    async with worker():
        await result(await tarry.start(flow))
    assert ran == []


async def test_the_records_cost_no_commit_and_operators_see_only_what_is_awaited(wf, store):
    @wf.step(max_retries=None, backoff="1h")
    async def failing() -> None:
        raise ConnectionError

    @wf.step
    async def quick() -> None: ...

    @wf.workflow
    async def flow(timeout: float | None) -> None:
        for _ in range(5):
            async with asyncio.timeout(timeout):
                await quick()
        task, hook = asyncio.ensure_future(failing()), Note.wait(f"t {timeout}")
        await hook
        task.cancel()
        await tarry.sleep("1 day")

    rows = []
    async with tarry.Worker(wf, store) as worker:
        for timeout in (None, 60.0):
            run = await tarry.start(flow, timeout)
            await until_logged(run, "step_retrying")
            await Note().resume(f"t {timeout}")
            await until_logged(run, "step_abandoned")
            row = await reading.run(worker.store, run.run_id)
            waits = (await runs.summary(worker.store, row)).waiting_for
            assert [(wait.kind, wait.certain) for wait in waits] == [
                ("hook", True),
                ("timer", True),
            ]
            where = {"run_id": row.id, "log": 0, "after": 0, "upto": row.length}
            rows.append(len(await worker.store.read("log_page", **where, limit=99, bytes=2**20)))
        assert len(await types(run, "wait_cancelled")) == 5
    assert rows[0] == rows[1]


async def in_wait_for(awaitable):
    await asyncio.wait_for(awaitable, 600)


async def in_two_wait_fors(awaitable):
    await asyncio.wait_for(in_wait_for(awaitable), 600)


async def in_a_group(awaitable):
    async with asyncio.TaskGroup() as group:
        group.create_task(in_wait_for(awaitable))


async def in_a_gather(awaitable):
    await asyncio.gather(in_wait_for(awaitable))


@pytest.mark.parametrize("wait", [in_wait_for, in_two_wait_fors, in_a_group, in_a_gather])
@pytest.mark.parametrize("comes", ["result", "payload"])
async def test_a_cancel_reaches_the_body_though_what_it_waits_for_comes_too(
    wf, worker, wait, comes
):
    latch = Latch()

    @wf.step
    async def work() -> None:
        await latch.hold()

    @wf.workflow
    async def flow() -> None:
        hook, step = Note.wait("t"), asyncio.ensure_future(work())
        await wait(step if comes == "result" else hook)
        await tarry.sleep("1 day")

    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await run.cancel()
        await Note().resume("t")
        await until_logged(run, "hook_received")
        latch.open()
        await cancellation(run)
