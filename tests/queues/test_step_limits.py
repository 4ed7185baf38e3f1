import asyncio

import pytest

import tarry
from tarry.store.rules.dispatch import Admit, FinishStep, TakeSteps
from tarry.store.rules.starting import Start
from tarry.testing.virtual_clock import VirtualClock
from tests.support.composing import Latch, cancellation, disturb, on_clock, several
from tests.support.waiting import result, until, until_logged


def fan_out(wf, step):
    @wf.workflow
    async def fan(count: int) -> int:
        return len(await asyncio.gather(*(step() for _ in range(count))))

    return fan


async def start_on(worker, flow, *args):
    start = Start(flow.new_run(args, {}, worker.store.clock.now()), worker.store.id)
    return tarry.get_run(await worker.store.call(start))


@pytest.mark.parametrize("fates", [[None], [None, "lose", None, "fail"]], ids=["calm", "flaky"])
async def test_a_limit_of_three_is_reached_and_never_exceeded_by_four_workers(wf, worker, fates):
    latch, running, peaks = Latch(), set(), []

    @wf.step(concurrency=3)
    async def limited() -> None:
        running.add(step_id := tarry.get_step_metadata().step_id)
        peaks.append(len(running))
        await latch.hold()
        await asyncio.sleep(0.003)
        running.remove(step_id)

    fan = fan_out(wf, limited)
    async with several(worker, 4) as workers:
        for each in workers:
            for kind in Admit, TakeSteps, FinishStep:
                disturb(each, kind, fates * 5)
        runs = [await start_on(each, fan, 5) for each in workers]
        await latch.reached(3)
        latch.open()
        assert [await result(run) for run in runs] == [5] * 4
    assert (max(peaks), len(peaks)) == (3, 20)


async def test_steps_that_wait_for_a_permit_hold_no_slot(wf, worker):
    latch = Latch()

    @wf.step(concurrency=1)
    async def limited() -> None:
        await latch.hold()

    @wf.step
    async def free() -> str:
        return "got through"

    @wf.workflow
    async def other() -> str:
        return await free()

    fan = fan_out(wf, limited)
    async with worker(max_steps=2):
        runs = [await tarry.start(fan, 1) for _ in range(20)]
        await latch.reached()
        assert await result(await tarry.start(other)) == "got through"
        assert latch.arrivals == 1
        latch.open()
        assert [await result(run) for run in runs] == [1] * 20


async def test_an_aborted_workers_permits_come_back_when_its_lease_lapses(wf, worker):
    latch = Latch()

    @wf.step(concurrency=2)
    async def limited() -> None:
        await latch.hold()

    fan = fan_out(wf, limited)
    async with worker(lease="200ms") as doomed:
        run = await tarry.start(fan, 3)
        await latch.reached(2)
        await doomed.supervisor.abort()
        async with worker(lease="1s"):
            await latch.reached(4)
            latch.open()
            assert await result(run) == 3


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
async def test_a_run_that_is_stopped_in_the_queue_leaks_no_permit(wf, worker, stop):
    latch = Latch()

    @wf.step(concurrency=1)
    async def limited() -> None:
        await latch.hold()

    fan = fan_out(wf, limited)
    async with several(worker, 2) as (one, two):
        holder = await start_on(one, fan, 1)
        await latch.reached()
        quitter = await start_on(two, fan, 3)
        await until_logged(quitter, "run_started")
        await getattr(quitter, stop)()
        latch.open()
        assert await result(holder) == 1
        assert await result(await start_on(one, fan, 2)) == 2
        await cancellation(quitter)
    assert latch.arrivals == 3


async def test_a_step_in_back_off_holds_no_permit(wf, worker):
    calls = []

    @wf.step(concurrency=1, backoff="1h")
    async def limited() -> None:
        calls.append(None)
        if len(calls) == 1:
            raise OSError

    fan = fan_out(wf, limited)
    async with worker():
        await until_logged(await tarry.start(fan, 1), "step_retrying")
        assert await result(await tarry.start(fan, 1)) == 1


async def test_a_rate_holds_in_every_window_over_workers_and_restarts(wf, worker):
    clock, minute, starts = VirtualClock(10**15), 60 * 10**6, []

    @wf.step(rate="4/m")
    async def limited() -> None:
        starts.append(clock.now())

    def timed(**settings):
        return on_clock(clock, worker)

    fan = fan_out(wf, limited)
    async with several(timed, 3) as workers:
        runs = [await start_on(each, fan, 4) for each in workers]
        await until(lambda: len(starts) >= 4)
        for run in runs:
            await until_logged(run, "run_started")
    async with several(timed, 2):
        assert len(starts) == 4
        # Time stands still while a granted step is on its way, so it starts when it was granted.
        for count in (8, 12):
            clock.move_to(clock.now() + minute + minute // 50)
            while clock.skip(clock.now()):
                pass
            await until(lambda count=count: len(starts) >= count)
        assert [await result(run) for run in runs] == [4] * 3
    assert all(
        later - earlier >= minute for earlier, later in zip(starts, starts[4:], strict=False)
    )
