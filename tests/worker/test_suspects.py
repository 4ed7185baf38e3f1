"""Steps that were cut off again and again take turns, and none is held up for ever."""

import asyncio
import time

import pytest

import tarry
from tarry.model import deaths
from tests.support.composing import Latch, cancellation, failure
from tests.support.waiting import result, types, until


@pytest.fixture(autouse=True)
def quick_to_suspect(monkeypatch):
    monkeypatch.setattr(deaths, "_COMPANY", (2, 1))
    monkeypatch.setattr(deaths.CutOffs, "probation", 0.05)
    monkeypatch.setattr(deaths.CutOffs, "span", 0)


class Crowd:
    def __init__(self, wf, worker, **options):
        self.worker, self.latch, self.running, self.most = worker, Latch(), set(), 0

        @wf.step(max_retries=1, **options)
        async def held(n: int) -> int:
            self.running.add(n)
            self.most = max(self.most, len(self.running))
            try:
                await self.latch.hold()
                await asyncio.sleep(0.01)
            finally:
                self.running.remove(n)
            return n

        @wf.workflow
        async def flow(count: int) -> list[int]:
            return await asyncio.gather(*map(held, range(count)))

        self.flow = flow.with_options(key="crowd")

    async def cut_off(self, count, times):
        for _ in range(times):
            async with self.worker() as one:
                run = await tarry.start(self.flow, count)
                await until(lambda: len(self.running) == count)
                await one.supervisor.abort()
            await until(lambda: not self.running)
        self.most = 0
        return run


@pytest.mark.parametrize("options", [{}, {"concurrency": 6}])
async def test_suspects_run_a_few_at_a_time(wf, worker, monkeypatch, options):
    crowd = Crowd(wf, worker, **options)
    run = await crowd.cut_off(6, times=3)
    crowd.latch.open()
    monkeypatch.setattr(deaths.CutOffs, "probation", 600)
    async with worker():
        assert await result(run) == [*range(6)]
    assert crowd.most == 2


async def test_long_steps_give_way_and_are_cleared(wf, worker):
    crowd = Crowd(wf, worker)
    run = await crowd.cut_off(6, times=4)  # the last time, all six ran only as others gave way
    crowd.latch.open()
    async with worker():
        await result(run)
        cut_off = [each for each in await run.events() if each.type == "step_retrying"]
    assert sorted(each.cut_offs.count for each in cut_off[-6:]) == [1, 1, 1, 1, 4, 4]


async def test_a_run_that_is_cancelled_leaves_its_seats(wf, worker, monkeypatch):
    crowd = Crowd(wf, worker, cancellable=True)
    run = await crowd.cut_off(6, times=3)
    monkeypatch.setattr(deaths.CutOffs, "probation", 600)
    async with worker():
        await until(lambda: len(crowd.running) == 2)
        await run.cancel()
        await cancellation(run)
        assert len(await types(run, "step_started")) == 3 * 6 + 2


async def test_nothing_begins_beside_a_last_chance_and_a_retry_starts_afresh(
    wf, worker, monkeypatch
):
    crowd, began = Crowd(wf, worker), []
    wf.step(name="note")(lambda: began.append(len(crowd.running)))

    @wf.workflow
    async def newcomer() -> None:
        await wf.steps["note"]()

    run = await crowd.cut_off(1, times=deaths.STEP_IS_GUILTY_AT)
    async with worker():
        assert "step held killed or blocked" in str(await failure(run))
    async with tarry.connect(worker()._location):
        await run.retry()
    await crowd.cut_off(1, times=deaths.STEP_IS_ALONE_AT)
    monkeypatch.setattr(deaths.CutOffs, "probation", 600)
    async with worker():
        await until(lambda: crowd.running)
        other = await tarry.start(newcomer)
        await until(lambda: types(other, "run_started"))
        assert await types(other, "step") == []
        crowd.latch.open()
        assert await result(run) == [0]
        await result(other)
    assert began == [0]


async def test_a_last_chance_waits_until_the_worker_has_lived_a_while(wf, worker, monkeypatch):
    crowd = Crowd(wf, worker)
    await crowd.cut_off(1, times=deaths.STEP_IS_ALONE_AT)
    monkeypatch.setattr(deaths.CutOffs, "span", 0.5)
    began = time.monotonic()
    async with worker():
        await until(lambda: crowd.running)
        assert time.monotonic() > began + 0.5
