import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tests.support.composing import (
    MISHAPS,
    Note,
    cancellation,
    failure,
    listed,
    see_through,
)
from tests.support.waiting import result, types, until, until_logged


@dataclass
class Total:
    cents: int


@pytest.fixture
def waiter(wf):
    @wf.workflow
    async def waiter(token: str) -> str:
        return (await Note.wait(token)).text

    return waiter


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_calls_from_a_workflow_happen_exactly_once(wf, store, worker, mishap):
    @wf.workflow
    async def collect(token: str) -> list[str]:
        hook = Note.wait(token)
        texts = []
        while (text := (await hook).text) != "end":
            texts.append(text)
        return texts + [late.text for late in await hook.close()]

    @wf.workflow
    async def parent() -> tuple[list[str], str]:
        child, spare = await asyncio.gather(tarry.start(collect, "a"), tarry.start(collect, "b"))
        await Note("same").resume("a", wait="1 min")
        await asyncio.gather(Note("same").resume("a"), Note("end").resume("a"), spare.cancel())
        with pytest.raises(tarry.RunCancelledError):
            await spare.return_value()
        return await child.return_value(), await spare.status()

    async with tarry.connect(store):
        run = await tarry.start(parent)
        await see_through(mishap, worker, run)
        assert await result(run) == (["same", "same"], "cancelled")
        children = await listed(workflow=collect)
        assert [child.parent_run_id for child in children] == [run.run_id] * 2


async def test_a_child_runs_on_a_worker_that_knows_it_and_returns_its_type(wf, worker):
    elsewhere = tarry.Workflows()

    @elsewhere.workflow
    async def price(cents: int) -> Total:
        return Total(cents)

    @wf.workflow
    async def parent() -> int:
        child = await tarry.start(price, 250)
        first, again = await asyncio.gather(child.return_value(), child.return_value())
        return first.cents + again.cents + (await child.return_value()).cents

    async with worker():
        run = await tarry.start(parent)
        await until_logged(run, "run_awaited", 2)
        async with worker(elsewhere):
            assert await result(run) == 750


async def test_a_childs_failure_is_raised_in_its_parent(wf, worker):
    @wf.workflow
    async def child() -> None:
        raise KeyError("sku")

    @wf.workflow
    async def parent() -> None:
        await (await tarry.start(child)).return_value()

    async with worker():
        error = (await failure(await tarry.start(parent))).error
        (info,) = await listed(workflow=child)
    assert isinstance(error, tarry.WorkflowRunFailedError)
    assert error.run_id == info.run_id
    assert isinstance(error.error, KeyError)


async def test_refusals_are_raised_in_the_body_and_replay_alike(wf, worker, waiter):
    @wf.workflow
    async def parent() -> list[str]:
        await tarry.start(waiter.with_options(key="k"), "one")
        me = tarry.get_run(tarry.get_workflow_metadata().run_id)
        refusals = await asyncio.gather(
            tarry.start(waiter.with_options(key="k"), "two"),
            Note().resume("nobody"),
            tarry.get_run("nobody").return_value(),
            tarry.get_run("nobody").cancel(),
            me.return_value(),
            me.terminate(),
            return_exceptions=True,
        )
        await Note.wait("go")
        return [type(refusal).__name__ for refusal in refusals]

    async with worker():
        run = await tarry.start(parent)
        await Note().resume("go", wait=10)
        assert await result(run) == [
            *("EntityConflictError", "HookNotFoundError", "RunNotFoundError", "RunNotFoundError"),
            *("EntityConflictError", "EntityConflictError"),
        ]


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
async def test_stopping_a_parent_cancels_its_tree_but_not_a_detached_child(
    wf, worker, waiter, stop
):
    @wf.workflow
    async def middle() -> None:
        await (await tarry.start(waiter, "grandchild")).return_value()

    @wf.workflow
    async def parent() -> None:
        await tarry.start(waiter.with_options(detached=True), "detached")
        await tarry.start(waiter.with_options(delay="1h"), "delayed")
        await tarry.start(middle)
        await Note.wait("parent")

    async with worker():
        run = await tarry.start(parent)
        hooks = [await tarry.get_hook_by_token(t, 10) for t in ("grandchild", "detached", "parent")]
        await getattr(run, stop)(reason="no need")
        assert (await cancellation(tarry.get_run(hooks[0].run_id))).reason == "no need"

        async def cancelled():
            return len(await listed(status="cancelled")) == 4

        await until(cancelled)
        await Note("still here").resume("detached")
        assert await result(tarry.get_run(hooks[1].run_id)) == "still here"


async def test_a_child_started_by_the_clean_up_is_not_cancelled(wf, worker, waiter):
    @wf.workflow
    async def parent() -> None:
        try:
            await Note.wait("parent")
        finally:
            await (await tarry.start(waiter, "undo")).return_value()

    async with worker():
        run = await tarry.start(parent)
        await until_logged(run, "hook_created")
        await run.cancel()
        hook = await Note("undone").resume("undo", wait=10)
        await cancellation(run)
        assert await result(tarry.get_run(hook.run_id)) == "undone"


async def test_a_child_outlives_a_parent_that_returns(wf, worker, waiter):
    @wf.workflow
    async def parent() -> tarry.Run:
        return await tarry.start(waiter, "t")

    async with worker():
        child = await result(await tarry.start(parent))
        await Note("alone").resume("t", wait=10)
        assert await result(child) == "alone"


async def test_a_wait_for_a_child_can_time_out_and_be_made_again(wf, worker, waiter):
    @wf.workflow
    async def parent() -> str:
        child = await tarry.start(waiter, "t")
        try:
            return await asyncio.wait_for(child.return_value(), 0.005)
        except TimeoutError:
            await Note("nudged").resume("t", wait="1 min")
            return await child.return_value()

    async with worker():
        assert await result(await tarry.start(parent)) == "nudged"


async def test_a_workflow_can_resume_and_cancel_itself(wf, worker):
    @wf.workflow
    async def solo() -> None:
        hook = Note.wait("me")
        await Note("to myself").resume("me")
        await tarry.get_run(tarry.get_workflow_metadata().run_id).cancel(reason=(await hook).text)
        await hook

    async with worker():
        run = await tarry.start(solo)
        assert (await cancellation(run)).reason == "to myself"
        assert await types(run, "hook") == ["hook_created", "hook_received"]


async def test_a_child_started_with_other_arguments_diverges(worker, wf, waiter):
    def deploy(token):
        app = tarry.Workflows()

        @app.workflow
        async def parent() -> None:
            await tarry.start(waiter, token)
            await Note.wait("go")

        return app, parent

    app, parent = deploy("old")
    async with worker(app):
        run = await tarry.start(parent)
        await until_logged(run, "hook_created")
    async with worker(deploy("new")[0]):
        await Note().resume("go")
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
        assert len(await listed(workflow=waiter)) == 1
