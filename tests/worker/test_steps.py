import asyncio
import threading
from contextlib import asynccontextmanager
from contextvars import ContextVar

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.runtime.retries import RetryPolicy
from tests.support.composing import Latch, failure
from tests.support.waiting import result, types, until, until_logged


def calling(wf, step):
    @wf.workflow
    async def flow() -> object:
        return await step()

    return flow


async def test_attempts_share_an_id_and_the_last_error_is_the_cause(wf, worker):
    seen = []

    @wf.step(backoff=0)
    async def flaky() -> None:
        seen.append(tarry.get_step_metadata())
        raise KeyError(len(seen))

    @wf.workflow
    async def flow() -> list[object]:
        causes = []
        for _ in range(2):
            try:
                await flaky()
            except tarry.FatalError as error:
                assert isinstance(error.__cause__, KeyError)
                causes += error.__cause__.args
        return causes

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == [4, 8]
        first_start = (await until_logged(run, "step_started"))[0]
    assert [info.attempt for info in seen] == [1, 2, 3, 4] * 2
    assert {(info.run_id, info.step_name) for info in seen} == {(run.run_id, "flaky")}
    assert {(i.step_id, i.step_started_at) for i in seen[:4]} == {(seen[0].step_id, first_start.at)}
    assert seen[4].step_id != seen[0].step_id


@pytest.mark.parametrize(
    ("max_retries", "error", "attempts"),
    [(0, OSError(), 1), (5, tarry.FatalError("no"), 1), (1, tarry.RetryableError("later"), 2)],
)
async def test_when_a_step_gives_up(wf, worker, max_retries, error, attempts):
    @wf.step(max_retries=max_retries, backoff=0)
    async def broken() -> None:
        raise error

    flow = calling(wf, broken)
    async with worker():
        run = await tarry.start(flow)
        assert isinstance((await failure(run)).error, tarry.FatalError)
        assert len(await types(run, "step_started")) == attempts


async def test_no_limit_on_retries_outlasts_odd_errors(wf, worker):
    errors = [asyncio.CancelledError(), SystemExit(1), StopAsyncIteration(), *[OSError()] * 5]

    @wf.step(max_retries=None, backoff=0)
    async def stubborn() -> int:
        if (attempt := tarry.get_step_metadata().attempt) <= len(errors):
            raise errors[attempt - 1]
        return attempt

    flow = calling(wf, stubborn)
    async with worker():
        assert await result(await tarry.start(flow)) == 9


async def test_a_result_that_cannot_be_stored_is_not_retried(wf, worker):
    @wf.step
    async def wrong() -> int:
        return "many"

    flow = calling(wf, wrong)
    async with worker():
        run = await tarry.start(flow)
        assert isinstance((await failure(run)).error, tarry.TypeValidationError)
        assert await types(run, "step") == ["step_started", "step_failed"]


async def test_pauses_follow_the_backoff_unless_the_error_names_one_and_span_workers(wf, worker):
    @wf.step(backoff=lambda attempt: "1h" if attempt == 3 else f"{attempt}ms")
    async def flaky() -> None:
        if tarry.get_step_metadata().attempt == 2:
            raise tarry.RetryableError("busy", retry_after="7ms")
        raise OSError

    flow = calling(wf, flaky)
    async with worker():
        run = await tarry.start(flow)
        retries = await until_logged(run, "step_retrying", 3)
    assert [event.retry_at - event.time for event in retries] == [1000, 7000, 3600 * SECOND]
    async with worker():
        await run.cancel()
        await until_logged(run, "run_cancelled")
        starts = await until_logged(run, "step_started")
    assert len(starts) == 3
    assert all(s.time >= r.retry_at for r, s in zip(retries, starts[1:], strict=False))


def test_the_default_backoff_doubles_from_a_second_to_five_minutes_with_jitter():
    policy = RetryPolicy(None, None)
    for attempt, least in [(1, 1), (2, 2), (3, 4), (8, 128), (9, 240), (10**6, 240)]:
        pauses = {policy.retry_at(attempt, OSError(), 0) / SECOND for _ in range(20)}
        assert len(pauses) > 1
        assert least <= min(pauses) <= max(pauses) <= 1.25 * least


async def test_a_bad_retry_after_fails_the_step_with_the_cause(wf, worker):
    @wf.step
    async def flaky() -> None:
        raise tarry.RetryableError("busy", retry_after="soonish")

    flow = calling(wf, flaky)
    async with worker():
        assert "'soonish' is no duration" in str(await failure(await tarry.start(flow)))


