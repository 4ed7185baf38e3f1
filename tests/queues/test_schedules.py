"""Schedules that are made at run time, and those in the code beside them."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import tarry
from tarry.model import bounds
from tarry.model.clock import SECOND, to_micros
from tarry.store import pruning
from tarry.store.rules.scheduling import Backfill, Tick, Trigger
from tarry.testing import Environment
from tarry.testing.virtual_clock import VirtualClock
from tests.support.composing import Note, disturb, failure, listed, on_clock, several
from tests.support.deploys import release
from tests.support.waiting import result, until

NOON, HOUR = datetime(2030, 1, 1, 12, tzinfo=UTC), timedelta(hours=1)


@pytest.fixture
def ran():
    return []


@pytest.fixture
def report(wf, ran):
    @wf.step
    async def note(label: str) -> None:
        tick = tarry.get_workflow_metadata().scheduled_for
        ran.append(f"{label} {tick:%H:%M}" if tick else label)

    @wf.workflow
    async def report(label: str, waits: bool = False) -> datetime | None:
        await note(label)
        if waits:
            await Note.wait("t")
        return tarry.get_workflow_metadata().scheduled_for

    return report


@pytest.fixture
async def env(wf, report):
    async with Environment(wf, start=NOON + HOUR / 6) as env:
        yield env


async def test_replacing_keeps_the_pause_and_the_last_tick(env, report, ran):
    hourly = await tarry.schedule("s", report.bind("old"), every="1h")
    await env.advance("1h")
    last = (await hourly.info()).last_run_id
    assert await result(tarry.get_run(last)) == NOON + HOUR
    await hourly.pause()
    assert await tarry.schedule("s", report.bind("new"), cron="30 * * * *") == hourly
    await env.advance("2h")
    info = await hourly.info()
    assert (info.paused, info.next_at, info.last_run_id) == (True, None, last)
    await hourly.unpause()
    await env.advance("1h")
    await hourly.delete()
    await env.advance("2h")
    assert ran == ["old 13:00", "new 15:30"]
    for call in hourly.info, hourly.pause, hourly.unpause, hourly.delete, hourly.trigger:
        with pytest.raises(tarry.ScheduleNotFoundError):
            await call()


async def test_overlap_skip_leaves_out_ticks_while_the_last_run_goes_on(env, report, ran):
    hourly = await tarry.schedule("s", report.bind("a", True), every="1h", overlap="skip")
    await env.advance("1h")
    await (await hourly.trigger()).terminate()
    await env.advance("2h")
    await Note().resume("t")
    await env.advance("1h")
    assert [each for each in ran if each != "a"] == ["a 13:00", "a 16:00"]


async def test_a_trigger_starts_one_run_with_the_schedules_options(env, report, ran):
    paused = await tarry.schedule(
        "s", report.with_options(attributes={"k": "v"}).bind("a"), every=9
    )
    await paused.pause()
    met = disturb(env, Trigger, ["lose"])
    run = await paused.trigger()
    assert (await result(run), await run.attributes(), ran, met) == (
        None,
        {"k": "v"},
        ["a"],
        ["lose"],
    )


async def test_a_backfill_starts_only_past_ticks_that_have_had_no_run(
    env, report, ran, monkeypatch
):
    monkeypatch.setattr(bounds, "TICKS", 2)
    hourly = await tarry.schedule("s", report.bind("a"), every="1h")
    await env.advance("2h")
    disturb(env, Backfill, ["lose"])
    runs = await hourly.backfill(NOON - 2 * HOUR, NOON + 9 * HOUR)
    assert [await result(run) for run in runs] == [NOON - 2 * HOUR, NOON - HOUR, NOON]
    assert await hourly.backfill(NOON - 2 * HOUR, NOON + HOUR) == []
    assert len(await hourly.backfill(NOON - 4 * HOUR, NOON - 3 * HOUR)) == 1
    await env.advance("1s")
    async for _ in pruning.prune(env.store, env.store.clock.now()):
        pass
    with pytest.raises(tarry.EntityConflictError, match="pruned"):
        await hourly.backfill(NOON, NOON + HOUR)
    assert len(await hourly.backfill(NOON, NOON + HOUR, force=True)) == 1
    with pytest.raises(tarry.LimitError, match="100,000"):
        await hourly.backfill(NOON - 200_000 * HOUR, NOON, force=True)


async def test_many_that_tick_together_each_start_once(wf, worker, report, ran, monkeypatch):
    monkeypatch.setattr(bounds, "TICKS", 7)
    monkeypatch.setattr(bounds, "LISTING_PAGE_ROWS", 4)
    clock, names = VirtualClock(to_micros(NOON)), [f"s%_{n:02}" for n in range(40)]
    async with several(lambda: on_clock(clock, worker), 3) as workers:
        await asyncio.gather(*(tarry.schedule(n, report.bind(n), cron="@hourly") for n in names))
        for each in workers:
            disturb(each, Tick, ["lose", None, "fail"])
        assert [each.id async for each in tarry.list_schedules("s%_1")] == names[10:20]
        clock.move_to(to_micros(NOON + HOUR))
        await until(lambda: len(ran) >= 40)
        assert len(await listed()) == 40
    assert sorted(ran) == [f"{name} 13:00" for name in names]


async def test_saving_again_at_each_start_loses_no_missed_tick(worker, report, ran):
    clock = VirtualClock(to_micros(NOON))
    async with on_clock(clock, partial(worker, [])):
        await tarry.schedule("s", report.bind("a"), cron="@hourly")
        clock.move_to(to_micros(NOON + 3.5 * HOUR))
        await tarry.schedule("s", report.bind("a"), cron="@hourly")
    async with on_clock(clock, worker):
        assert await until(lambda: ran) == ["a 15:00"]


async def test_a_wrong_clock_stops_no_schedule_and_repeats_no_tick(worker, report, ran):
    clock = VirtualClock(to_micros(NOON + HOUR / 2))

    async def at(hours, next_hour):
        async def is_planned():
            return (await tarry.get_schedule("s").info()).next_at == NOON + next_hour * HOUR

        clock._now = to_micros(NOON + hours * HOUR)
        async with on_clock(clock, worker):
            await until(is_planned)
            for info in await listed():
                await result(tarry.get_run(info.run_id))

    async with on_clock(clock, worker):
        await tarry.schedule("s", report.bind("a"), every="1h")
    await at(-5.5, -5)
    await at(0.6, 1)
    assert ran == []
    await at(2.5, 3)
    await at(0.7, 1)
    for hour in 1, 2, 3:
        await at(hour, hour + 1)
    assert ran == ["a 14:00", "a 13:00", "a 15:00"]


async def test_a_cron_line_in_the_code_can_be_paused_and_ends_with_its_last_worker(worker, report):
    async def body() -> None: ...

    async def ids():
        return [(each.id, each.cron, each.paused) async for each in tarry.list_schedules()]

    async def are(*expected):
        return await ids() == [*expected]

    async with worker(release(body)) as without:
        without.store.backend.doorbell.poll_seconds = 0.02
        async with worker(release(body, cron="@daily")):
            declared = tarry.get_schedule("flow")
            await declared.pause()
            for call in declared.delete(), tarry.schedule("flow", report.bind("a"), every=1):
                with pytest.raises(tarry.EntityConflictError, match="cron="):
                    await call
            renamed = tarry.Workflows()
            renamed.workflow(name="new", aliases=["flow"], cron="@hourly")(body)
            async with worker(renamed):
                assert await ids() == [("flow", "0 * * * *", True)]
            await until(partial(are, ("flow", "0 0 * * *", True)))
        await until(are)


async def test_a_body_is_told_to_use_a_step(wf, env, report):
    @wf.workflow
    async def flow() -> None:
        await tarry.schedule("s", report.bind("a"), every=SECOND)

    async with tarry.Worker(wf):
        assert "in a step" in str(await failure(await tarry.start(flow)))


async def test_the_schedule_of_a_workflow_that_is_gone_can_be_deleted(worker, report):
    async def body() -> None: ...

    async with worker(release(body, cron="@daily")):
        pass
    async with worker():
        await tarry.get_schedule("flow").delete()
        assert [each async for each in tarry.list_schedules()] == []
