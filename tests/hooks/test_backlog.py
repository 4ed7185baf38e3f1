"""A run that is far behind its senders leaves their payloads in the inbox."""

import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import bounds
from tarry.store import reading
from tests.support.waiting import result


@dataclass
class Item(tarry.BaseHook):
    n: int


@pytest.fixture(autouse=True)
def short_read_ahead(monkeypatch):
    monkeypatch.setattr(bounds, "READ_AHEAD", 3)


async def post_all(token, count):
    await asyncio.gather(*(Item(n).post(token) for n in range(count)))


async def test_continuing_does_not_copy_the_backlog_again_and_again(wf, worker):
    handled, lengths = [], []

    @wf.step
    async def handle(n: int) -> None:
        handled.append(n)
        lengths.append((await reading.run(client.store, tarry.get_step_metadata().run_id)).length)

    @wf.workflow
    async def flow(left: int) -> None:
        hook = Item.wait("items")
        for _ in range(5):
            await handle((await hook).n)
        if left > 5:
            await tarry.continue_as_new(left - 5)

    async with worker() as client:
        await post_all("items", 100)
        await result(await tarry.start(flow, 100))
    assert handled == list(range(100))
    assert max(lengths) < 30


@pytest.mark.parametrize("behind", ["cancel", "other hook", "timer", "child"])
async def test_a_backlog_behind_a_long_step_holds_up_nothing_else(wf, worker, behind):
    began = asyncio.Event()

    @wf.step(cancellable=True)
    async def endless() -> None:
        began.set()
        await asyncio.Event().wait()

    @wf.workflow
    async def child() -> None:
        await Item.wait("other")

    @wf.workflow
    async def flow() -> int:
        hook = Item.wait("items")
        step = asyncio.create_task(endless())
        if behind == "other hook":
            await Item.wait("other")
        elif behind == "child":
            await (await tarry.start(child)).return_value()
        elif behind == "timer":
            await tarry.sleep("50ms")
        else:
            await step
        return len(await hook.close())

    async with worker():
        await post_all("items", 300)
        run = await tarry.start(flow)
        await began.wait()
        if behind == "cancel":
            await run.cancel()
            with pytest.raises(tarry.RunCancelledError):
                await result(run)
            return
        if behind != "timer":
            await Item(0).post("other")
        assert await result(run) == 300