async def test_a_timeout_cancels_each_attempt(wf, worker):
    latch = Latch()

    @wf.step(timeout="10ms", max_retries=1, backoff=0)
    async def slow() -> None:
        await latch.hold()

    flow = calling(wf, slow)
    async with worker():
        error = (await failure(await tarry.start(flow))).error
    assert isinstance(error.__cause__, TimeoutError)
    assert ("ran past its 0.01 s" in str(error), latch.arrivals) == (True, 2)


async def test_plain_steps_run_at_once_in_threads_with_their_metadata(wf, worker):
    everyone = threading.Barrier(50, timeout=20)

    @wf.step(max_retries=0)
    def blocking() -> str:
        everyone.wait()
        return tarry.get_step_metadata().step_id

    @wf.workflow
    async def flow() -> set[str]:
        return set(await asyncio.gather(*(blocking() for _ in range(50))))

    async with worker(max_threads=100):
        assert len(await result(await tarry.start(flow))) == 50


async def test_a_thread_that_times_out_keeps_its_slot_until_it_ends(wf, worker):
    release, order = threading.Event(), []

    @wf.step(timeout="50ms", max_retries=None, backoff=0)
    def stuck() -> None:
        order.append("began")
        release.wait(20)
        order.append("ended")

    flow = calling(wf, stuck)
    async with worker(max_steps=1):
        run = await tarry.start(flow)
        await until_logged(run, "step_retrying")
        assert await types(run, "step") == ["step_started", "step_retrying"]
        release.set()
        await result(run)
    assert order[:4] == ["began", "ended", "began", "ended"]


async def test_outside_a_workflow_a_step_is_an_ordinary_function(wf, worker):
    @wf.step
    def inner(n: int) -> tuple[int, int]:
        return n, tarry.get_step_metadata().attempt

    @wf.step
    async def outer() -> tuple[int, int]:
        return inner(7)

    assert inner(7) == await outer() == (7, 1)
    flow = calling(wf, outer)
    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == (7, 1)
        assert await types(run, "step") == ["step_started", "step_completed"]


async def test_a_lifespan_spans_the_workers_steps_and_their_grace(worker):
    pool, latch, order = ContextVar("pool"), Latch(), []

    @asynccontextmanager
    async def lifespan():
        pool.set(asyncio.get_running_loop())
        order.append("opened")
        yield
        order.append("closed")

    wf = tarry.Workflows(lifespan=lifespan)

    @wf.step
    async def use() -> None:
        await latch.hold()
        order.append(pool.get() is asyncio.get_running_loop())

    async def open_once_stopping(one):
        await until(lambda: one.supervisor.lease.is_draining)
        latch.open()

    flow = calling(wf, use)
    async with worker(wf, grace=20) as one:
        await tarry.start(flow)
        await latch.reached()
        opening = asyncio.create_task(open_once_stopping(one))
    await opening
    assert order == ["opened", True, "closed"]


async def test_a_lifespan_that_fails_keeps_the_worker_from_opening(worker):
    @asynccontextmanager
    async def lifespan():
        raise ConnectionError("no pool")
        yield

    with pytest.raises(ConnectionError, match="no pool"):
        await worker(tarry.Workflows(lifespan=lifespan)).__aenter__()
    with pytest.raises(RuntimeError, match="No tarry client is open"):
        await tarry.get_run("any").status()


async def test_max_steps_holds_and_a_wide_run_does_not_shut_out_a_narrow_one(wf, worker):
    latch, order, running, peaks = Latch(), [], set(), []

    @wf.step
    async def work(who: str) -> None:
        order.append(who)
        running.add(step_id := tarry.get_step_metadata().step_id)
        peaks.append(len(running))
        await latch.hold()
        await asyncio.sleep(0)
        running.remove(step_id)

    @wf.workflow
    async def flow(who: str, count: int) -> None:
        await asyncio.gather(*(work(who) for _ in range(count)))

    async with worker(max_steps=3):
        wide = await tarry.start(flow, "wide", 40)
        await latch.reached(3)
        narrow = await tarry.start(flow, "narrow", 1)
        await until_logged(narrow, "run_started")
        assert (len(await types(wide, "step")), await types(narrow, "step")) == (3, [])
        latch.open()
        await asyncio.gather(result(wide), result(narrow))
    assert (max(peaks), len(order)) == (3, 41)
    assert order.index("narrow") < 12


async def test_more_runs_than_a_worker_has_room_for_all_finish(wf, worker):
    @wf.step
    async def work() -> int:
        return 1

    flow = calling(wf, work)
    async with worker(max_steps=1):
        runs = await asyncio.gather(*(tarry.start(flow) for _ in range(30)))
        assert [await result(run) for run in runs] == [1] * 30
