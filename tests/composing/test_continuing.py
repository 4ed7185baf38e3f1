import asyncio

import pytest

import tarry
from tarry.model import limits
from tests.support.composing import MISHAPS, Latch, Note, cancellation, failure, see_through
from tests.support.waiting import result, types, until, until_logged


@pytest.fixture
def collector(wf):
    @wf.workflow
    async def collector(seen: list[str]) -> list[str]:
        async with Note.wait("inbox") as hook:
            text = (await hook).text
            if text != "end":
                await tarry.continue_as_new([*seen, text])
        return seen

    return collector


async def test_payloads_sent_without_pause_arrive_once_and_in_order(worker, collector):
    texts = [str(n) for n in range(25)]
    async with worker():
        run = await tarry.start(collector, [])
        first = await tarry.get_hook_by_token("inbox", wait=10)
        hooks = [await Note(text).resume("inbox") for text in [*texts, "end"]]
        assert await result(run) == texts
        assert set(hooks) == {first}
        assert await types(run, "run") == ["run_created", "run_started", "run_completed"]


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_unread_payloads_survive_mishaps(store, worker, collector, mishap):
    async with tarry.connect(store):
        for text in ("a", "b", "end"):
            run = await Note(text).post("inbox", start=collector.bind([]))
        await see_through(mishap, worker, run)
        assert await result(run) == ["a", "b"]


async def test_resume_ids_and_carried_messages_hold_across_logs(worker, collector):
    async with worker():
        run = await tarry.start(collector, [])
        await Note("a").resume("inbox", resume_id="one", wait=10)
        message = await Note("b").message("inbox")
        await until_logged(run, "hook_carried")
        await Note("a").resume("inbox", resume_id="one")
        with pytest.raises(tarry.HookResumeConflictError):
            await Note("other").resume("inbox", resume_id="one")
        await tarry.deliver(message)
        await Note("end").resume("inbox")
        assert await result(run) == ["a", "b"]


async def test_only_explicit_tokens_carry_and_they_stay_claimed_until_waited_on(wf, worker):
    latch = Latch()

    @wf.step
    async def pause() -> None:
        await latch.hold()

    @wf.workflow
    async def flow(turn: int) -> str:
        if turn == 0:
            Note.wait(), Note.wait("kept"), Note.wait("disposed").dispose()
            await Note.wait("go")
        elif turn == 1:
            await pause()
        else:
            return (await Note.wait("kept")).text
        await tarry.continue_as_new(turn + 1)

    @wf.workflow
    async def rival() -> str:
        return (await Note.wait("kept").get_conflict()).run_id

    async with worker():
        run = await tarry.start(flow, 0)
        generated = (await until_logged(run, "hook_created", 4))[0].token
        await Note().resume("go")
        await latch.reached()
        for token in (generated, "disposed"):
            with pytest.raises(tarry.HookNotFoundError):
                await Note().resume(token)
        await Note("between").resume("kept")
        assert await result(await tarry.start(rival)) == run.run_id
        latch.open()
        assert await result(run) == "between"
        with pytest.raises(tarry.HookNotFoundError):
            await tarry.get_hook_by_token("go")


async def test_it_never_returns_and_unwinds_without_running_steps(wf, worker):
    ran = []

    @wf.step
    async def note(text: str) -> None:
        ran.append(text)

    @wf.workflow
    async def flow(first: bool) -> None:
        if first:
            try:
                await tarry.continue_as_new(first=False)
                await note("after")
            finally:
                await note("finally")
        await note("second")

    async with worker():
        await result(await tarry.start(flow, True))
    assert ran == ["second"]


async def test_streams_attributes_and_children_carry_on(wf, worker):
    @wf.step
    async def say(turn: int) -> None:
        await tarry.get_writable().write(turn)

    @wf.workflow
    async def child(token: str) -> str:
        return (await Note.wait(token)).text

    @wf.workflow
    async def flow(children: list[tarry.Run]) -> None:
        await say(len(children))
        if len(children) < 2:
            token = f"child{len(children)}"
            await tarry.set_attributes({token: "started"})
            await tarry.continue_as_new([*children, await tarry.start(child, token)])
        await tarry.set_attributes(first=await children[0].return_value())
        await Note.wait("stay")

    async with worker():
        run = await tarry.start(flow, [])
        await Note("done").resume("child0", wait=10)
        second = await tarry.get_hook_by_token("child1", wait=10)
        await tarry.get_hook_by_token("stay", wait=10)
        await run.cancel()
        await cancellation(tarry.get_run(second.run_id))
        assert [chunk async for chunk in run.readable()] == [0, 1, 2]
        assert await run.attributes() == {"child0": "started", "child1": "started", "first": "done"}


async def test_a_late_result_of_an_earlier_log_is_not_taken_for_a_new_one(wf, worker):
    latch, ended = Latch(), []

    @wf.step
    async def work(turn: int) -> int:
        await latch.hold()
        if turn:
            await until(lambda: ended)
        ended.append(tarry.get_step_metadata().step_id)
        return turn

    @wf.workflow
    async def flow(turn: int) -> int:
        task = asyncio.create_task(work(turn))
        if turn == 0:
            await Note.wait("go")
            await tarry.continue_as_new(1)
        return await task

    async with worker():
        run = await tarry.start(flow, 0)
        await latch.reached()
        await Note().resume("go")
        await latch.reached(2)
        latch.open()
        assert await result(run) == 1
    assert len(set(ended)) == 2


async def test_each_log_has_its_own_room_and_random_numbers(wf, worker, monkeypatch):
    monkeypatch.setattr(limits, "LOG_EVENTS", 8)

    @wf.step
    async def work() -> None: ...

    @wf.workflow
    async def flow(seen: list[str]) -> list[str]:
        await work()
        if len(seen) < 6:
            await tarry.continue_as_new([*seen, str(tarry.uuid4())])
        return seen

    async with worker():
        assert len(set(await result(await tarry.start(flow, [])))) == 6


async def test_bad_arguments_are_refused_in_the_body(wf, worker):
    @wf.workflow
    async def flow(count: int) -> None:
        await tarry.continue_as_new("many")

    async with worker():
        error = (await failure(await tarry.start(flow, 1))).error
    assert isinstance(error, tarry.TypeValidationError)
    assert "count" in str(error)
