"""Token actors in a real worker."""

import asyncio
from contextlib import AsyncExitStack

import pytest

import tarry
from tarry.model import bounds
from tests.hooks.support import Note, started
from tests.support.tokens import tokens_in
from tests.support.waiting import result


async def test_no_token_operation_reaches_the_store_past_its_actor(wf, worker):
    @wf.workflow
    async def listener() -> None:
        async with Note.wait("a") as hook:
            hook.reply(await hook, "answer")
            for _ in range(3):
                await hook
        await Note.wait("b")
        Note.wait("live at the end")

    @wf.workflow
    async def sender() -> None:
        await Note().resume("a")

    async with worker() as one:
        submit, seen = one.store.submit, []

        def spy(request, callback):
            for token in tokens_in(request):
                seen.append((token, request in one.tokens.by_token.get(token, ())))
            submit(request, callback)

        one.store.submit = spy
        run = await started(listener)
        await Note().ask("a")
        await tarry.deliver(await Note().message("a"))
        await result(await tarry.start(sender))
        await Note().post("b")
        await Note().resume("a")
        await result(run)
    assert {is_enrolled for _, is_enrolled in seen} == {True}
    assert [token for token, _ in seen].count("a") == 6  # a create, four sends and a dispose
    assert {token for token, _ in seen} == {"a", "b", "live at the end"}


@pytest.mark.parametrize("batch", [3, 1000])
@pytest.mark.parametrize("hook_is", ["here", "elsewhere"])
async def test_early_sends_keep_their_order_whenever_the_hook_appears(
    wf, store, monkeypatch, hook_is, batch
):
    @wf.workflow
    async def collect(token: str) -> list[int]:
        async with Note.wait(token) as hook:
            return [int((await hook).text) for _ in range(30)]

    async def send_all(token, start_at):
        sends = []
        for n in range(30):
            if n == start_at:
                starting = asyncio.create_task(tarry.start(collect, token))
            sends.append(asyncio.create_task(Note(str(n)).resume(token, wait=20)))
            await asyncio.sleep(0.0002 * (n % 2))
        await asyncio.gather(*sends)
        return await result(await starting)

    monkeypatch.setattr(bounds, "BATCH_REQUESTS", batch)
    async with tarry.Worker(wf if hook_is == "here" else [], store), AsyncExitStack() as stack:
        if hook_is == "elsewhere":
            await stack.enter_async_context(tarry.Worker(wf, store))
            await stack.enter_async_context(tarry.connect(store))
        for start_at in range(0, 30, 3):
            assert await send_all(f"t{start_at}", start_at) == list(range(30))


@pytest.mark.parametrize("senders", [5, 600])
async def test_a_burst_that_meets_a_disposal_at_any_stage_does_not_harm_the_run(
    wf, worker, monkeypatch, senders
):
    @wf.step
    async def record(text: str) -> str:
        return text

    @wf.workflow
    async def first_bid_wins(token: str) -> str:
        async with Note.wait(token) as hook:
            bid = await hook
        return await record(bid.text)

    if senders < bounds.INBOX_PAGE_MESSAGES:
        monkeypatch.setattr(bounds, "INBOX_PAGE_MESSAGES", 2)
    async with worker():
        for rounds in range(1, 7):
            run = await started(first_bid_wins, token := f"lot {rounds}")
            first = asyncio.create_task(Note("first").resume(token))
            for _ in range(rounds):
                await asyncio.sleep(0)
            others = [Note("late").resume(token) for _ in range(senders)]
            answers = await asyncio.gather(first, *others, return_exceptions=True)
            assert await result(run) == "first"
            logged = [event for event in await run.events() if event.type == "hook_received"]
            assert len(logged) == sum(isinstance(answer, tarry.Hook) for answer in answers)
