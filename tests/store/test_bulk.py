"""A commit that moves many large values holds only a few of them at a time, and loses none."""

import asyncio
import random
import tracemalloc
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import tarry
from tarry.codec.typed import codec_for
from tarry.model import bounds, events
from tarry.store import reading
from tests.support.composing import failure
from tests.support.databases import query
from tests.support.waiting import result, until_logged

COUNT, SIZE = 200, 100_000
wf = tarry.Workflows()


@dataclass
class Blob(tarry.BaseHook):
    data: bytes


def blob(n):
    return Blob(random.Random(n).randbytes(SIZE if n % 10 else n))


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    for name in ("LOADED_EVENT_BYTES", "COPY_PAGE_BYTES", "INBOX_PAGE_BYTES", "LOG_ROW_BYTES"):
        monkeypatch.setattr(bounds, name, 3 * SIZE)


@contextmanager
def holding_a_fraction():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < COUNT * SIZE / 3
    finally:
        tracemalloc.stop()


@wf.workflow
async def takes_one(then: str) -> int | None:
    hook = Blob.wait("t")
    await (hook.get_conflict() if then == "claims" else hook)
    if then == "raises":
        raise KeyError
    if then == "closes":
        rest = await hook.close()
        return sum(each == blob(n) for n, each in enumerate(rest, 1))
    if then == "disposes":
        hook.dispose()
    return None


async def with_a_full_inbox(store, then):
    async with tarry.Worker(wf, store):
        run = await tarry.start(takes_one, then)
        await until_logged(run, "hook_created")
    async with tarry.connect(store):
        await asyncio.gather(*(blob(n).resume("t") for n in range(COUNT)))
    return run


async def assert_all_are_logged(client, store, run):
    log = await run.events()
    payloads = [event.payload for event in log if event.type == "hook_received"]
    assert [codec_for(Blob).decode(each, "") for each in payloads] == list(map(blob, range(COUNT)))
    assert [event.seq for event in log] == list(range(len(log)))
    row = await reading.run(client.store, run.run_id)
    assert row.size == pytest.approx(len(events.encode(log)), abs=3 * len(log))
    assert await query(store, "SELECT 1 FROM tarry.mail UNION SELECT 1 FROM tarry.held") == []


async def test_terminating_a_run(store):
    run = await with_a_full_inbox(store, "returns")
    async with tarry.connect(store) as client:
        with holding_a_fraction():
            await run.terminate()
        await assert_all_are_logged(client, store, run)


@pytest.mark.parametrize("then", ["returns", "disposes"])
async def test_a_body_that_ends(store, then):
    run = await with_a_full_inbox(store, then)
    with holding_a_fraction():
        async with tarry.Worker(wf, store):
            await result(run)
    async with tarry.connect(store) as client:
        await assert_all_are_logged(client, store, run)


async def test_a_hook_that_is_claimed_with_many_posts_held(store):
    async with tarry.Worker(wf, store) as client:
        await asyncio.gather(*(blob(n).post("t") for n in range(COUNT)))
        with holding_a_fraction():
            await result(run := await tarry.start(takes_one, "claims"))
        run = await tarry.start(takes_one, "closes")  # they have all gone back
        assert await result(run) == COUNT - 1
        await assert_all_are_logged(client, store, run)


async def test_retrying_a_run_that_failed_with_a_full_inbox(store):
    run = await with_a_full_inbox(store, "raises")
    async with tarry.Worker(wf, store):
        await failure(run)
    async with tarry.connect(store) as client:
        with holding_a_fraction():
            await run.retry()
        await run.terminate()
        await assert_all_are_logged(client, store, run)


async def test_close_gives_the_body_the_real_payloads(store):
    run = await with_a_full_inbox(store, "closes")
    async with tarry.Worker(wf, store):
        assert await result(run) == COUNT - 1


@wf.workflow
async def large(n: int) -> bytes:
    return blob(n).data


@wf.workflow
async def gathers() -> bool:
    runs = [await tarry.start(large, n) for n in range(30)]
    await Blob.wait("go")
    results = await asyncio.gather(*(run.return_value() for run in runs))
    return results == [blob(n).data for n in range(30)]


async def test_a_parent_gets_the_real_results_of_its_finished_children(store):
    async with tarry.Worker(wf, store):
        run = await tarry.start(gathers)
        await Blob(b"").resume("go", wait=20)
        assert await result(run)
