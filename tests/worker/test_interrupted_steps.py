"""What a step's attempts cost when its worker stops, dies or cannot reach the store."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

import tarry
from tarry.store.rules.flush import Flush
from tarry.store.rules.leases import Reap
from tests.support.composing import Latch, disturb, failure
from tests.support.waiting import result, types, until


class Job:
    """A workflow of a quick step and then one that waits for the latch."""

    def __init__(self, wf, worker, max_retries):
        self.worker, self.latch, self.quick_calls, self.attempts = worker, Latch(), 0, []

        @wf.step(max_retries=max_retries)
        async def quick() -> None:
            self.quick_calls += 1

        @wf.step(max_retries=max_retries)
        async def held() -> int:
            self.attempts.append(tarry.get_step_metadata())
            await self.latch.hold()
            return self.attempts[-1].attempt

        @wf.workflow
        async def flow() -> int:
            await quick()
            return await held()

        self.flow = flow.with_options(key="job")

    async def cut_off(self, how, times=1):
        for _ in range(times):
            arrivals = self.latch.arrivals
            async with self.worker() as one:
                run = await tarry.start(self.flow)
                await self.latch.reached(arrivals + 1)
                if how == "aborted":
                    await one.supervisor.abort()
        self.latch.open()
        return run


@pytest.mark.parametrize(("how", "attempts"), [("aborted", [1, 2, 3, 4, 5]), ("stopped", [1] * 5)])
async def test_neither_a_crash_nor_a_clean_shutdown_costs_a_retry(wf, worker, how, attempts):
    job = Job(wf, worker, max_retries=1)
    run = await job.cut_off(how, times=4)
    async with worker():
        assert await result(run) == attempts[-1]
    assert [info.attempt for info in job.attempts] == attempts
    assert (len({info.step_id for info in job.attempts}), job.quick_calls) == (1, 1)


@pytest.mark.parametrize("how", ["aborted", "stopped"])
async def test_a_step_without_retries_that_is_cut_off_fails(wf, worker, how):
    job = Job(wf, worker, 0)
    run = await job.cut_off(how, times=1)
    async with worker():
        assert "cut off" in str(await failure(run))
    assert len(job.attempts) == 1


async def test_a_step_that_ends_within_the_grace_is_recorded_and_the_next_is_left(wf, worker):
    latch, ran = Latch(), []

    @wf.step(max_retries=0)
    async def work(n: int) -> None:
        await latch.hold()
        ran.append(n)

    @wf.workflow
    async def flow() -> None:
        await work(1)
        await work(2)

    async with worker(grace=20) as one:
        run = await tarry.start(flow)
        await latch.reached()
        stopping = asyncio.create_task(one.supervisor.stop())
        await until(lambda: one.supervisor.lease.is_draining)
        latch.open()
        await stopping
        assert await types(run, "step") == ["step_started", "step_completed"]
    async with worker():
        await result(run)
    assert ran == [1, 2]


@pytest.mark.parametrize("fate", ["fail", "lose"])
async def test_failed_writes_neither_repeat_a_step_nor_cost_an_attempt(wf, worker, fate):
    job = Job(wf, worker, max_retries=0)
    job.latch.open()
    async with worker() as one:
        met = disturb(one, Flush, itertools.cycle([fate, None]))
        run = await tarry.start(job.flow)
        assert await result(run) == 1
        assert await types(run, "step") == ["step_started", "step_completed"] * 2
    assert (job.quick_calls, len(job.attempts), len(met) >= 2) == (1, 1, True)


async def test_a_step_does_not_start_until_its_attempt_is_committed(wf, worker):
    job = Job(wf, worker, max_retries=0)
    job.latch.open()
    async with worker() as one:
        met = disturb(one, Flush, itertools.repeat("fail"))
        run = await tarry.start(job.flow)
        await until(lambda: len(met) >= 2)
        await one.supervisor.abort()
    assert job.quick_calls == 0
    async with worker():
        assert await result(run) == 1


async def test_a_step_that_was_still_queued_at_a_crash_has_lost_nothing(wf, worker):
    latch = Latch()

    @wf.step(max_retries=0)
    async def once() -> str:
        await latch.hold()
        return "ran"

    @wf.workflow
    async def flow() -> list[bool]:
        outcomes = await asyncio.gather(once(), once(), return_exceptions=True)
        return [outcome == "ran" for outcome in outcomes]

    async with worker(max_steps=1) as one:
        run = await tarry.start(flow)
        await latch.reached()
        await one.supervisor.abort()
    latch.open()
    async with worker():
        assert await result(run) == [False, True]


async def test_a_step_does_not_begin_on_a_worker_that_lost_its_lease_and_has_joined_again(
    wf, store
):
    calls = []

    @wf.step
    async def charge() -> None:
        calls.append(1)

    @wf.workflow
    async def flow() -> None:
        await charge()

    async with tarry.Worker(wf, store) as slow:
        submit, withheld = slow.tokens.flush, []

        def withholding_the_answer(flush, done):
            submit(flush, lambda answer: withheld.append(lambda: done(answer)))

        slow.tokens.flush = withholding_the_answer
        run = await tarry.start(flow)
        await until(lambda: withheld)
        slow.tokens.flush = submit
        slow.supervisor.workflows.clear()  # so that it does not take the run back
        async with tarry.Worker(wf, store) as other:
            await other.store.call(Reap(slow.store.id))
            await result(run)
        await slow.supervisor.lease.renew()
        slow.store.soon(withheld[0])
        await until(lambda: not slow.supervisor.residents.by_id)
    assert calls == [1]


async def test_another_workers_start_of_a_step_is_not_taken_for_its_own(wf, store):
    calls = []

    @wf.step(max_retries=0)
    async def charge() -> None:
        calls.append(1)

    @wf.workflow
    async def flow() -> None:
        await charge()

    async with tarry.Worker(wf, store) as worker:
        submit = worker.tokens.flush

        def as_if_the_run_had_been_away(flush, done):
            worker.tokens.flush = submit
            flush.starts = [replace(start, time=start.time + 1) for start in flush.starts]
            submit(flush, lambda answer: done(tarry.StoreError("The answer was lost.")))

        worker.tokens.flush = as_if_the_run_had_been_away
        with pytest.raises(tarry.WorkflowRunFailedError):
            await result(await tarry.start(flow))
    assert calls == []


async def test_a_terminated_runs_step_is_cancelled_even_if_the_notice_is_lost(wf, store):
    begun, cancelled = asyncio.Event(), asyncio.Event()

    @wf.step(cancellable=True)
    async def endless() -> None:
        begun.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    @wf.workflow
    async def flow() -> None:
        await endless()

    async with tarry.Worker(wf, store) as worker:
        worker.store.backend.doorbell.poll_seconds = 0.02
        run = await tarry.start(flow)
        await begun.wait()
        async with tarry.connect(store) as other:
            other.store.backend.doorbell.send = lambda notices: None
            await run.terminate()
        await until(cancelled.is_set)
        assert not worker.supervisor.residents.by_id
