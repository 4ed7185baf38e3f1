import asyncio
import itertools

import pytest

import tarry
from tarry.store.rules.holding import Hold
from tests.support.composing import Latch, Note, cancellation, disturb, listed
from tests.support.deploys import parked, release, row, texts, until_unowned
from tests.support.waiting import result, types, until_logged, until_status


def two_in_a_row(wf, latch):
    @wf.step(max_retries=0)
    async def work(number: int) -> int:
        await latch.hold()
        return number

    @wf.workflow
    async def flow() -> list:
        hook = Note.wait("t")
        return [await work(1), await work(2), (await hook).text]

    return flow


@pytest.mark.parametrize("mishap", [None, "fail", "lose"])
async def test_a_running_step_is_recorded_and_no_other_begins(wf, worker, store, mishap):
    flow = two_in_a_row(wf, latch := Latch())
    async with worker() as one:
        disturb(one, Hold, itertools.cycle([mishap, None]))
        run = await tarry.start(flow)
        await latch.reached()
        await run.pause("an audit")
        await run.pause("again")
        await Note("kept").resume("t")
        latch.open()
        await until_unowned(store, run)
        assert (await types(run))[-2:] == ["step_started", "step_completed"]
        assert (await run.status(), await row(store, run, "wake_at")) == ("paused", None)
        assert [info.run_id for info in await listed(status="paused")] == [run.run_id]
        await run.unpause()
        assert (await result(run), latch.arrivals) == ([1, 2, "kept"], 2)


async def test_an_unpause_while_the_step_still_runs_does_not_disturb_it(wf, worker):
    flow = two_in_a_row(wf, latch := Latch())
    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        for _ in range(3):
            await run.pause()
            await Note("kept").resume("t")
            await run.unpause()
        latch.open()
        assert (await result(run), latch.arrivals) == ([1, 2, "kept"], 2)


async def test_steps_that_wait_for_a_slot_stay_waiting(wf, worker, store):
    latch = Latch()

    @wf.step
    async def work(number: int) -> int:
        await latch.hold()
        return number

    @wf.workflow
    async def flow() -> list[int]:
        return await asyncio.gather(*map(work, range(3)))

    async with worker(max_steps=1):
        run = await tarry.start(flow)
        await latch.reached()
        await run.pause()
        latch.open()
        await until_unowned(store, run)
        assert await result(await tarry.start(flow)) == [0, 1, 2]
        assert len(await types(run, "step_started")) == 1
        await run.unpause()
        assert await result(run) == [0, 1, 2]


async def test_a_pause_outlasts_its_worker(wf, worker, store):
    flow = two_in_a_row(wf, latch := Latch())
    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await run.pause()
    async with worker():
        assert (await run.status(), await row(store, run, "wake_at")) == ("paused", None)
        await run.terminate()
        await cancellation(run)


async def test_a_cancel_ends_the_pause_of_a_run_and_of_its_child(wf, worker):
    cleaned = []

    @wf.step
    async def clean_up() -> None:
        cleaned.append(None)

    @wf.workflow
    async def flow(depth: int) -> None:
        try:
            await (await tarry.start(flow, 0)).return_value() if depth else await Note.wait("t")
        except asyncio.CancelledError:
            await clean_up()
            raise

    async with worker():
        parent = await tarry.start(flow, 1)
        child = tarry.get_run((await tarry.get_hook_by_token("t", wait=20)).run_id)
        await child.pause()
        await parent.pause()
        await parent.cancel()
        await asyncio.gather(cancellation(parent), cancellation(child))
    assert len(cleaned) == 2


async def test_a_pending_run_keeps_its_delay(wf, worker, store):
    @wf.workflow
    async def flow() -> str:
        return "done"

    async with tarry.connect(store):
        soon, later = await tarry.start(flow), await tarry.start(flow.with_options(delay="1h"))
        begins = await row(store, later, "wake_at")
        await soon.pause()
        await later.pause()
        async with worker():
            assert await result(await tarry.start(flow)) == "done"
            assert await types(soon) == ["run_created"]
            await soon.unpause()
            await later.unpause()
            assert await result(soon) == "done"
        assert (await later.status(), await row(store, later, "wake_at")) == ("pending", begins)


async def test_a_pause_takes_the_limit_off_a_stalled_run(deploy, store):
    async def old():
        return await texts(1)

    async def new():
        return await texts(1, "other")

    run = await parked(deploy, release(old))
    async with deploy(release(new), "v2"):
        await Note("kept").resume("t")
        await until_status(run, "stalled")
        with pytest.raises(tarry.EntityConflictError, match="stalled, not paused"):
            await run.unpause()
        await run.pause()
    assert [await row(store, run, each) for each in ("wake_at", "offered_upto")] == [None, None]
    async with deploy(release(old), "v1"):
        await run.unpause()
        assert await result(run) == ["kept"]


async def test_what_cannot_be_paused_or_retried_says_so(wf, worker):
    @wf.workflow
    async def flow() -> None:
        await Note.wait("t")

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await run.unpause()
        with pytest.raises(tarry.LimitError):
            await run.pause("x" * 5000)
        await run.pause()
        with pytest.raises(tarry.EntityConflictError, match="is paused"):
            await run.retry()
        await run.terminate()
        for call in (run.pause, run.unpause):
            with pytest.raises(tarry.EntityConflictError, match="has ended"):
                await call()
        with pytest.raises(tarry.RunNotFoundError):
            await tarry.get_run("nothing").pause()
