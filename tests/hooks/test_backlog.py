"""A run that is far behind its senders leaves their payloads in the inbox."""

import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import bounds
from tarry.store import reading
from tests.support.databases import query
from tests.support.waiting import result, until, until_logged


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


@pytest.fixture
def works_off(wf, monkeypatch):
    """Takes five payloads in each log, beside a second hook, and in the end does as it is told."""
    monkeypatch.setattr(bounds, "CARRIED_PAYLOADS", 8)

    @wf.workflow
    async def flow(seen: list[int], upto: int, then: str) -> list[int]:
        hook, stop = Item.wait("items"), Item.wait("stop")
        if not seen:
            await stop
        for _ in range(5):
            seen.append((await hook).n)
            await tarry.sleep(0)
        if len(seen) < upto:
            await tarry.continue_as_new(seen, upto, then)
        if then == "waits":
            await stop
        elif then == "disposes":
            hook.dispose()
        return seen + [each.n for each in (await hook.close() if then == "closes" else ())]

    async def begin(count, upto, then, way="resume"):
        run = await tarry.start(flow, [], upto, then)
        await tarry.get_hook_by_token("stop", wait=20)
        await asyncio.gather(*(getattr(Item(n), way)("items", str(n)) for n in range(count)))
        await Item(0).resume("stop")
        return run

    return begin


async def test_a_backlog_beside_another_hook_is_copied_once_while_more_comes(worker, works_off):
    async with worker() as client:
        run = await works_off(200, 300, "returns")
        for n in range(200, 300):
            await Item(n).resume("items", str(n))
            await Item(n - 50).resume("items", str(n - 50))  # a repeat
        assert await result(run) == list(range(300))
        lengths = await query(client._location, "SELECT max(upto) FROM tarry.log GROUP BY log")
    assert sum(length for (length,) in lengths) < 300 * 12  # copying would make it over 30 each


@pytest.mark.parametrize("way", ["resume", "post"])
@pytest.mark.parametrize("then", ["returns", "disposes", "closes", "waits"])
async def test_a_backlog_on_its_token_is_logged_when_its_hook_ends(
    wf, worker, works_off, then, way
):
    @wf.workflow
    async def heir() -> list[int]:
        return [each.n for each in await Item.wait("items").close()]

    async def is_on_its_last_log():
        return (await reading.run(client.store, run.run_id)).log == 3

    async with worker() as client:
        run = await works_off(60, 20, then, way)
        if then == "waits":
            await until(is_on_its_last_log)
            await until_logged(run, "wait_completed", 5)
            await run.terminate()
        else:
            assert await result(run) == list(range(60 if then == "closes" else 20))
        logged = [each.resume_id for each in await run.events() if each.type == "hook_received"]
        assert logged == [str(n) for n in range(15, 60)]
        goes_back = way == "post" and then != "closes"
        assert await result(await tarry.start(heir)) == list(range(20, 60 if goes_back else 0))
