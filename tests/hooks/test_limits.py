"""The limits on tokens, resume ids and payloads that wait to be taken."""

import pytest

import tarry
from tarry.model import limits
from tests.hooks.support import Note, life, outcome, received, started
from tests.support.waiting import result, until_logged

BAD_NAMES = {"": "0 bytes", "é" * 513: "1,026 bytes.*1,024", "a\0b": "NUL", "\ud800": "UTF-8"}


async def test_any_text_up_to_the_limit_is_a_token_and_an_id_of_its_own(wf, worker):
    names = ["é" * 512, "a", "A", "a ", "a\n", "'; --", "%", "e\u0301", "é", "😀", "\\x00"]

    @wf.workflow
    async def flow() -> list[str]:
        return [(await hook).text for hook in [Note.wait(name) for name in names]]

    async with worker():
        run = await started(flow, hooks=len(names))
        for name in reversed(names):
            await Note(name).resume(name, name)
        assert await result(run) == names


async def test_a_bad_token_or_id_is_refused_with_its_cause(wf, worker, store, collect):
    @wf.workflow
    async def flow(place: int) -> None:
        Note.wait(list(BAD_NAMES)[place])

    async with worker():
        await started(collect, "a")
        for place in range(len(BAD_NAMES)):
            run = await tarry.start(flow, place)
            assert isinstance(await outcome(run), tarry.LimitError)
            assert await life(run) == ["failed"]
        async with tarry.connect(store) as sender:
            for name, cause in BAD_NAMES.items():
                for send in (Note().resume, Note().post, Note().message, Note().ask):
                    with pytest.raises(tarry.LimitError, match=f"token.*{cause}"):
                        await send(name)
                    with pytest.raises(tarry.LimitError, match=f"resume id.*{cause}"):
                        await send("a", resume_id=name)
            with pytest.raises(tarry.UsageError, match="must be a str"):
                await Note().resume(17)
            assert sender.store.commits == 0


@pytest.fixture(params=[("UNTAKEN_PAYLOADS", 3), ("UNTAKEN_BYTES", 3900)], ids=["count", "bytes"])
def room_for_three(request, monkeypatch):
    monkeypatch.setattr(limits, *request.param)
    return Note("x" * 1000), f"{request.param[1]:,} "


async def test_a_runs_untaken_payloads_are_limited_until_it_takes_them(
    wf, worker, store, busy, room_for_three
):
    note, limit = room_for_three

    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("a")
        await busy.step()
        await Note.wait("b").get_conflict()
        async for _ in hook:
            pass

    async def is_full():
        with pytest.raises(tarry.LimitError, match=f"^4 payloads.*limit is.*{limit}"):
            await note.resume("a", "fourth")
        await note.resume("a", "0")

    async with worker():
        run = await tarry.start(flow)
        await busy.begun()
    async with tarry.connect(store):
        for n in range(3):
            await note.resume("a", str(n))
        await is_full()
    async with worker():
        await until_logged(run, "hook_received", 3)
        await is_full()
        busy.finish()
        await until_logged(run, "hook_created", 2)
    async with worker():
        await note.resume("a", "fourth")
        await until_logged(run, "hook_received", 4)
        assert [each.resume_id for each in await received(run)] == ["0", "1", "2", "fourth"]


async def test_a_tokens_held_payloads_are_limited(worker, collect, room_for_three):
    note, limit = room_for_three
    async with worker():
        for n in range(3):
            await note.post("a", str(n))
        with pytest.raises(tarry.LimitError, match=f"^4 payloads.*limit is.*{limit}"):
            await note.post("a", start=collect.bind("a"))
        await note.post("a", "0")
        assert [info async for info in tarry.list_runs()] == []
        assert await result(await tarry.start(collect, "a", 3)) == [note.text] * 3
        await note.post("a")
