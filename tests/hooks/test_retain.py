"""A token that stays claimed after its run has ended."""

import pytest

import tarry
from tarry.store.rules.prune import Prune
from tests.hooks.support import Note, life, outcome, owner, started
from tests.support.waiting import result, until_logged


@pytest.fixture
def once(wf):
    @wf.workflow
    async def once(name: str, then: str = "return") -> str:
        hook = Note.wait("a", retain="1h")
        if first := await hook.get_conflict():
            return f"duplicate of {first.run_id}"
        if then == "wait":
            await hook
        if then == "raise":
            raise KeyError(name)
        return name

    return once


async def test_a_late_duplicate_is_led_to_the_first_runs_result(wf, worker):
    @wf.workflow
    async def flow(name: str) -> str:
        first = await Note.wait("a", retain="24h").get_conflict()
        return await first.return_value() if first else name

    async with worker():
        assert await result(await tarry.start(flow, "first")) == "first"
        for name in ("second", "third"):
            duplicate = await tarry.start(flow, name)
            assert await result(duplicate) == "first"
            assert await life(duplicate) == ["conflict a", "completed"]


@pytest.mark.parametrize("then", ["raise", "wait"], ids=["failed", "terminated"])
async def test_a_token_is_retained_however_the_run_ends(worker, once, then):
    async with worker():
        first = await started(once, "first", then)
        await (first.terminate() if then == "wait" else outcome(first))
        assert await result(await tarry.start(once, "second")) == f"duplicate of {first.run_id}"


async def test_retention_counts_from_the_hooks_creation(worker, once, skip_time):
    async with worker(lease="1 day"):
        first = await started(once, "first", "wait")
        skip_time("50m")
        await Note().resume("a")
        await result(first)
        skip_time("5m")
        assert await result(await tarry.start(once, "early")) == f"duplicate of {first.run_id}"
        skip_time("6m")
        assert await result(await tarry.start(once, "late")) == "late"


async def test_a_live_hook_outlasts_its_retention(worker, once, skip_time):
    async with worker(lease="1 day"):
        first = await started(once, "first", "wait")
        skip_time("2h")
        assert await result(await tarry.start(once, "second")) == f"duplicate of {first.run_id}"
        await Note().resume("a")
        await result(first)
        assert await result(await tarry.start(once, "third")) == "third"


async def test_a_retained_token_takes_no_payloads_and_is_not_pruned(worker, once, skip_time):
    async with worker(lease="1 day") as running:
        first = await started(once, "first", "wait")
        await Note().resume("a", "id")
        await result(first)
        for send in (Note().resume, Note().ask, Note().post):
            with pytest.raises(tarry.HookNotFoundError, match="has ended"):
                await send("a")
        with pytest.raises(tarry.HookNotFoundError):
            await Note().post("a", start=once.bind("second"))
        assert await owner("a") == "ended"
        assert (await Note().post("a", "id")).run_id == first.run_id
        assert await running.store.call(Prune([first.run_id], 2**62)) == []
        skip_time("2h")
        second = await Note().post("a", start=once.bind("second", "wait"))
        assert await result(second) == "second"


async def test_disposal_frees_a_retained_token_at_once(wf, worker):
    @wf.workflow
    async def flow(how: str) -> None:
        hook = Note.wait("a", retain="1h")
        if how == "dispose":
            hook.dispose()
        elif how == "close":
            await hook.close()
        else:
            async with hook:
                await hook.get_conflict()

    async with worker():
        for how in ("dispose", "close", "block", "dispose"):
            await result(run := await tarry.start(flow, how))
            assert await life(run) == ["created a", "disposed a", "completed"]


async def test_a_successor_does_not_inherit_retention(wf, worker, once):
    @wf.workflow
    async def flow() -> None:
        Note.wait("a", retain="1h").dispose()
        Note.wait("a")

    async with worker():
        await until_logged(await tarry.start(flow), "run_completed")
        assert await result(await tarry.start(once, "next")) == "next"
