"""A posted payload that the body never took goes back to the front of its token."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import bounds, limits
from tarry.operating import arrivals, hooks
from tarry.store.rules.prune import Prune
from tests.support.composing import MISHAPS, Note, cancellation, failure, listed, see_through
from tests.support.waiting import result, types, until, until_logged


@dataclass
class Job(tarry.BaseHook):
    number: int


async def post(*numbers, **options):
    for number in numbers:
        await Job(number).post("t", f"id {number}", **options)


async def one_job():
    async with Job.wait("t") as hook:
        return (await hook).number


@pytest.fixture
def drain(wf):
    """Gives what the token still keeps, in order."""

    @wf.workflow
    async def everything() -> list[int]:
        return [job.number for job in await Job.wait("t").close()]

    async def drain():
        return await result(await tarry.start(everything))

    return drain


@pytest.mark.parametrize("count", [10, 2 * bounds.INBOX_PAGE_MESSAGES])
async def test_a_hook_for_each_payload_gets_all_in_order_in_a_linear_log(wf, store, count, caplog):
    @wf.workflow
    async def flow() -> list[int]:
        return [await one_job() for _ in range(count)]

    async with tarry.Worker(wf, store):
        await asyncio.gather(*(Job(number).post("t") for number in range(count)))
        run = await tarry.start(flow)
        assert await result(run, 60) == [*range(count)]
        assert len(await types(run, "hook_received")) == 2 * count - 1
    assert "payloads_not_taken" not in caplog.text


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_none_is_lost_or_doubled_when_commits_fail(wf, worker, store, mishap):
    @wf.workflow
    async def flow() -> list[int]:
        first, hook = await one_job(), Job.wait("t")
        return [first, *[(await hook).number for _ in range(4)]]

    async with tarry.connect(store):
        await post(*range(5))
        await see_through(mishap, worker, run := await tarry.start(flow))
        assert await result(run) == [*range(5)]


async def test_later_sends_stay_behind_those_that_went_back_and_a_misfit_stops_none(wf, worker):
    @wf.workflow
    async def flow() -> list[int]:
        first, hook = await one_job(), Job.wait("t")
        await Note.wait("gate")
        return [first, *[(await hook).number for _ in range(6)]]

    async with worker():
        await post(0, 1)
        await Note("a misfit").post("t")
        await post(2, 3)
        run = await tarry.start(flow)
        await until_logged(run, "hook_created", 3)
        assert await Job(4).post("t") == run
        await post(3)
        with pytest.raises(tarry.TypeValidationError):
            await Note().post("t")
        assert (await Job(3).resume("t", "id 3")).run_id == run.run_id
        await Job(5).resume("t")
        await post(6)
        await Note().resume("gate")
        assert await result(run) == [*range(7)]


async def test_those_that_the_token_still_keeps_beat_a_timer_that_is_due(wf, worker):
    @wf.workflow
    async def flow() -> list[int]:
        seen, hook = [await one_job()], Job.wait("t")
        with suppress(TimeoutError):
            async with asyncio.timeout(0.000_01):
                async for job in hook:
                    seen.append(job.number)
        return seen

    async with worker():
        await post(*range(40))
        assert await result(await tarry.start(flow)) == [*range(40)]


@pytest.mark.parametrize("ends_by", ["return", "cancel", "terminate", "continue"])
async def test_they_go_back_when_the_run_ends_and_their_ids_follow(wf, worker, drain, ends_by):
    large = "x" * 2 * bounds.SHARED_VALUE_BYTES

    @wf.workflow
    async def flow(is_first: bool = True) -> None:
        hook = Job.wait("t")
        if is_first:
            await hook
            await Note.wait("gate")
            if ends_by == "continue":
                await tarry.continue_as_new(False)

    @dataclass
    class LargeJob(tarry.BaseHook):
        number: int
        padding: str

    async with worker() as one:
        await post(0, 1)
        await LargeJob(2, large).post("t")
        run = await tarry.start(flow)
        await until_logged(run, "hook_created", 2)
        await Job(99).resume("t")
        await until_logged(run, "hook_received", 4)
        await run.pause()
        await post(3)
        if ends_by in ("cancel", "terminate"):
            await getattr(run, ends_by)()
            await cancellation(run)
        else:
            await run.unpause()
            await Note().resume("gate")
            await result(run)
        *_, record, ending = await run.events()
        assert (record.type, len(record.resume_ids), ending.untaken) == ("hook_returned", 3, 1)
        await one.store.call(Prune([run.run_id], ending.time + 1))
        await post(1, 3)
        assert (await arrivals.of(one.store, "t", "id 1")).run_id is None
        assert await drain() == [1, 2, 3]


@pytest.mark.parametrize("keeps_them", ["close", "retain", "failure"])
async def test_none_goes_back_that_is_handed_over_retained_or_kept_for_a_retry(
    wf, worker, keeps_them
):
    @wf.workflow
    async def flow() -> None:
        hook = Job.wait("t", retain="1h" if keeps_them == "retain" else None)
        await hook
        if keeps_them == "close":
            await hook.close()
        elif keeps_them == "failure":
            hook.dispose()
            raise LookupError

    async with worker() as one:
        await post(0, 1, 2)
        run = await tarry.start(flow)
        await asyncio.gather(result(run), return_exceptions=True)
        assert await types(run, "hook_returned") == []
        assert (await hooks.token(one.store, "t", limit=9)).held == []


@pytest.mark.parametrize("revive", ["retry", "rewind"])
async def test_a_run_that_is_revived_does_not_repeat_what_went_back(wf, worker, drain, revive):
    is_broken = [True]

    @wf.step(max_retries=0)
    async def fragile() -> None:
        if is_broken:
            raise ConnectionError

    @wf.workflow
    async def flow() -> list[int]:
        try:
            async with Job.wait("t") as hook:
                first = await hook
                await fragile()
                return [first.number, (await hook).number]
        finally:
            await tarry.sleep(0.001)

    async with worker():
        await post(0, 1, 2)
        await failure(run := await tarry.start(flow))
        assert await drain() == [1, 2]
        is_broken.clear()
        await post(3, 4)
        await (run.retry() if revive == "retry" else run.rewind(2, force=True))
        assert (await result(run), await drain()) == ([0, 3], [4])


@pytest.mark.parametrize("size", [1, 2 * bounds.SHARED_VALUE_BYTES])
async def test_each_run_that_leaves_some_starts_the_next(wf, worker, size):
    @wf.workflow
    async def flow(label: str) -> int:
        number = await one_job()
        await tarry.sleep(0.001)
        return number

    async def all_have_ended():
        runs = await listed(status="completed", attributes={"kind": "job"})
        return len(runs) == 5 and runs[::-1]

    start = flow.with_options(key="once", attributes={"kind": "job"}).bind("x" * size)
    async with worker():
        await asyncio.gather(*(Job(number).post("t", start=start) for number in range(5)))
        runs = await until(all_have_ended)
        assert [await result(tarry.get_run(each.run_id)) for each in runs] == [*range(5)]
        assert len(await listed()) == 5


@pytest.mark.parametrize("ends_by", ["taking nothing", "failing", "cancel"])
async def test_a_run_that_would_only_be_repeated_starts_no_other(wf, worker, drain, ends_by):
    @wf.workflow
    async def flow() -> None:
        async with Job.wait("t") as hook:
            await Note.wait("gate")
            if ends_by != "taking nothing":
                await hook
        await tarry.sleep("1 day" if ends_by == "cancel" else 0.001)
        if ends_by == "failing":
            raise LookupError

    async with worker():
        await post(0, 1, start=flow.bind())
        run = tarry.get_run((await Note().resume("gate", wait=20)).run_id)
        await until_logged(run, "hook_returned")
        if ends_by == "cancel":
            await run.cancel()
        await asyncio.gather(result(run), return_exceptions=True)
        assert len(await listed()) == 1
        assert (await drain())[-1] == 1


async def test_a_post_that_goes_back_expired_starts_no_run(wf, worker, skip_time):
    @wf.workflow
    async def flow() -> int:
        async with Job.wait("t") as hook:
            await Note.wait("gate")
            return (await hook).number

    async with worker():
        await post(0, 1, start=flow.bind(), ttl="1m")
        run = tarry.get_run((await tarry.get_hook_by_token("gate", wait=20)).run_id)
        await until(lambda: has_both(run))
        skip_time("2m")
        await Note().resume("gate")
        assert await result(run) == 0
        assert len(await listed()) == 1


async def has_both(run):
    return len(await types(run, "hook_received")) == 2


async def test_an_expired_post_no_longer_counts_towards_the_limit(
    worker, store, drain, warned, skip_time, monkeypatch
):
    monkeypatch.setattr(limits, "UNTAKEN_PAYLOADS", 3)
    async with tarry.connect(store):
        await post(0)
        await post(1, 2, ttl="1m")
        with pytest.raises(tarry.LimitError):
            await post(3)
    skip_time("2m")
    async with worker():
        await until(lambda: len(warned("posted_payload_expired")) == 2)
        await post(3, 4)
        with pytest.raises(tarry.LimitError):
            await post(5)
        assert await drain() == [0, 3, 4]


async def test_a_failed_runs_backlog_is_recovered_after_its_successor_is_cancelled(wf, store):
    done, outages = [], ["down"]

    @wf.step(max_retries=0)
    async def charge(number: int) -> None:
        if outages:
            raise ConnectionError(outages.pop())
        done.append(number)

    @wf.workflow
    async def account(rounds: int) -> None:
        async with Job.wait("t") as hook:
            for _ in range(rounds):
                await charge((await hook).number)
            await Note.wait("never")

    async with tarry.connect(store):
        first = await Job(0).post("t", start=account.bind(5))
        await post(1, 2)
    async with tarry.Worker(wf, store):
        await failure(first)
        second = await Job(3).post("t", start=account.bind(1))
        await post(4)
        await until(lambda: done == [3])
        with pytest.raises(tarry.EntityConflictError, match="cancel that run"):
            await first.retry()
        await second.cancel()
        await cancellation(second)
        await first.retry()
        await until(lambda: len(done) == 5)
    assert done == [3, 0, 1, 2, 4]
