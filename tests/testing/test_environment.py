import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import tarry
from tarry.testing import Environment
from tests.support.composing import Note, cancellation, failure, listed
from tests.support.waiting import result, types

START = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def remind(wf):
    @wf.step
    async def remind(day: int) -> None:
        raise tarry.FatalError("The real step ran.")

    return remind


@pytest.fixture
def invoice(wf, remind):
    @wf.workflow
    async def invoice() -> str:
        async with Note.wait("paid") as paid:
            for day in range(1, 31):
                try:
                    return (await asyncio.wait_for(paid, 86400)).text
                except TimeoutError:
                    await remind(day)
        return "written off"

    return invoice


async def test_thirty_days_pass_while_the_test_awaits_the_result(wf, invoice, remind):
    sent = []
    async with Environment(wf, start=START) as env:
        env.mock(remind, lambda day: sent.append((day, env.now())))
        assert await result(await tarry.start(invoice)) == "written off"
        assert env.now() == START + timedelta(30)
    assert sent == [(day, START + timedelta(day)) for day in range(1, 31)]


async def test_advance_fires_what_is_due_and_nothing_later(wf, invoice, remind):
    sent = []
    async with Environment(wf, start=START) as env:
        env.mock(remind, lambda day: sent.append(day))
        run = await tarry.start(invoice)
        await env.settle()
        assert (await types(run))[-1] == "wait_created"
        await env.advance(timedelta(3, microseconds=-1))
        assert sent == [1, 2]
        await env.advance(START + timedelta(3))
        assert sent == [1, 2, 3]
        await Note("thanks").resume("paid")
        await env.settle()
        assert await run.status() == "completed"
        assert (await result(run), env.now()) == ("thanks", START + timedelta(3))


async def test_timers_of_all_runs_fire_in_order(wf):
    woke = []

    @wf.step
    def note(hours: int) -> None:
        woke.append(hours)

    @wf.workflow
    async def nap(hours: int) -> None:
        await tarry.sleep(f"{hours}h")
        await note(hours)

    async with Environment(wf) as env:
        for hours in (5, 1, 4, 2, 3, 9):
            await tarry.start(nap, hours)
        await env.advance("6h")
    assert woke == [1, 2, 3, 4, 5]


async def test_many_waiters_skip_no_further_than_one_would(wf):
    @wf.step
    async def look() -> int:
        return env.now().hour

    @wf.workflow
    async def nap(hours: int) -> int:
        await tarry.sleep(f"{hours}h")
        return await look()

    async with Environment(wf, start=START) as env:
        runs = [await tarry.start(nap, hours) for hours in range(10)]
        assert await asyncio.gather(*map(result, runs)) == list(range(10))


async def test_every_wake_is_a_replay(wf):
    entries = []

    @wf.workflow
    async def flow() -> None:
        entries.append(None)
        for _ in range(3):
            await tarry.sleep("1d")

    async with Environment(wf):
        await result(await tarry.start(flow))
    assert len(entries) == 4


async def test_delays_limits_back_offs_and_rates_use_the_virtual_clock(wf):
    starts = []

    @wf.step(rate="1/d", backoff="3d")
    async def call() -> None:
        starts.append((env.now() - START).days)
        if len(starts) == 2:
            raise OSError

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(call(), call())
        await Note.wait()

    async with Environment(wf, start=START) as env:
        await cancellation(await tarry.start(flow.with_options(delay="10d", timeout="20d")))
        assert (starts, env.now()) == ([10, 11, 14], START + timedelta(30))


async def test_time_stands_still_while_a_step_works_but_not_while_it_awaits_a_run(wf):
    @wf.workflow
    async def child() -> None:
        await tarry.sleep("1h")

    @wf.step
    async def slow() -> None:
        await asyncio.sleep(0.05)
        await (await tarry.start(child)).return_value()

    @wf.workflow
    async def flow() -> datetime:
        async with asyncio.timeout(7200):
            await slow()
        return tarry.now()

    async with Environment(wf, start=START):
        assert await result(await tarry.start(flow)) == START + timedelta(hours=1)


