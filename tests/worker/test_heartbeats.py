import asyncio
import threading
import time
from dataclasses import dataclass

import pytest

import tarry
from tests.support.composing import Latch, cancellation, failure
from tests.support.databases import query
from tests.support.waiting import result, until


@dataclass
class Progress:
    done: list[int]


@pytest.fixture
def run_of(wf):
    @wf.workflow
    async def one_step(name: str):
        return await wf.steps[name]()

    return lambda step: tarry.start(one_step, step.name)


async def test_a_retry_gets_the_last_checkpoint_as_it_was_at_the_call(wf, worker, run_of):
    seen = []

    @wf.step(backoff=0)
    def work() -> None:
        info = tarry.get_step_metadata()
        seen.append(info.checkpoint)
        if info.attempt == 1:
            progress = Progress([])
            for n in range(3):
                tarry.heartbeat(progress)
                progress.done.append(n)
        elif info.attempt == 3:
            tarry.heartbeat(0)
        tarry.heartbeat()
        raise OSError

    async with worker():
        await failure(await run_of(work))
    assert seen == [None, Progress([0, 1]), Progress([0, 1]), 0]


@pytest.mark.parametrize("how", ["crashes", "stops"])
async def test_a_checkpoint_outlives_its_worker(wf, worker, store, run_of, how):
    latch = Latch()

    @wf.step
    async def work() -> str:
        if found := tarry.get_step_metadata().checkpoint:
            return found
        tarry.heartbeat("half")
        await latch.hold()

    async with worker() as first:
        run = await run_of(work)
        await latch.reached()
        if how == "crashes":
            await until(lambda: query(store, "SELECT 1 FROM tarry.checkpoints"))
            first.supervisor.let_go()
            await first.supervisor.abort()
    async with worker():
        assert await result(run) == "half"


@pytest.mark.parametrize("why", ["cancel", "terminate", "timeout", "shutdown"])
async def test_it_ends_a_thread_whose_attempt_is_of_no_more_use(wf, worker, run_of, why):
    began, ended = threading.Event(), threading.Event()
    options = {"timeout": 0.05} if why == "timeout" else {"cancellable": why == "cancel"}

    @wf.step(max_retries=0, **options)
    def work() -> None:
        began.set()
        try:
            while True:
                tarry.heartbeat()
                time.sleep(0.001)
        except asyncio.CancelledError:
            time.sleep(0.05)
            ended.set()
            raise

    async with worker():
        run = await run_of(work)
        await until(began.is_set)
        if why == "cancel":
            await run.cancel()
            await cancellation(run)
            assert ended.is_set()  # before the body's clean-up
        elif why == "terminate":
            await run.terminate()
            await until(ended.is_set)
        elif why == "timeout":
            assert "ran past" in str(await failure(run))
    await until(ended.is_set)


async def test_only_a_silent_attempt_times_out_and_its_thread_may_write_no_more(wf, worker, run_of):
    retried, refusals = threading.Event(), []

    @wf.step(heartbeat_timeout="400ms", backoff=0)
    def work() -> int:
        if (attempt := tarry.get_step_metadata().attempt) == 1:
            retried.wait(20)
            with pytest.raises(tarry.EntityConflictError) as refusal:
                asyncio.run(tarry.get_writable().write("late"))
            refusals.append(refusal)
        retried.set()
        for _ in range(60):
            tarry.heartbeat()
            time.sleep(0.01)
        return attempt

    async with worker():
        run = await run_of(work)
        assert await result(run) == 2
        (retry,) = [each for each in await run.events() if each.type == "step_retrying"]
    assert "no heartbeat for 0.4 s" in retry.failure.message and refusals


async def test_where_it_may_be_called(wf, worker, run_of):
    @wf.step
    def plain() -> str:
        tarry.heartbeat(1)
        return "called"

    @wf.step
    def unstorable() -> None:
        tarry.heartbeat(threading.Lock())

    @wf.workflow
    async def body() -> None:
        tarry.heartbeat()

    assert plain() == "called"
    with pytest.raises(tarry.ContextError):
        tarry.heartbeat()
    async with worker():
        assert "only in a step" in str(await failure(await tarry.start(body)))
        assert "checkpoint" in str(await failure(await run_of(unstorable)))
