import itertools

import pytest

import tarry
from tarry.store.rules.flush import Flush
from tests.support.composing import Note, disturb, failure
from tests.support.waiting import result, until_logged


def deploy(version):
    """One workflow before a change, with the change guarded, and with the guard deleted."""
    app = tarry.Workflows()

    @app.step
    async def old() -> str:
        return "old"

    @app.step
    async def new() -> str:
        return "new"

    @app.workflow
    async def flow(name: str) -> list[str]:
        hook, taken = Note.wait(name), []
        while (text := (await hook).text) != "end":
            if text == "continue":
                await tarry.continue_as_new(name)
            is_new = tarry.patched("v2") if version == "guarded" else version == "after"
            taken.append(await (new if is_new else old)())
        return taken

    return app, flow


async def begin(flow, name, steps):
    run = await tarry.start(flow, name)
    await until_logged(run, "hook_created")
    for _ in range(steps):
        await Note().resume(name)
    if steps:
        await until_logged(run, "step_completed", steps)
    return run


async def finish(run, name, *texts):
    for text in (*texts, "end"):
        await Note(text).resume(name)
    return await result(run)


async def test_only_a_run_that_passed_the_point_keeps_the_old_branch(worker):
    app, flow = deploy("before")
    async with worker(app):
        passed, short = await begin(flow, "passed", 1), await begin(flow, "short", 0)
        renewed = await begin(flow, "renewed", 1)
    async with worker(deploy("guarded")[0]):
        assert await finish(passed, "passed", "") == ["old", "old"]
        assert await finish(short, "short", "", "") == ["new", "new"]
        assert await finish(renewed, "renewed", "continue", "") == ["new"]
        assert await finish(await begin(flow, "fresh", 1), "fresh", "") == ["new", "new"]


async def test_the_call_can_be_deleted_once_no_run_takes_the_old_branch(worker):
    app, flow = deploy("before")
    async with worker(app):
        straggler = await begin(flow, "straggler", 1)
    async with worker(deploy("guarded")[0]):
        run = await begin(flow, "run", 1)
    async with worker(deploy("after")[0]):
        assert await finish(run, "run", "") == ["new", "new"]
        await Note("end").resume("straggler")
        assert (await failure(straggler)).error_code == "REPLAY_DIVERGENCE"


async def test_a_run_whose_old_worker_died_keeps_the_old_branch(worker):
    app, flow = deploy("before")
    async with worker(app) as first:
        run = await begin(flow, "run", 1)
        await first.supervisor.abort()
    async with worker(deploy("guarded")[0]):
        assert await finish(run, "run", "") == ["old", "old"]


@pytest.mark.parametrize("fate", ["fail", "lose"])
async def test_a_new_run_keeps_the_new_branch_through_failed_writes(worker, fate):
    app, flow = deploy("guarded")
    async with worker(app) as one:
        disturb(one, Flush, itertools.cycle([fate, None]))
        assert await finish(await begin(flow, "run", 1), "run", "") == ["new", "new"]


async def test_an_answer_that_led_to_no_operation_is_remembered(wf, worker):
    @wf.workflow
    async def flow() -> bool:
        hook = Note.wait("t")
        await hook.get_conflict()
        is_new = tarry.patched("quiet")
        await hook
        return is_new

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with worker():
        await Note().resume("t")
        assert await result(run) is True
