"""What a distant server costs in round trips and commits, and what holds up what."""

import asyncio
import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest

import tarry
from tarry.model import bounds
from tarry.model.clock import SECOND, to_datetime
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.waking.notices import RunAlert, StreamWritten
from tests.store.support import (
    Apply,
    create,
    flush,
    owned_run,
    renewal,
    send,
    start,
    take,
    together,
)
from tests.support.composing import Note
from tests.support.waiting import result, until, until_logged

MARKER = "held-back"


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture
async def distant(open_store, proxy):
    return await open_store(proxy.url)


@asynccontextmanager
async def costing(proxy, store, *, round_trips, commits):
    writer = proxy.connections[0]
    before = proxy.round_trips[writer], store.commits
    yield
    assert (proxy.round_trips[writer] - before[0], store.commits - before[1]) == (
        round_trips,
        commits,
    )


async def test_round_trips_of_each_request(proxy, distant, other):
    async def play(token, cost):
        async with cost(round_trips=1, commits=1):
            run_id = await distant.call(start(owner=distant.id))
        run = await reading.run(distant, run_id)
        async with cost(round_trips=1, commits=1):
            await distant.call(flush(run, create(token, token)))
        async with cost(round_trips=1, commits=1):
            await distant.call(send(token, "to its own run"))
        await owned_run(other, other.id, token=f"{token} elsewhere")
        async with cost(round_trips=2, commits=1):
            await distant.call(send(f"{token} elsewhere", "to another's"))
        await other.call(send(token, "from another"))
        run = await reading.run(distant, run_id)
        await until(lambda: run_id not in distant._own_rows.rows[RunRow])
        async with cost(round_trips=1, commits=0):
            assert len((await distant.call(flush(run))).inbox.messages) == 2

    @asynccontextmanager
    async def at_any_cost(**_):
        yield

    distant.switchboard.listen(RunAlert, distant.id, lambda alert: None)
    await distant.call(renewal(distant.id))
    await play("prepares the statements", at_any_cost)
    await play("counted", lambda **cost: costing(proxy, distant, **cost))


async def test_step_in_a_row_is_one_round_trip_and_one_commit(wf, proxy):
    @wf.step
    async def echo(n: int) -> int:
        return n

    @wf.workflow
    async def in_a_row(count: int) -> int:
        return sum([await echo(n) for n in range(count)])

    async with tarry.Worker(wf, proxy.url) as worker:
        await result(await tarry.start(in_a_row, 3))
        writer = proxy.connections[0]
        round_trips, commits = proxy.round_trips[writer], worker.store.commits
        assert await result(await tarry.start(in_a_row, 200)) == sum(range(200))
        assert 200 <= worker.store.commits - commits <= 210
        assert 200 <= proxy.round_trips[writer] - round_trips <= 215


@pytest.mark.parametrize(("count", "commits"), [(63, 1), (64, 2), (3000, 3)])
async def test_clients_burst_is_committed_in_halves(distant, count, commits):
    run_ids = await together(distant, *(start() for _ in range(count)))
    assert (len({*run_ids}), distant.commits) == (count, commits)


async def test_reads_that_wait_together_share_round_trips(proxy, distant):
    run_ids = await together(distant, *(start() for _ in range(3 * bounds.READS)))
    for _ in range(2):
        before = proxy.round_trips[proxy.connections[-1]]
        runs = await asyncio.gather(*(reading.run(distant, run_id) for run_id in run_ids))
    assert [run.id for run in runs] == run_ids
    assert proxy.round_trips[proxy.connections[-1]] - before == 3


async def test_read_that_the_server_refuses_fails_alone(distant):
    run_id = await distant.call(start())
    asked = (reading.run(distant, each) for each in (run_id, "nul\0", run_id))
    first, refused, last = await asyncio.gather(*asked, return_exceptions=True)
    assert first.id == last.id == run_id
    assert isinstance(refused, tarry.TarryError)


@asynccontextmanager
async def held_up(proxy, work, marker=MARKER):
    hold = proxy.hold(marker.encode())
    slow = asyncio.ensure_future(work)
    await hold.began.wait()
    yield slow
    assert not slow.done()
    hold.over.set()
    await slow


