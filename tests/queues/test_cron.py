from datetime import UTC, datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import pytest

import tarry
from tarry.model.clock import to_datetime, to_micros
from tarry.model.cron import by_cron
from tarry.store.rules.scheduling import Tick
from tarry.testing import Environment
from tarry.testing.virtual_clock import VirtualClock
from tests.support.composing import Note, disturb, listed, on_clock, several
from tests.support.waiting import until

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def clock():
    return VirtualClock(to_micros(NOON + timedelta(minutes=10)))


@pytest.fixture
def timed(clock, worker):
    return lambda **settings: on_clock(clock, worker)


@pytest.fixture
def hourly(wf):
    @wf.workflow(cron="0 * * * *")
    async def hourly(token: str | None = None) -> None:
        await Note.wait(token)

    return hourly


async def started():
    return [info.created_at.strftime("%H:%M") for info in reversed(await listed())]


async def pass_the_hour(clock, hour, workers):
    """Returns once each worker has had that tick, and has set its alarm for the next."""
    tick, following = (to_micros(NOON.replace(hour=each)) for each in (hour, hour + 1))
    clock.move_to(tick)

    def all_are_set():
        clock.skip(tick)
        alarms = [when for when, _, alarm in clock._alarms if alarm.callback]
        return alarms.count(following) == workers

    await until(all_are_set)


async def test_each_tick_starts_one_run_however_many_workers_are_up(hourly, clock, timed):
    async with several(timed, 3) as workers:
        mets = [disturb(each, Tick, ["lose", "fail"]) for each in workers]
        for hour in (13, 14, 15):
            await pass_the_hour(clock, hour, 3)
        assert await started() == ["13:00", "14:00", "15:00"]
        assert ["lose", "fail"] in mets


async def test_after_downtime_only_the_latest_missed_tick_runs(hourly, clock, timed):
    async with timed():
        assert await started() == []
    clock.move_to(to_micros(NOON + timedelta(hours=5, minutes=30)))
    async with several(timed, 2):
        assert await until(started) == ["17:30"]
    async with timed():
        assert await started() == ["17:30"]
        await pass_the_hour(clock, 18, 1)
        assert await started() == ["17:30", "18:00"]


async def test_a_changed_line_has_missed_no_tick(hourly, clock, timed, worker):
    changed = tarry.Workflows()
    changed.workflow(cron="15 * * * *")(hourly.function)
    async with timed():
        clock.move_to(to_micros(NOON + timedelta(minutes=30)))
    async with on_clock(clock, partial(worker, changed)):
        assert await started() == []


DST_CASES = [
    # The hour from 02:00 is skipped: what falls in it runs as it ends.
    ("30 2 * * *", "2030-03-30 00:00", 72, "02:30+0100 03:00+0200 02:30+0200"),
    ("0 9 * * *", "2030-03-30 00:00", 48, "09:00+0100 09:00+0200"),
    ("30 * * * *", "2030-03-31 01:00", 2, "01:30+0100 03:30+0200"),
    # The hour from 02:00 comes twice: a fixed time runs once, and an interval goes on.
    ("30 2 * * *", "2030-10-26 00:00", 72, "02:30+0200 02:30+0200 02:30+0100"),
    ("0 9 * * *", "2030-10-26 00:00", 48, "09:00+0200 09:00+0100"),
    ("30 * * * *", "2030-10-27 01:00", 4, "01:30+0200 02:30+0200 02:30+0100 03:30+0100"),
]


@pytest.mark.parametrize(("line", "begin", "hours", "expected"), DST_CASES)
async def test_ticks_are_right_across_both_dst_changes(wf, line, begin, hours, expected):
    paris = ZoneInfo("Europe/Paris")

    @wf.workflow(cron=line, timezone="Europe/Paris")
    async def job() -> str:
        return tarry.now().astimezone(paris).strftime("%H:%M%z")

    async with Environment(wf, start=datetime.fromisoformat(begin).replace(tzinfo=paris)) as env:
        await env.advance(f"{hours}h")
        ran = [await tarry.get_run(info.run_id).return_value() for info in await listed()]
    assert ran[::-1] == expected.split()


@pytest.mark.parametrize("line", ["30 2 * * *", "15,45 1-3 * * *", "*/20 * * * *", "0 */2 * * *"])
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Paris", "2030-03-31T01:00Z"),
        ("Europe/Paris", "2030-10-27T01:00Z"),
        ("America/New_York", "2030-11-03T06:00Z"),
        ("Australia/Lord_Howe", "2030-04-06T15:00Z"),
        ("Australia/Lord_Howe", "2030-10-05T15:30Z"),
    ],
)
def test_a_worker_that_starts_during_a_dst_change_agrees_on_the_ticks(line, zone, change):
    schedule, change = by_cron(line, zone), datetime.fromisoformat(change)
    ticks = [schedule.next_after(to_micros(change - timedelta(days=2)))]
    while ticks[-1] < to_micros(change + timedelta(hours=3)):
        ticks.append(schedule.next_after(ticks[-1]))
    for minutes in range(-120, 120, 15):
        now = to_micros(change + timedelta(minutes=minutes))
        assert schedule.latest(now) == max(tick for tick in ticks if tick <= now)
        assert schedule.next_after(now) == min(tick for tick in ticks if tick > now)


@pytest.mark.parametrize(
    ("line", "now", "latest"),
    [
        ("* * * 2 *", "2030-12-31T00:00Z", "2030-02-28T23:59Z"),
        ("0 0 29 2 *", "2104-02-28T00:00Z", "2096-02-29T00:00Z"),
        ("@daily", "2030-01-01T00:00Z", "2030-01-01T00:00Z"),
        ("@daily", "2029-12-31T23:59:59.999999Z", "2029-12-31T00:00Z"),
    ],
)
def test_the_latest_tick_is_found_however_long_ago(line, now, latest):
    found = by_cron(line, "UTC").latest(to_micros(datetime.fromisoformat(now)))
    assert to_datetime(found) == datetime.fromisoformat(latest)
