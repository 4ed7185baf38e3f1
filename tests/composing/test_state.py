"""A run's public state."""

import threading
from dataclasses import dataclass

import pytest

import tarry
from tests.support.composing import MISHAPS, Note, cancellation, failure, see_through
from tests.support.databases import query
from tests.support.waiting import result, until


@dataclass
class Cart:
    items: list[str]


async def test_the_state_is_the_latest_value_as_it_was_at_the_call(wf, worker, store):
    @wf.workflow
    async def shop() -> None:
        items = []
        async for note in (hook := Note.wait("cart")):
            items.append(note.text)
            tarry.set_state(cart := Cart([*items]))
            cart.items.clear()
            hook.reply(note, None)

    async with worker():
        run = await tarry.start(shop)
        await tarry.get_hook_by_token("cart", wait=20)
        assert await run.state() is None
        await Note("a").ask("cart")
        assert await run.state(Cart) == Cart(["a"])
        await Note("b").ask("cart")
    async with tarry.connect(store):
        assert await run.state() == {"items": ["a", "b"]}
        with pytest.raises(tarry.TypeValidationError):
            await run.state(int)
        with pytest.raises(tarry.RunNotFoundError):
            await tarry.get_run("no such run").state()
    assert len(await query(store, "SELECT 1 FROM tarry.states")) == 1


async def test_the_last_value_is_stored_however_the_run_ends(wf, worker):
    @wf.workflow
    async def flow(how: str) -> None:
        try:
            if how == "cancel":
                await Note.wait("wait")
            assert how == "return"
        finally:
            tarry.set_state(how)

    async with worker():
        runs = [await tarry.start(flow, how) for how in ("return", "raise", "cancel")]
        await tarry.get_hook_by_token("wait", wait=20)
        assert await runs[2].state() is None
        await runs[2].cancel()
        for run, ending in zip(runs, (result, failure, cancellation), strict=True):
            await ending(run)
        assert [await run.state() for run in runs] == ["return", "raise", "cancel"]


async def test_it_survives_continue_as_new_and_a_step_reads_it(wf, worker):
    @wf.step
    async def read() -> int:
        return await tarry.get_run(tarry.get_step_metadata().run_id).state()

    @wf.workflow
    async def flow(left: int) -> list[int]:
        if left == 2:
            tarry.set_state(7)
        if left:
            await tarry.continue_as_new(left - 1)
        seen = [await read()]
        tarry.set_state(8)
        return [*seen, await read()]

    async with worker():
        assert await result(await tarry.start(flow, 2)) == [7, 8]


async def test_new_code_may_set_another_state(wf, worker):
    wording = ["waiting"]

    @wf.workflow
    async def flow() -> None:
        tarry.set_state(wording[0])
        async for _ in Note.wait("t"):
            pass

    async with worker():
        run = await tarry.start(flow)
        await until(run.state)
        assert not [event for event in await run.events() if "waiting" in repr(event)]
    wording[0] = "with the manager"
    async with worker():
        await Note().resume("t")

        async def has_changed():
            return await run.state() == "with the manager"

        await until(has_changed)
        assert await run.status() == "running"


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_it_never_goes_back_under_mishaps(wf, worker, store, mishap):
    seen = []

    @wf.step
    async def look() -> None:
        seen.append(await tarry.get_run(tarry.get_step_metadata().run_id).state())

    @wf.workflow
    async def flow() -> None:
        for n in range(4):
            tarry.set_state(n)
            await look()
        tarry.set_state("end")

    async with tarry.connect(store):
        run = await tarry.start(flow)
        await see_through(mishap, worker, run)
        assert await run.state() == "end"
    assert seen == sorted(seen)
    assert set(seen) == {0, 1, 2, 3}


async def test_misuse_is_named(wf, sqlite_store):
    lock = threading.Lock()

    @wf.workflow
    async def flow() -> None:
        tarry.set_state({"lock": lock})

    with pytest.raises(tarry.ContextError, match="set_state"):
        tarry.set_state(1)
    async with tarry.Worker(wf, sqlite_store):
        error = (await failure(await tarry.start(flow))).error
    assert isinstance(error, tarry.SerializationError)
    assert "the state" in str(error)
