"""Ending a hook without losing a payload, and answering a sender."""

import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tarry.model.commands import DisposeHook, Reply
from tests.hooks.support import FAULTS, Note, Tap, carries, life, owner, received, started, texts
from tests.support.waiting import result, until, until_logged


async def test_close_returns_all_that_was_accepted_and_not_taken(wf, worker, store, warned):
    @wf.step
    async def look() -> str:
        return await owner("a")

    @wf.workflow
    async def flow() -> list:
        async with Note.wait("a") as hook:
            await Note.wait("go")
            taken, rest = await hook, await hook.close()
            return [taken.text, texts(rest), await look(), await hook.close()]

    async with worker() as running, tarry.connect(store):
        run = await started(flow, hooks=2)
        async with Tap(running).catch(carries(DisposeHook), "hold") as disposal:
            for text, token in [("taken", "a"), ("buffered", "a"), ("", "go")]:
                await Note(text).resume(token)
            await disposal.reached.wait()
            await Note("late").resume("a")
        assert await result(run) == ["taken", ["buffered", "late"], "ended", []]
        assert (await life(run))[-3:] == ["received a", "disposed a", "completed"]
    assert warned("payloads_not_taken") == []


@pytest.mark.parametrize("fault", FAULTS)
async def test_close_loses_nothing_to_a_failed_commit(wf, worker, fault):
    @wf.workflow
    async def flow() -> list[str]:
        return texts(await Note.wait("a").close())

    async with worker() as running:
        for text in "xy":
            await Note(text).post("a")
        catch = Tap(running).catch(carries(DisposeHook), fault)
        assert await result(await tarry.start(flow)) == ["x", "y"]
        assert catch.times == 0


async def test_closing_a_hook_in_conflict_returns_nothing(wf, worker, collect):
    @wf.workflow
    async def flow() -> list[Note]:
        return await Note.wait("a").close()

    async with worker():
        first = await started(collect, "a")
        assert await result(await tarry.start(flow)) == []
        assert await owner("a") == first.run_id


@pytest.fixture
def counter(wf):
    @wf.workflow
    async def counter() -> None:
        async with Note.wait("a") as hook:
            count = 0
            async for note in hook:
                if note.text == "stop":
                    return
                count += 1
                hook.reply(note, {"text": note.text, "count": count})
                hook.reply(note, "only the first reply counts")

    return counter


@dataclass
class Counted:
    text: str
    count: int


async def test_each_asker_gets_its_own_answer(worker, store, counter):
    async with worker():
        await started(counter)
        await Note("nobody asks").resume("a")
        assert await Note("x").ask("a") == {"text": "x", "count": 2}
        async with tarry.connect(store):
            asks = [Note("equal").ask("a", type=Counted, timeout=20) for _ in range(3)]
            assert await asyncio.gather(*asks) == [Counted("equal", n) for n in (3, 4, 5)]
            with pytest.raises(tarry.TypeValidationError, match="the reply"):
                await Note().ask("a", type=int)
            with pytest.raises(tarry.HookNotFoundError):
                await Note().ask("b")


async def test_a_repeated_id_gets_the_same_answer_for_good(worker, store, counter):
    first = {"text": "x", "count": 1}
    async with worker():
        run = await started(counter)
        asks = [Note("x").ask("a", resume_id="id") for _ in range(2)]
        assert await asyncio.gather(*asks) == [first] * 2
        with pytest.raises(tarry.HookResumeConflictError):
            await Note("y").ask("a", resume_id="id")
        await Note("stop").resume("a")
        await result(run)
        await started(counter)
    async with tarry.connect(store):
        assert await Note("x").ask("a", resume_id="id") == first
        assert len(await received(run)) == 2


async def test_an_ask_that_times_out_is_still_delivered_and_can_be_taken_up(worker, store, counter):
    async with worker():
        await started(counter)
    async with tarry.connect(store):
        with pytest.raises(TimeoutError):
            await Note("x").ask("a", timeout="10ms", resume_id="id")
    async with worker():
        assert await Note("y").ask("a") == {"text": "y", "count": 2}
        assert await Note("x").ask("a", resume_id="id") == {"text": "x", "count": 1}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_reply_is_written_once_through_a_failed_commit(worker, counter, fault):
    async with worker() as running:
        run = await started(counter)
        running.store.backend.doorbell.poll_seconds = 0.05  # a lost answer rings no doorbell
        Tap(running).catch(carries(Reply), fault)
        assert await Note("x").ask("a") == {"text": "x", "count": 1}
        await Note("stop").resume("a")
        await result(run)
        assert (await life(run)).count("replied a") == 1


