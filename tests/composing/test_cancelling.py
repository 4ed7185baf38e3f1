import asyncio

import pytest

import tarry
from tarry.store.rules.ending import Cancel
from tarry.store.rules.flush import Flush
from tarry.testing import Environment
from tests.support.composing import (
    MISHAPS,
    Latch,
    Note,
    cancellation,
    disturb,
    failure,
    listed,
    see_through,
)
from tests.support.waiting import result, types, until, until_logged


@pytest.fixture
def done():
    return []


@pytest.fixture
def latch():
    return Latch()


@pytest.fixture
def do(wf, done, latch):
    @wf.step
    async def do(what: str, held: bool = False) -> None:
        if held:
            await latch.hold()
        done.append(what)

    return do


@pytest.fixture
def endless(wf, done, latch):
    @wf.step(cancellable=True)
    async def endless() -> None:
        try:
            await latch.hold()
        except asyncio.CancelledError:
            done.append("interrupted")
            raise

    return endless


async def test_a_refund_cannot_overtake_its_charge(wf, worker, do, done, latch):
    @wf.workflow
    async def order() -> None:
        async with Note.wait("order"):
            try:
                await do("charge", held=True)
                await do("ship")
            except asyncio.CancelledError:
                await do("refund")
                raise

    async with worker():
        run = await tarry.start(order)
        await latch.reached()
        await run.cancel(reason="changed my mind")
        await until_logged(run, "cancel_requested")
        assert (done, await run.status()) == ([], "running")
        latch.open()
        error = await cancellation(run)
        assert (await types(run))[-2:] == ["hook_disposed", "run_cancelled"]
    assert done == ["charge", "refund"]
    assert (error.run_id, error.reason) == (run.run_id, "changed my mind")
    assert isinstance(error, RuntimeError)


@pytest.mark.parametrize("outcome", ["returns", "raises"])
async def test_a_cancel_that_lands_as_the_last_step_finishes_is_not_swallowed(
    wf, worker, do, done, outcome
):
    @wf.step
    async def last() -> None:
        # Queued ahead of this step's result, and committed after the body has seen that result.
        one.store.submit(Cancel(tarry.get_step_metadata().run_id, "late"), done.append)
        if outcome == "raises":
            raise tarry.FatalError("no")

    @wf.workflow
    async def flow() -> None:
        try:
            await last()
        except asyncio.CancelledError:
            await do("clean-up")
            raise

    async with worker() as one:
        assert (await cancellation(await tarry.start(flow))).reason == "late"
    assert done == [None, "clean-up"]


async def test_a_cancel_that_lands_as_the_run_continues_is_not_swallowed(wf, worker):
    @wf.step
    async def last() -> None:
        one.store.submit(Cancel(tarry.get_step_metadata().run_id, "late"), lambda answer: None)

    @wf.workflow
    async def flow(first: bool) -> None:
        if first:
            await last()
            await tarry.continue_as_new(False)

    async with worker() as one:
        assert (await cancellation(await tarry.start(flow, True))).reason == "late"


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_cancel_sent_while_no_worker_is_up_is_cleaned_up_once(wf, store, worker, mishap):
    @wf.workflow
    async def undo() -> None: ...

    @wf.workflow
    async def flow() -> None:
        try:
            await Note.wait("t")
        finally:
            await (await tarry.start(undo)).return_value()

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with tarry.connect(store):
        await run.cancel()
        await run.cancel()
        await see_through(mishap, worker, run)
        assert await types(run, "c") == ["cancel_requested", "child_started"]
        assert await run.status() == "cancelled"


async def test_a_second_cancel_leaves_the_clean_up_alone_and_terminate_ends_it(
    wf, worker, do, done, latch
):
    @wf.workflow
    async def flow() -> None:
        try:
            await Note.wait("t")
        finally:
            await do("first", held=True)
            await do("second")
            await Note.wait("stuck")

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await run.cancel(reason="one")
        await latch.reached()
        await run.cancel(reason="two")
        latch.open()
        await tarry.get_hook_by_token("stuck", wait=10)
        await run.terminate(reason="three")
        assert (await cancellation(run)).reason == "three"
    assert done == ["first", "second"]


