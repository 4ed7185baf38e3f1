import asyncio
from dataclasses import dataclass
from datetime import timedelta

import pytest

import tarry
from tarry.model import bounds
from tarry.operating import runs, timeline
from tarry.store import reading
from tests.support.waiting import result, until_logged

wf = tarry.Workflows()


@dataclass
class Go(tarry.BaseHook):
    pass


@wf.step
async def endless():
    await asyncio.Event().wait()


@wf.step
async def later():
    raise tarry.RetryableError("busy", retry_after="1h")


@wf.step
async def same(number: int) -> int:
    return number


@wf.workflow
async def nap():
    await tarry.sleep("1d")


@wf.workflow
async def everything():
    await same(1)
    child = await tarry.start(nap)

    async def listen():
        await Go.wait(token="t")

    await asyncio.gather(endless(), later(), tarry.sleep("2h"), child.return_value(), listen())


@wf.workflow
async def past_a_timeout():
    async with asyncio.timeout(60):
        await same(1)
    await tarry.sleep("1d")


@wf.workflow
async def many(count: int):
    await asyncio.gather(*map(same, range(count)))


async def summary(client, run):
    return await runs.summary(client.store, await reading.run(client.store, run.run_id))


async def test_a_summary_names_all_that_a_run_waits_for_until_it_ends(store):
    async with tarry.Worker(wf, store, grace=0) as worker:
        run = await tarry.start(everything)
        await until_logged(run, "step_retrying")
        found = await summary(worker, run)
        assert sorted((wait.kind, wait.subject) for wait in found.waiting_for) == [
            ("hook", "t"),
            ("retry", "later"),
            ("run", found.children[0].run_id),
            ("step", "endless"),
            ("timer", None),
        ]
        await run.terminate(reason="enough")
        found = await summary(worker, run)
        assert (found.waiting_for, found.cancel_reason) == ([], "enough")


async def test_a_cancelled_timer_is_not_listed(sqlite_store):
    async with tarry.Worker(wf, sqlite_store) as worker:
        run = await tarry.start(past_a_timeout)
        await until_logged(run, "wait_created", 2)
        (resident,) = (await summary(worker, run)).waiting_for
    async with tarry.connect(sqlite_store) as client:
        (wait,) = (await summary(client, run)).waiting_for
    assert wait == resident and wait.certain and wait.until - wait.since == timedelta(days=1)


async def test_any_page_of_a_long_log_is_exact_and_reads_only_its_part(store, monkeypatch):
    monkeypatch.setattr(bounds, "LOG_PAGE_EVENTS", 300)
    async with tarry.Worker(wf, store) as worker:
        run = await tarry.start(many, 500)
        await result(run)
        row = await reading.run(worker.store, run.run_id)
        for first, limit in [(0, 3), (255, 700), (1000, 50), (5000, 1), (7, 0)]:
            page = await timeline.page(worker.store, row, first, limit)
            assert [event.seq for event in page] == list(range(1003))[first : first + limit]
        read, real = [], reading.decode_events
        monkeypatch.setattr(
            reading, "decode_events", lambda data: read.extend(real(data)) or real(data)
        )
        assert (await timeline.page(worker.store, row, None, 2))[-1].type == "run_completed"
        assert 2 <= len(read) <= 300


@pytest.mark.parametrize("page", [1, 3])
async def test_filters_on_several_indexes_miss_and_repeat_no_run(store, monkeypatch, page):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", page)
    async with tarry.connect(store):
        made = []
        for n in range(36):
            made.append(
                await tarry.start(nap.with_options(attributes={"a": f"{n % 2}", "b": f"{n % 3}"}))
            )
            if n % 5:
                await made[-1].terminate()
        listed = tarry.list_runs(status="cancelled", attributes={"a": "0", "b": "0"})
        assert [info.run_id async for info in listed] == [made[n].run_id for n in (24, 18, 12, 6)]
