import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

import pytest

import tarry
import tarry.testing
from tarry.client import checking
from tarry.model import bounds
from tarry.store import pruning, reading
from tarry.store.rules.rewind import Rewind
from tests.support.composing import Latch, Note, cancellation, disturb, failure, listed
from tests.support.deploys import parked, release, seq_of, texts, until_unowned
from tests.support.waiting import result, types, until, until_logged, until_status


@dataclass
class Count(tarry.BaseHook):
    number: int


@dataclass
class Word(tarry.BaseHook):
    text: str


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(wf, ran):
    @wf.step(max_retries=0)
    async def work(label: str) -> str:
        ran.append((label, tarry.get_step_metadata().step_id))
        return label

    return work


def labels(ran):
    return [label for label, _ in ran]


async def test_steps_from_the_event_on_need_force_and_run_again_under_new_ids(
    wf, worker, work, ran
):
    @wf.workflow
    async def flow() -> list[str]:
        return [await work("a"), await work("b"), await work("c")]

    async with worker() as one:
        run = await tarry.start(flow)
        await result(run)
        seq, before = await seq_of(run, "step_started", 1), await run.events()
        with pytest.raises(tarry.EntityConflictError, match=f"event {seq} .step_started"):
            await run.rewind(seq)
        assert await run.events() == before
        disturb(one, Rewind, ["lose"])
        await run.rewind(seq, force=True)
        assert await result(run) == ["a", "b", "c"]
        after = await run.events()
    assert labels(ran) == ["a", "b", "c", "b", "c"] and len({*ran}) == 5
    assert (after[1:seq], after[seq].type, after[seq].to) == (before[1:seq], "run_rewound", seq)


async def test_a_run_can_be_rewound_to_any_event_again_and_again(wf, worker, work, tmp_path):
    @wf.workflow
    async def child(text: str) -> str:
        return text

    @wf.workflow
    async def flow() -> list[str]:
        seen, napping = [], asyncio.ensure_future(tarry.sleep(0.001))
        for _ in range(2):
            async with Note.wait("t") as hook:
                seen.append(await work((await hook).text))
        await tarry.set_attributes(seen="all")
        await napping
        return [*seen, await (await tarry.start(child, "child")).return_value()]

    large = "x" * 2 * bounds.SHARED_VALUE_BYTES
    async with worker() as one:
        run = await tarry.start(flow)
        await Note(large).resume("t", wait=20)
        await until_logged(run, "hook_created", 2)
        await Note("two").resume("t", "second")
        await result(run)
        for seq in [*reversed(range(len(await run.events()))), *range(12)]:
            await run.rewind(seq, force=True)
            assert await result(run) == [large, "two", "child"], seq
        await Note("two").resume("t", "second")
        exported = await checking.export(one.store, await reading.run(one.store, run.run_id))
    (tmp_path / "run.json").write_text(json.dumps(exported))
    await tarry.testing.replay(wf, tmp_path / "run.json")


async def test_a_run_that_the_bad_build_began_is_rescued_with_its_payloads(deploy, work, ran):
    async def good():
        await work("fee")
        return await texts(4)

    async def bad():
        hook = Note.wait("t")
        await work("audit")
        return [(await hook).text for _ in range(9)]

    run = await parked(deploy, release(bad), build="v2")
    async with deploy(release(bad), "v2"):
        await Note("logged").resume("t")
        await until_logged(run, "hook_received")
    old = release(good)
    async with deploy(old, "v1"):
        await Note("in the inbox").resume("t")
        await until_status(run, "stalled")
    await run.rewind((await run.info()).error.seq, force=True)
    assert await Note("posted").post("t", start=old.workflows["flow"].bind()) == run
    async with deploy(old, "v1"):
        await Note("resumed").resume("t", wait=20)
        assert await result(run) == ["logged", "in the inbox", "posted", "resumed"]
    assert (labels(ran), len(await listed())) == (["audit", "fee"], 1)