async def test_a_body_that_swallows_the_cancel_or_fails_in_it_is_still_cancelled(wf, worker):
    @wf.workflow
    async def flow(fails: bool) -> str:
        try:
            await Note.wait()
        except asyncio.CancelledError:
            if fails:
                raise KeyError("clean-up") from None
        return "survived"

    async with worker():
        runs = [await tarry.start(flow, fails) for fails in (False, True)]
        for run in runs:
            await until_logged(run, "hook_created")
            await run.cancel()
        causes = [(await cancellation(run)).__cause__ for run in runs]
    assert causes[0] is None
    assert isinstance(causes[1], KeyError)


async def test_a_cancel_starts_no_queued_step_and_no_further_attempt(wf, worker, do, done, latch):
    @wf.step(backoff="1h")
    async def flaky() -> None:
        done.append("flaky")
        raise OSError

    @wf.workflow
    async def flow() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for step in (flaky(), do("running", held=True), do("queued")):
                    group.create_task(step)
        finally:
            await do("clean-up")

    async with worker(max_steps=1):
        run = await tarry.start(flow)
        await latch.reached()
        await run.cancel()
        await until_logged(run, "cancel_requested")
        latch.open()
        await cancellation(run)
    assert done == ["flaky", "running", "clean-up"]


async def test_a_task_starts_no_child_once_the_run_is_cancelled(wf, worker, do, done, latch):
    @wf.workflow
    async def ship() -> None: ...

    async def line():
        await do("charge", held=True)
        await tarry.start(ship)

    @wf.workflow
    async def order() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(line())
        finally:
            await do("refund")

    async with worker():
        run = await tarry.start(order)
        await latch.reached()
        await run.cancel()
        await until_logged(run, "cancel_requested")
        latch.open()
        await cancellation(run)
        assert await listed(workflow=ship) == []
    assert done == ["charge", "refund"]


@pytest.mark.parametrize("shielded", [False, True])
async def test_a_cancel_ends_the_retries_of_a_step_that_timed_out_unless_it_is_shielded(
    wf, do, done, shielded
):
    @wf.step(backoff="1h")
    async def charge() -> None:
        if tarry.get_step_metadata().attempt == 1:
            raise OSError
        done.append("charge")

    @wf.workflow
    async def order() -> None:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await (asyncio.shield(charge()) if shielded else charge())
        try:
            await Note.wait("t")
        finally:
            await do("refund")
            await tarry.sleep("1 day")

    async with Environment(wf) as env:
        run = await tarry.start(order)
        await env.advance(2)
        await run.cancel()
        await cancellation(run)
    assert done == (["refund", "charge"] if shielded else ["refund"])


async def test_a_step_that_a_crash_cut_off_is_not_run_again_for_a_cancelled_run(
    wf, store, worker, do, done, latch
):
    @wf.workflow
    async def flow() -> None:
        try:
            await do("charge", held=True)
        finally:
            await do("refund")

    async with worker() as first:
        run = await tarry.start(flow)
        await latch.reached()
        await first.supervisor.abort()
        await run.cancel()
    async with worker():
        await cancellation(run)
    assert (done, latch.arrivals) == (["refund"], 1)


async def test_terminate_ends_the_run_now_and_frees_its_tokens(wf, worker, do, done, latch):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("t"):
            try:
                await do("running", held=True)
            finally:
                await do("clean-up")

    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await Note("unread").resume("t")
        await run.terminate(reason="now")
        log = await types(run)
        assert log[-2:] == ["hook_received", "run_cancelled"]
        with pytest.raises(tarry.HookNotFoundError):
            await Note().resume("t")
        await run.terminate()
        await run.cancel()
        assert (await cancellation(run)).reason == "now"
        latch.open()
        await until(lambda: done)
        assert await types(run) == log
    assert done == ["running"]


async def test_a_run_that_ended_otherwise_refuses_both(wf, worker):
    @wf.workflow
    async def flow(divisor: int) -> float:
        return 1 / divisor

    async with worker():
        completed, failed = await tarry.start(flow, 1), await tarry.start(flow, 0)
        await asyncio.gather(result(completed), failure(failed))
        for run, status in ((completed, "completed"), (failed, "failed")):
            for stop in (run.cancel, run.terminate):
                with pytest.raises(tarry.EntityConflictError, match=status):
                    await stop()
            assert await run.status() == status
        with pytest.raises(tarry.RunNotFoundError):
            await tarry.get_run("nobody").cancel()


