"""A stream holds each step's chunks once, however often the step is tried."""

import asyncio
import random

import pytest

import tarry
from tarry.model import bounds
from tests.support.composing import Latch, Note, failure
from tests.support.databases import query
from tests.support.waiting import result, until_logged

CLOSE, CHECKPOINT = ".", "!"


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr(bounds, "STREAM_PAGE_CHUNKS", 3)
    monkeypatch.setattr(bounds, "STREAM_BUFFER_CHUNKS", 5)


class Speech:
    """Each attempt writes its text's letters. All but the last then wait for a turn, and fail."""

    def __init__(self, wf):
        self.said, self.turns = asyncio.Queue(), asyncio.Queue()

        @wf.step(backoff=0, max_retries=None)
        async def say(texts: list[str]) -> None:
            attempt, out = tarry.get_step_metadata().attempt, tarry.get_writable()
            for letter in texts[attempt - 1]:
                if letter == CHECKPOINT:
                    tarry.heartbeat(attempt)
                else:
                    await (out.close() if letter == CLOSE else out.write(letter))
            if attempt < len(texts):
                await out.drain()
                self.said.put_nowait(None)
                await self.turns.get()
                raise OSError

        @wf.workflow
        async def flow(texts: list[str]) -> None:
            await say(texts)
            await Note.wait()

        self.flow, self.say = flow, say

    async def to_the_end(self, run, turns=1):
        for _ in range(turns):
            self.turns.put_nowait(None)
        await until_logged(run, "step_completed")
        state = await run.stream_info()
        await run.terminate()
        return state


async def text(reader):
    async with asyncio.timeout(20):
        return "".join([each async for each in reader])


@pytest.mark.parametrize(
    ("first", "second", "stands", "keep"),
    [
        ("abcdefgh", "abcdefgh", "abcdefgh", None),
        ("abc", "abcdefgh", "abcdefgh", None),
        ("abcdefgh", "abcdeXgh", "abcdeXgh", 5),
        ("abcdefgh", "abcd", "abcd", 4),
        ("abc", "", "", 0),
        ("abc.", "abc.", "abc.", None),
        ("abc.", "abc", "abc", None),
        ("abc.", "abcd.", "abcd.", None),
        ("abc.", "ab.", "ab.", 2),
        (".", "a", "a", None),
        ("abcde!fg", "fgh", "abcdefgh", None),
        ("abcde!fg", "X", "abcdeX", 5),
        ("ab.!", "", "ab.", None),
    ],
)
async def test_a_retry_withdraws_from_its_first_difference(wf, store, first, second, stands, keep):
    speech = Speech(wf)
    async with tarry.Worker(wf, store):
        run = await tarry.start(speech.flow, [first, second])
        await speech.said.get()
        reader = run.readable()
        had = [await anext(reader) for letter in first if letter.isalpha()]
        returning = run.readable(cursor=reader.cursor, start_index=0)
        state, chunks = await speech.to_the_end(run), stands.rstrip(CLOSE)
        assert (state.tail_index, state.done) == (len(chunks) - 1, stands.endswith(CLOSE))
        for index in (0, 1, 4, 20, -1, -20):
            assert await text(run.readable(start_index=index)) == chunks[index:]
        for each in (reader, returning):
            if keep is not None:
                with pytest.raises(tarry.StreamRewoundError) as rewound:
                    await anext(each)
                assert rewound.value.keep == keep
            again = run.readable(cursor=f" {each.cursor}\n")
            assert "".join(had[:keep]) + await text(each) == chunks
            assert "".join(had[:keep]) + await text(again) == chunks


async def test_a_reader_gets_no_more_of_the_page_that_it_has_in_hand(wf, store):
    speech = Speech(wf)
    async with tarry.Worker(wf, store):
        run = await tarry.start(speech.flow, ["abc", "aX"])
        await speech.said.get()
        behind, within = run.readable(), run.readable()
        assert [await anext(behind), await anext(within), await anext(within)] == [*"aab"]
        await speech.to_the_end(run)
        assert await text(behind) == "X"
        with pytest.raises(tarry.StreamRewoundError):
            await anext(within)


@pytest.mark.parametrize("seed", range(4))
async def test_readers_that_come_and_go_end_with_each_steps_last_chunks(wf, store, seed):
    speech, chance = Speech(wf), random.Random(seed)

    @wf.workflow
    async def both(scripts: list[list[str]]) -> None:
        await asyncio.gather(*map(speech.say, scripts))

    def script(letters):
        return ["".join(chance.choices(letters, (9, 1), k=chance.randrange(12))) for _ in range(6)]

    async def follow(comes_back):
        reader, had = run.readable(), []
        while True:
            try:
                if (chunk := await anext(reader, None)) is None:
                    return "".join(had)
                had.append(chunk)
            except tarry.StreamRewoundError as rewound:
                assert rewound.keep < len(had)
                del had[rewound.keep :]
            reader = run.readable(cursor=reader.cursor) if comes_back else reader

    async with tarry.Worker(wf, store), asyncio.timeout(30):
        run = await tarry.start(both, scripts := [script("ab"), script("XY")])
        following = asyncio.gather(follow(False), follow(True), run.readable().whole())
        for _ in range(10):
            await speech.said.get()
            speech.turns.put_nowait(None)
        await result(run)
        whole = await text(run.readable())
        assert ["".join(each) for each in await following] == [whole] * 3
    by_step = ["".join(filter(kind, whole)) for kind in (str.islower, str.isupper)]
    assert by_step == [each[-1] for each in scripts]


async def test_chunks_of_format_1_stand(wf, store):
    speech = Speech(wf)
    async with tarry.Worker(wf, store):
        run = await tarry.start(speech.flow, ["ab", "c"])
        await speech.said.get()
        await query(store, "UPDATE tarry.chunks SET step_id = ''")
        await speech.to_the_end(run)
        assert await text(run.readable()) == "abc"


async def test_a_retried_run_and_a_crash_repeat_no_chunk(wf, worker):
    latch, endings = Latch(), [tarry.FatalError("no"), None]

    @wf.step
    async def write() -> None:
        async with tarry.get_writable(reentrant_ctx_on_err=False) as out:
            await out.write("a")
            await out.write(str(tarry.get_step_metadata().attempt))
            await out.drain()
            await latch.hold()
            if error := endings.pop(0):
                raise error

    @wf.workflow
    async def flow() -> None:
        await write()

    async with worker() as first:
        run = await tarry.start(flow)
        await latch.reached()
        await first.supervisor.abort()
    latch.open()
    async with worker():
        await failure(run)
        await run.retry()
        await result(run)
        assert await text(run.readable()) == "a3"


async def test_a_cursor_is_of_one_stream(store):
    async with tarry.connect(store):
        run = tarry.get_run("one")
        cursor = run.readable().cursor
        for other in (
            tarry.get_run("two").readable,
            lambda **kw: run.readable(namespace="x", **kw),
        ):
            with pytest.raises(tarry.UsageError, match="cursor"):
                other(cursor=cursor)
        for bad in ("17", f"{cursor}x", 3, f"{cursor}{'9' * 30}"):
            with pytest.raises(tarry.UsageError, match="cursor"):
                run.readable(cursor=bad)
        assert run.readable(cursor="", start_index=2).cursor != cursor