async def test_time_skips_for_a_reader_of_a_stream(wf):
    @wf.step
    async def say(day: int) -> None:
        await tarry.get_writable().write(day)

    @wf.workflow
    async def flow() -> None:
        for day in range(3):
            await say(day)
            await tarry.sleep("1d")

    async with Environment(wf, start=START) as env:
        chunks = (await tarry.start(flow)).readable()
        assert [(day, env.now().day) async for day in chunks] == [(0, 1), (1, 2), (2, 3)]


async def test_a_mock_is_retried_and_type_checked_and_lasts_one_environment(wf):
    @wf.step
    def price(sku: str) -> int:
        return 1

    @wf.workflow
    async def flow() -> int:
        return await price(sku="a")

    async def flaky(sku):
        if tarry.get_step_metadata().attempt < 3:
            raise OSError
        return 250

    env = Environment(wf)
    env.mock(price, flaky)
    async with env:
        assert await result(await tarry.start(flow)) == 250
        env.mock(price, lambda sku: "free")
        assert isinstance((await failure(await tarry.start(flow))).error, tarry.TypeValidationError)
    async with Environment(wf):
        assert await result(await tarry.start(flow)) == 1


async def test_workers_and_clients_join_and_touch_no_real_store(wf, invoice, tmp_path):
    real, other = tmp_path / "real.db", tarry.Workflows()

    @other.workflow(cron="@daily")
    async def nightly() -> None: ...

    async with Environment(wf, start=START) as env:
        async with tarry.Worker([wf, other], real) as joined, tarry.connect(real):
            run = await tarry.start(invoice)
            assert await result(await tarry.start(nightly)) is None
            assert (await joined.health()).healthy
        await env.settle()
        with tarry.connect_sync(real) as client:
            await asyncio.to_thread(client.call, Note("paid").resume("paid"))
            assert await asyncio.to_thread(client.call, run.return_value()) == "paid"
        await env.advance("2d")
        assert len(await listed(workflow=nightly, status="completed")) == 3
    assert list(tmp_path.iterdir()) == []


async def test_a_lifespan_is_entered_once_and_its_client_joins(tmp_path):
    entered = []

    @asynccontextmanager
    async def lifespan():
        async with tarry.connect(tmp_path / "real.db"):
            entered.append(None)
            yield

    wf = tarry.Workflows(lifespan=lifespan)
    async with Environment(wf), tarry.Worker(wf, tmp_path / "real.db"):
        assert len(entered) == 1
    assert list(tmp_path.iterdir()) == []


async def test_nothing_is_left_behind_even_by_a_failure(wf, invoice, sqlite_store):
    @asynccontextmanager
    async def lifespan():
        raise ConnectionError
        yield

    with pytest.raises(ConnectionError):
        await Environment(tarry.Workflows(lifespan=lifespan)).__aenter__()
    tasks = asyncio.all_tasks()
    with pytest.raises(KeyError):
        async with Environment(wf) as env:
            await tarry.start(invoice)
            raise KeyError
    assert not Path(env.store.backend.name).parent.exists()
    assert asyncio.all_tasks() == tasks
    async with tarry.connect(sqlite_store) as client:
        assert client.store is not env.store
        assert await listed() == []


async def test_misuse_is_refused(wf, remind):
    with pytest.raises(ValueError, match="aware datetime"):
        Environment(wf, start="3d")
    with pytest.raises(ValueError, match="time zone"):
        Environment(wf, start=datetime(2030, 1, 1))
    env = Environment(wf)
    with pytest.raises(RuntimeError, match="not open"):
        await env.advance("1d")
    async with env:
        with pytest.raises(ValueError, match=r"marked with @wf\.step"):
            env.mock(remind.function, print)
        with pytest.raises(RuntimeError, match="already open"):
            await Environment(wf).__aenter__()
        with pytest.raises(ValueError, match="no duration"):
            await env.advance("a while")
    with pytest.raises(RuntimeError, match="not open"):
        await env.settle()