async def test_cancelling_an_await_stops_only_a_cancellable_step(
    wf, worker, do, endless, done, latch
):
    @wf.workflow
    async def flow() -> str:
        hook = Note.wait("t")
        tasks = [asyncio.create_task(step) for step in (endless(), do("plain", held=True))]
        await hook
        for task in tasks:
            task.cancel()
        return (await hook).text

    async with worker():
        run = await tarry.start(flow)
        await latch.reached(2)
        await Note().resume("t")
        await until_logged(run, "step_failed")
        assert done == ["interrupted"]
        latch.open()
        await until_logged(run, "step_completed")
        await Note("over").resume("t")
        assert await result(run) == "over"
    assert (done, latch.arrivals) == (["interrupted", "plain"], 2)


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
async def test_stopping_a_run_interrupts_its_cancellable_step(
    wf, worker, endless, done, latch, stop
):
    @wf.workflow
    async def flow() -> None:
        await endless()

    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await getattr(run, stop)()
        assert (await cancellation(run)).__cause__ is None
        await until(lambda: done)
    assert (done, latch.arrivals) == (["interrupted"], 1)


async def test_a_cancellable_step_may_run_in_the_clean_up(wf, worker, endless, done, latch):
    @wf.workflow
    async def flow() -> None:
        try:
            await Note.wait("t")
        finally:
            await endless()

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await run.cancel()
        await latch.reached()
        latch.open()
        await cancellation(run)
        assert await types(run, "step") == ["step_started", "step_completed"]


async def test_a_cancel_whose_first_flush_fails_still_reaches_the_children(wf, worker):
    @wf.workflow
    async def child() -> None:
        await Note.wait("child")

    @wf.workflow
    async def parent() -> None:
        await (await tarry.start(child)).return_value()

    async with worker() as one:
        run = await tarry.start(parent)
        hook = await tarry.get_hook_by_token("child", wait=10)
        await until_logged(run, "run_awaited")
        met = disturb(one, Flush, ["fail"])
        await run.cancel()
        await cancellation(tarry.get_run(hook.run_id))
        assert met == ["fail"]


@pytest.mark.parametrize("resident", [0, 1000])
@pytest.mark.parametrize("fails", ["before the cancel", "of the cancel"])
async def test_a_task_group_that_fails_does_not_swallow_the_cancel(
    wf, store, do, done, latch, fails, resident
):
    async def cleans_up():
        try:
            await tarry.sleep("1h")
        finally:
            await do("release", True)
            raise LookupError

    async def refuses():
        if fails == "before the cancel":
            raise LookupError

    @wf.workflow
    async def order() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(cleans_up())
                group.create_task(refuses())
        except* LookupError:
            pass
        await do("ship")
        await tarry.sleep("30 days")

    async with tarry.Worker(wf, store, max_resident=resident):
        run = await tarry.start(order)
        await until_logged(run, "step_started" if fails == "before the cancel" else "wait_created")
        await run.cancel()
        await until_logged(run, "cancel_requested")
        latch.open()
        await cancellation(run)
    assert done == ["release"]


async def test_a_step_that_was_given_up_does_not_hold_up_a_cancel(wf, worker, do, done, latch):
    @wf.workflow
    async def order() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(do("charge", True), 0.2)
        await Note.wait("t")

    async with worker():
        run = await tarry.start(order)
        await until_logged(run, "hook_created")
        await run.cancel()
        await cancellation(run)
        assert done == []
        latch.open()


async def test_a_cancel_ends_a_failing_group_whose_cancellable_clean_up_was_cut_off(wf, worker):
    latch = Latch()

    @wf.step(cancellable=True)
    async def clean_up() -> None:
        await latch.hold()

    async def guarded():
        try:
            await tarry.sleep("1d")
        finally:
            await clean_up()

    @wf.workflow
    async def flow() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(guarded())
            await asyncio.sleep(0)
            raise ValueError

    async with worker() as doomed:
        run = await tarry.start(flow)
        await latch.reached()
        await doomed.supervisor.abort()
        await run.cancel()
    async with worker():
        await cancellation(run)