async def test_later_payloads_come_again_without_force_and_in_their_place_among_timers(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        hook, seen = Note.wait("t"), []
        with suppress(TimeoutError):
            async with asyncio.timeout(0.2):
                async for note in hook:
                    seen.append(note.text)
        return [*seen, "timeout", (await hook).text]

    async with worker():
        await Note("early").post("t")
        run = await tarry.start(flow)
        await until_logged(run, "wait_completed")
        await Note("late").resume("t")
        assert await result(run) == ["early", "timeout", "late"]
        await run.rewind(await seq_of(run, "hook_received"))
        assert await result(run) == ["early", "timeout", "late"]


async def test_each_payload_finds_the_next_hook_whose_class_it_fits(wf, worker):
    @wf.workflow
    async def flow(round: int = 0, seen: tuple = ()) -> tuple:
        async with Word.wait("t") as notes:
            seen += ((await notes).text,)
        if wf.continues and round == 0:
            await tarry.continue_as_new(1, seen)
        async with Count.wait("t") as counts:
            seen += ((await counts).number,)
        rest = Note.wait("t")
        return (*seen, *(note.text for note in await rest.close()))

    wf.continues = False
    async with worker():
        run = await tarry.start(flow)
        await Note("one").resume("t", wait=20)
        await until_logged(run, "hook_created", 2)
        await Count(2).resume("t")
        assert await result(run) == ("one", 2)
        wf.continues = True
        await run.rewind(0)
        await until(lambda: has_continued(run))
        await Note("three").resume("t", wait=20)
        assert await result(run) == ("one", "three", 2)


async def has_continued(run):
    return (await run.events())[0].log == 2


async def test_a_webhook_keeps_its_url_and_its_requests(deploy, work):
    async def good():
        hook = tarry.webhook()
        await work(hook.token)
        return [(await hook).body for _ in range(2)]

    async def bad():
        await work("audit")
        return await good()

    async with deploy(wf := release(bad), "v2"):
        run = await tarry.start(wf.workflows["flow"])
        (created,) = await until_logged(run, "hook_created")
        await tarry.WebhookRequest(body=b"one").resume(created.token)
        await until_logged(run, "step_completed", 2)
    await run.pause()
    async with deploy(release(good), "v1"):
        for _ in range(2):
            await run.rewind(2, force=True)
            await until_logged(run, "step_completed")
            await run.pause()
        await run.unpause()
        await tarry.WebhookRequest(body=b"two").resume(created.token)
        assert await result(run) == [b"one", b"two"]


async def test_the_result_of_a_step_that_was_under_way_stands_unless_it_is_named(
    wf, worker, work, ran
):
    latch = Latch()

    @wf.step(max_retries=0)
    async def slow() -> int:
        await latch.hold()
        return latch.arrivals

    @wf.workflow
    async def flow() -> list:
        return await asyncio.gather(slow(), texts(1))

    async with worker():
        run = await tarry.start(flow)
        await Note("one").resume("t", wait=20)
        await until_logged(run, "hook_disposed")
        latch.open()
        await result(run)
        await run.rewind(await seq_of(run, "hook_received"))
        assert await result(run) == [1, ["one"]]
        with pytest.raises(tarry.EntityConflictError, match="force"):
            await run.rewind(await seq_of(run, "step_completed"))
        await run.rewind(await seq_of(run, "step_completed"), force=True)
        assert await result(run) == [2, ["one"]]


async def test_later_children_are_cancelled_and_start_anew_even_under_a_key(wf, worker):
    @wf.workflow
    async def child(token: str) -> list[str]:
        return await texts(1, token)

    @wf.workflow
    async def flow() -> list:
        early = await tarry.start(child, "early")
        late = await tarry.start(child.with_options(key="k", detached=True), "late")
        return [await early.return_value(), await late.return_value()]

    async with worker() as one:
        run = await tarry.start(flow)
        first = tarry.get_run((await tarry.get_hook_by_token("late", wait=20)).run_id)
        await until_logged(run, "run_awaited")
        await run.pause()
        await first.pause()
        seq = await seq_of(run, "child_started", 1)
        with pytest.raises(tarry.EntityConflictError, match="child_started"):
            await run.rewind(seq)
        await run.rewind(seq, force=True)
        await cancellation(first)
        for token in ("early", "late"):
            await Note(token).resume(token, wait=20)
        assert await result(run) == [["early"], ["late"]]
        with pytest.raises(tarry.EntityConflictError, match=r"key .* new owner"):
            await first.rewind(0)
        await run.rewind(len(await run.events()) - 1)
        await result(run)
        ended_at = (await reading.run(one.store, first.run_id)).ended_at
        await one.store.call(pruning.Prune([first.run_id], ended_at + 1))
        assert (len(await listed(parent=run)), len(await listed(key="k"))) == (2, 1)


async def test_sends_and_replies_need_force_and_an_answer_that_was_given_stands(wf, worker):
    answers = iter("abcdefgh")

    @wf.step
    async def think() -> str:
        return next(answers)

    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("t")
        question = await hook
        hook.reply(question, await think())
        await tarry.sleep(0.001)
        await Note().post("elsewhere")

    async with worker():
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("t", wait=20)
        assert await Note().ask("t", resume_id="q") == "a"
        await result(run)
        for event_type in ("hook_replied", "resume_sent"):
            with pytest.raises(tarry.EntityConflictError, match=event_type):
                await run.rewind(await seq_of(run, event_type))
        await run.rewind(2, force=True)
        await result(run)
        assert await Note().ask("t", resume_id="q") == "a"


async def test_it_is_refused_for_a_run_that_goes_on_a_taken_token_or_no_such_event(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        return await texts(1)

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        with pytest.raises(tarry.EntityConflictError, match="Pause it first"):
            await run.rewind(2)
        await Note().resume("t")
        await result(run)
        for seq in (-1, 99, "2", None, True):
            with pytest.raises(tarry.UsageError, match="has no event"):
                await run.rewind(seq)
        successor = await tarry.start(flow)
        await until_logged(successor, "hook_created")
        for seq in (2, 3):
            with pytest.raises(tarry.EntityConflictError, match=successor.run_id):
                await run.rewind(seq, force=True)
        assert await run.status() == "completed"


async def test_a_cancel_stands_unless_the_run_has_ended_of_it(wf, worker, work, store):
    @wf.workflow
    async def flow() -> list[str]:
        try:
            return await texts(1)
        except asyncio.CancelledError:
            await Note.wait("cleaned")
            raise

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await run.cancel()
        await tarry.get_hook_by_token("cleaned", wait=20)
        await run.pause()
        await until_unowned(store, run)
        await run.rewind(2)
        await Note().resume("cleaned", wait=20)
        await cancellation(run)
        await run.rewind(2)
        await Note("after all").resume("t", wait=20)
        assert await result(run) == ["after all"]


async def test_a_step_that_runs_again_may_write_to_the_stream_that_it_closed(wf, worker):
    @wf.step
    async def speak() -> None:
        async with tarry.get_writable() as writable:
            await writable.write("hello")

    @wf.workflow
    async def flow() -> None:
        await speak()

    async with worker():
        run = await tarry.start(flow)
        await result(run)
        await run.rewind(2, force=True)
        await result(run)
        assert await types(run, "step_") == ["step_started", "step_completed"]


async def test_a_rewound_run_that_fails_is_retried_with_its_payloads(wf, worker, work, ran):
    @wf.step(max_retries=0)
    async def fragile() -> None:
        ran.append(None)
        if len(ran) == 2:
            raise ConnectionError

    @wf.workflow
    async def flow() -> list[str]:
        await fragile()
        return await texts(2)

    async with worker():
        run = await tarry.start(flow)
        for text in "ab":
            await Note(text).resume("t", wait=20)
        await result(run)
        await run.rewind(2, force=True)
        await failure(run)
        assert (await run.events())[-1].untaken == 2
        await run.retry()
        assert await result(run) == ["a", "b"]


async def test_close_gives_again_what_it_gave_and_a_new_post_stays_behind(wf, worker):
    @wf.workflow
    async def flow() -> list[list[str]]:
        batches = []
        for _ in range(2):
            hook = Note.wait("t")
            batches.append([note.text for note in (await hook, *await hook.close())])
        return batches

    async with worker():
        for text in "abc":
            await Note(text).post("t")
        run = await tarry.start(flow)
        await until_logged(run, "hook_created", 2)
        await run.pause()
        await run.rewind(2)
        await until_logged(run, "hook_created", 2)
        await Note("d").post("t")
        assert await result(run) == [["a", "b", "c"], ["d"]]
        assert (await run.events())[-1].untaken == 0


async def test_a_post_that_comes_while_the_body_catches_up_is_not_dropped(wf, worker, store):
    @wf.workflow
    async def flow() -> list[str]:
        return [text for _ in range(3) for text in await texts(1)]

    async with tarry.connect(store):
        async with worker():
            run = await tarry.start(flow)
            for count, text in enumerate("ab", 1):
                await Note(text).post("t")
                await until_logged(run, "hook_created", count + 1)
        await run.pause()
        await run.rewind(2)
        await Note("c").post("t")
        async with worker():
            assert await result(run) == ["a", "b", "c"]


async def test_an_ask_that_is_waiting_gets_its_reply(wf, worker):
    @wf.workflow
    async def flow() -> None:
        await tarry.sleep(0.05)
        hook = Note.wait("t")
        hook.reply(await hook, "answered")

    async with worker() as one:
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await run.pause()
        asking = asyncio.ensure_future(Note().ask("t"))
        await until(lambda: one.store.read("mail_of_run", run_id=run.run_id, limit=1))
        await run.rewind(2)
        assert await asking == "answered"


async def test_a_step_that_may_still_be_running_needs_force(wf, worker):
    latch = Latch()

    @wf.step
    async def slow() -> None:
        await latch.hold()

    @wf.workflow
    async def flow() -> None:
        await slow()

    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await run.terminate()
        with pytest.raises(tarry.EntityConflictError, match="may still be running"):
            await run.rewind(await seq_of(run, "run_cancelled"))


async def test_the_run_waits_for_a_cancelled_child_to_free_its_token(wf, worker):
    latch = Latch()

    @wf.step
    async def slow() -> None:
        await latch.hold()

    @wf.workflow
    async def child() -> str:
        hook = Note.wait("t")
        await slow()
        return (await hook).text

    @wf.workflow
    async def flow() -> str:
        return await (await tarry.start(child)).return_value()

    async with worker():
        run = await tarry.start(flow)
        await latch.reached()
        await run.pause()
        await run.rewind(2, force=True)
        assert await run.status() == "paused"
        latch.open()
        await latch.reached(2)
        await Note("for the new child").resume("t")
        assert await result(run) == "for the new child"
