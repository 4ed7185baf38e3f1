"""Large values: stored once for a run, compressed where that pays, and read in bounded pages."""

import logging
import random
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tarry
from tarry.codec import encoding
from tarry.model import bounds, events, limits
from tarry.store import envelope, pruning, reading
from tarry.store.rows import PieceRow
from tests.codec.test_wire import values
from tests.support.composing import failure
from tests.support.databases import query
from tests.support.waiting import result, until_logged

SIZE = 300_000
DOCUMENT = random.Random(1).randbytes(SIZE)


@dataclass
class Page(tarry.BaseHook):
    data: bytes
    number: int = 0


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(bounds, "PIECE_BYTES", SIZE // 4)


async def stored_bytes(store):
    sums = [
        f"(SELECT coalesce(sum(length({column})), 0) FROM tarry.{table})"
        for table, column in (("log", "events"), ("pieces", "data"))
    ]
    return (await query(store, f"SELECT {' + '.join(sums)}"))[0][0]


async def test_a_value_is_stored_once_wherever_its_run_has_it(wf, store, worker):
    @wf.step
    async def turn(page: Page, copy: bytes, number: int) -> dict:
        return {"data": page.data, "number": number}

    @wf.workflow
    async def read(data: bytes, rounds: int = 2) -> Page:
        hook = Page.wait("pages")
        page = await hook
        hook.reply(page, data)
        for number in range(3):
            page = Page(**await turn(page, data, number))
        if rounds:
            await tarry.continue_as_new(data, rounds - 1)
        return page

    async with worker() as client:
        run = await tarry.start(read, DOCUMENT)
        await tarry.get_hook_by_token("pages", wait=20)
        for number in range(3):
            assert await Page(DOCUMENT, number).ask("pages", timeout=20) == DOCUMENT
        assert await result(run) == Page(DOCUMENT, 2)
        assert await tarry.get_run(run.run_id, Page).return_value() == Page(DOCUMENT, 2)
        assert SIZE < await stored_bytes(store) < 1.05 * SIZE
        async for _ in pruning.prune(client.store, client.store.clock.now() + 1):
            pass
        assert await stored_bytes(store) == 0


async def test_a_result_outlives_the_run_that_made_it_in_a_run_that_awaited_it(wf, store, worker):
    @wf.workflow
    async def fetch() -> bytes:
        return DOCUMENT

    @wf.workflow
    async def wait_for(run: tarry.Run) -> bool:
        data = await run.return_value()
        await Page.wait("go")
        return data == DOCUMENT

    async with worker() as client:
        await result(fetched := await tarry.start(fetch))
        await until_logged(run := await tarry.start(wait_for, fetched), "hook_created")
        assert sum([each.pruned async for each in pruning.prune(client.store, 2**62)]) == 1
    async with worker():
        await Page(b"").resume("go")
        assert await result(run)


async def test_a_retry_gives_back_payloads_that_were_logged_after_the_failure(wf, worker):
    is_down = [True]

    @wf.step(max_retries=0)
    async def prepare() -> None:
        assert not is_down

    @wf.workflow
    async def collect() -> list[bytes]:
        try:
            await prepare()
        finally:
            hook = Page.wait("pages")
            pages = [(await hook).data for _ in range(3)]
        return pages

    sent = [DOCUMENT[n:] for n in range(3)]
    async with worker():
        run = await tarry.start(collect)
        for data in sent:
            await Page(data).resume("pages", wait=20)
        await failure(run)
        is_down.clear()
        await run.retry()
        assert await result(run) == sent


async def test_only_what_compresses_is_compressed(wf, store, worker):
    @wf.workflow
    async def keep(noise: bytes, text: str) -> None:
        pass

    async with worker():
        await result(await tarry.start(keep, DOCUMENT, " ".join(map(str, range(SIZE // 10))) * 9))
    sizes = dict(await query(store, "SELECT flags, sum(length(data)) FROM tarry.pieces GROUP BY 1"))
    assert sizes[0] == pytest.approx(SIZE, rel=0.01) and 0 < sizes[1] < 4 * SIZE


async def test_no_commit_carries_more_than_a_few_pieces(wf, store):
    @wf.step
    async def fetch() -> bytes:
        return DOCUMENT

    @wf.workflow
    async def read() -> bytes:
        return (await fetch())[::-1]

    async with tarry.Worker(wf, store) as client:
        written, transact = [], client.store.backend.transact

        def measured(work, done):
            def note(outcome):
                written.extend(len(each.rows) for each in outcome.writes if each.table is PieceRow)
                done(outcome)

            transact(work, note)

        client.store.backend.transact = measured
        assert await result(await tarry.start(read)) == DOCUMENT[::-1]
    assert written == [1] * 10


@pytest.mark.parametrize("shared_from", [2**13, 2**30], ids=["in pieces", "in their rows"])
async def test_a_page_is_bounded_also_where_large_values_lie_together(
    wf, store, monkeypatch, shared_from
):
    monkeypatch.setattr(bounds, "LOG_PAGE_BYTES", SIZE)
    monkeypatch.setattr(bounds, "SHARED_VALUE_BYTES", shared_from)

    @wf.step
    async def fetch(size: int) -> bytes:
        return DOCUMENT[:size]

    @wf.workflow
    async def read() -> None:
        for size in [*[1] * 200, *range(SIZE // 2, SIZE // 2 + 20)]:
            await fetch(size)

    async with tarry.Worker(wf, store) as client:
        await result(run := await tarry.start(read))
        row = await reading.run(client.store, run.run_id)
        pages = [page async for page in reading.log(client.store, row)]
    assert [event.seq for page in pages for event in page] == [*range(row.length)]
    assert max(len(events.encode(page)) for page in pages) < 1.6 * SIZE


async def test_a_log_is_long_by_its_size_too(wf, worker, monkeypatch, caplog):
    monkeypatch.setattr(limits, "LOG_BYTES_WARNING", 3 * SIZE)

    @wf.step
    async def fetch() -> bytes:
        return DOCUMENT

    @wf.workflow
    async def read(count: int) -> None:
        for _ in range(count):
            await fetch()

    async with worker():
        with caplog.at_level(logging.WARNING, "tarry"):
            await result(await tarry.start(read, 2))
            await result(run := await tarry.start(read, 7))
    (warning,) = caplog.messages
    assert "log_is_long" in warning and run.run_id in warning and "bytes=9" in warning


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(values.map(encoding.encode) | st.binary(min_size=1).filter(lambda data: data[0] != 0xC1))
def test_any_bytes_come_out_of_their_envelope_as_they_went_in(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounds, "SHARED_VALUE_BYTES", 1)
        patch.setattr(bounds, "PIECE_BYTES", 40)
        _, sealed, pieces = envelope.Sealer(b"").seal(data) or (data, data, {})
    rows = {digest: envelope.piece_row("run", digest, 0, piece) for digest, piece in pieces.items()}
    assert envelope.opened(events.completed(sealed), rows).result == data


@pytest.mark.parametrize("count", [16, 1500])
async def test_a_large_member_of_a_wide_value_is_shared_too(wf, store, worker, count):
    drawn = random.Random(count)
    files = {f"{n}": drawn.randbytes(9000 if n % 2 else 3000) for n in range(count)}
    files["last"] = DOCUMENT

    @wf.step
    async def measure(data: dict[str, bytes] | list[bytes] | bytes) -> int:
        return len(data)

    @wf.workflow
    async def read(files: dict[str, bytes]) -> list[int]:
        return [await measure(each) for each in (files, files["last"], files["1"], files)]

    async with worker():
        assert await result(await tarry.start(read, files)) == [count + 1, SIZE, 9000, count + 1]
        assert await stored_bytes(store) < 1.05 * sum(map(len, files.values()))