async def test_replies_may_come_late_out_of_order_and_as_the_run_ends(wf, worker):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a") as hook:
            first, second = await hook, await hook
            hook.reply(second, None)
            await tarry.sleep("1ms")
            hook.reply(first, b"first")

    async with worker():
        await started(flow)
        assert await asyncio.gather(Note().ask("a"), Note().ask("a")) == [b"first", None]


async def test_the_asker_is_told_when_the_hook_goes_without_an_answer(wf, worker):
    @wf.workflow
    async def flow(token: str) -> None:
        hook = Note.wait(token)
        await hook
        if token == "dispose":
            hook.dispose()
        if token == "raise":
            raise KeyError(token)
        if token != "return":
            await tarry.sleep("1h")

    async with worker():
        for token in ("dispose", "return", "raise", "terminate"):
            run = await started(flow, token)
            asking = asyncio.create_task(Note().ask(token, timeout=20, resume_id="id"))
            if token == "terminate":
                await until_logged(run, "hook_received")
                await run.terminate()
            for ask in (asking, Note().ask(token, resume_id="id")):
                with pytest.raises(tarry.HookDisposedError):
                    await ask


async def test_asks_that_close_returns_can_be_answered_until_the_run_ends(wf, worker, busy):
    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("a")
        await Note.wait("go")
        answered, _ = await hook.close()
        await busy.step()
        hook.reply(answered, "after the close")

    async with worker():
        run = await started(flow, hooks=2)
        asks = [asyncio.create_task(Note().ask("a", resume_id=each)) for each in "xy"]
        await until_logged(run, "hook_received", 2)
        await Note().resume("go")
        await busy.begun()
        with pytest.raises(TimeoutError):
            await Note().ask("a", timeout="10ms", resume_id="x")
        busy.finish()
        await until(lambda: all(ask.done() for ask in asks))
        assert asks[0].result() == "after the close"
        assert isinstance(asks[1].exception(), tarry.HookDisposedError)


@dataclass
class Picky(tarry.BaseHook):
    text: str = ""

    def __post_init__(self):
        if self.text:
            raise ValueError("No schema says this.")


@pytest.mark.parametrize("when", ["carried over", "at close"])
async def test_an_ask_is_told_of_a_payload_that_is_skipped_late(wf, worker, store, when):
    @wf.workflow
    async def goes_on(is_first: bool) -> None:
        if is_first:
            await Picky.wait("picky").get_conflict()
            await tarry.continue_as_new(False)
        await Picky.wait("go")
        await Picky.wait("picky")

    @wf.workflow
    async def closes() -> None:
        hook = Picky.wait("picky")
        await Picky.wait("go")
        await hook.close()
        await Picky.wait("never")

    async with worker() as one:
        run = await (tarry.start(goes_on, True) if when == "carried over" else tarry.start(closes))
        await tarry.get_hook_by_token("go", wait=20)
        async with tarry.connect(store) as other:
            if when == "carried over":
                asking = asyncio.ensure_future(Note("bad").ask("picky", timeout=20))
                await until_logged(run, "hook_received")
                await Picky().resume("go")
            else:
                async with Tap(one).catch(carries(DisposeHook), "hold") as disposal:
                    await Picky().resume("go")
                    await disposal.reached.wait()
                    asking = asyncio.ensure_future(Note("bad").ask("picky", timeout=20))
                    await until(lambda: other.store.commits == 2)
            with pytest.raises(tarry.TypeValidationError, match="skipped"):
                await asking


async def test_ask_waits_for_its_hook(wf, worker):
    @wf.workflow
    async def flow() -> None:
        await Note.wait("go")
        hook = Note.wait("a")
        hook.reply(note := await hook, note.text * 2)

    async with worker():
        await started(flow)
        with pytest.raises(tarry.HookNotFoundError):
            await Note("x").ask("a", wait="20ms")
        asking = asyncio.ensure_future(Note("x").ask("a", wait=20))
        await Note().resume("go")
        assert await asking == "xx"


async def test_askers_start_one_run_between_them(wf, worker):
    @wf.workflow
    async def counter(token: str) -> None:
        await tarry.sleep("10ms")
        count = 0
        async for note in (hook := Note.wait(token)):
            hook.reply(note, count := count + 1)

    def ask(name):
        return Note().ask("c", timeout=20, resume_id=name, start=counter.bind("c"))

    async with worker():
        counts = await asyncio.gather(*map(ask, "abcde"))
        assert sorted(counts) == [1, 2, 3, 4, 5]
        assert await ask("a") == counts[0]
        assert len([info async for info in tarry.list_runs()]) == 1


async def test_an_asker_is_told_if_the_run_that_it_started_never_claims_the_token(wf, worker):
    @wf.workflow
    async def forgetful() -> None:
        await tarry.sleep("10ms")

    async with worker():
        with pytest.raises(tarry.HookDisposedError):
            await Note().ask("c", timeout=20, start=forgetful.bind())