async def test_slow_read_holds_up_no_commit(proxy, distant):
    async with held_up(proxy, reading.token(distant, MARKER)):
        assert await distant.call(start())


async def test_slow_search_for_work_holds_up_no_commit(proxy, distant):
    await distant.call(renewal(MARKER))
    async with held_up(proxy, distant.call(take(MARKER))):
        assert await distant.call(start())


async def test_large_upload_is_passed_by_other_runs_and_not_by_its_own(proxy, distant):
    run = await owned_run(distant, token="t")
    await owned_run(distant, token="another")
    large = send("t", "large", MARKER.encode() + os.urandom(2 * bounds.LIGHT_BATCH_BYTES))
    async with held_up(proxy, distant.call(large)):
        behind = asyncio.ensure_future(distant.call(send("t", "small")))
        await distant.call(send("another", "small"))
        assert not behind.done()
    await behind
    messages = (await distant.call(flush(run))).inbox.messages
    assert [each.event.resume_id for each in messages] == ["large", "small"]


async def test_large_download_is_passed_by_other_runs(proxy, distant, other):
    run = await owned_run(distant, distant.id, token="t")
    await other.call(send("t", "id", MARKER.encode() * bounds.LIGHT_BATCH_BYTES))
    async with held_up(proxy, distant.call(flush(run))) as flushed:
        assert await distant.call(start())
    assert len(flushed.result().inbox.messages) == 1


async def test_notice_goes_only_to_the_processes_that_listen_for_it(proxy, distant, one, other):
    def tell(key):
        return one.call(Apply(lambda tx: tx.notify(StreamWritten(key))))

    heard, reached_the_wrong_one = [], proxy.hold(MARKER.encode())
    distant.switchboard.listen(StreamWritten, "its-own", heard.append)
    other.switchboard.listen(StreamWritten, MARKER, heard.append)
    await until(lambda: len(heard) == 2)  # as each begins to listen, it makes up for the gap
    await tell(MARKER)
    await until(lambda: len(heard) == 3)
    await tell("its-own")
    await until(lambda: len(heard) == 4 or reached_the_wrong_one.began.is_set())
    assert [notice.key for notice in heard[2:]] == [MARKER, "its-own"]


async def test_client_that_has_stopped_waiting_listens_to_nothing(distant):
    async def channels():
        listed = "SELECT pg_listening_channels()"
        return await distant.backend.doorbell._link.use(lambda each: each.fetch(listed))

    async def has_none():
        return not await channels()

    assert await has_none()
    distant.switchboard.listen(StreamWritten, "run", id)
    await until(channels)
    distant.switchboard.unlisten(StreamWritten, "run", id)
    await until(has_none)


async def test_repeats_that_must_be_compared_share_their_searches(proxy, distant):
    tokens = [f"t{n}" for n in range(40)]
    for token in tokens:
        await owned_run(distant, token=token)
    await together(distant, *(send(token, "id", 1) for token in tokens))
    before = proxy.round_trips[proxy.connections[0]]
    answers = await together(distant, *(send(token, "id", 2) for token in tokens))
    assert {*map(type, answers)} == {tarry.HookResumeConflictError}
    assert proxy.round_trips[proxy.connections[0]] - before < len(tokens)


async def test_a_timer_counts_from_its_commit_however_long_the_flush_was_held_up(wf, proxy):
    @wf.workflow
    async def flow(token: str) -> None:
        Note.wait(token.lower())
        await asyncio.gather(tarry.sleep("1h"), tarry.sleep(datetime(2100, 1, 1, tzinfo=UTC)))

    async with tarry.Worker(wf, proxy.url) as worker:
        hold, clock = proxy.hold(MARKER.encode()), worker.store.clock
        run = await tarry.start(flow, MARKER.upper())
        await hold.began.wait()
        late = clock.now() + SECOND
        await until(lambda: clock.now() > late)
        hold.over.set()
        counted, fixed = await until_logged(run, "wait_created", 2)
    assert counted.deadline >= late + 3600 * SECOND
    assert to_datetime(fixed.deadline) == datetime(2100, 1, 1, tzinfo=UTC)
