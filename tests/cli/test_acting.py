import pytest

import tarry
from tests.support.waiting import result, types, until_logged

wf = tarry.Workflows()
outage = []


@wf.step
async def tidy(): ...


@wf.step(max_retries=0)
async def charge():
    if outage:
        raise ConnectionError(outage.pop())
    return "charged"


@wf.workflow
async def idle():
    try:
        await tarry.sleep("1d")
    finally:
        await tidy()


@wf.workflow
async def saga():
    try:
        return await charge()
    except tarry.FatalError:
        await tidy()
        raise


async def idling():
    run = await tarry.start(idle)
    await until_logged(run, "wait_created")
    return run


@pytest.mark.parametrize(("command", "steps"), [("cancel", 1), ("terminate", 0)])
async def test_cancel_cleans_up_and_terminate_does_not(cli, store, command, steps):
    async with tarry.Worker(wf, store):
        runs = [await idling(), await idling()]
        await cli(command, *(run.run_id for run in runs), "--reason", "duplicate")
        for run in runs:
            with pytest.raises(tarry.RunCancelledError, match="duplicate"):
                await result(run)
            assert len(await types(run, "step_completed")) == steps


async def test_one_mistyped_id_leaves_every_run_untouched(local):
    async with tarry.connect(local.store):
        run = await tarry.start(idle)
        assert "There is no run" in await local.refusal("terminate", run.run_id, "ZZ")
        assert await run.status() == "pending"


async def test_one_runs_refusal_does_not_stop_the_others(local):
    async with tarry.Worker(wf, local.store):
        waiting, done = await idling(), await tarry.start(saga)
        await result(done)
        answers = await local.json("terminate", done.run_id, waiting.run_id, code=1)
        assert await waiting.status() == "cancelled"
    assert {each["run_id"]: each["error"] for each in answers} == {
        done.run_id: f"Run {done.run_id} has already completed.",
        waiting.run_id: None,
    }


async def test_retry_needs_force_after_a_compensation(local):
    outage.append("down")
    async with tarry.Worker(wf, local.store):
        run = await tarry.start(saga)
        await until_logged(run, "run_failed")
        assert await local.json("retry", "--diverged") == []
        assert "force" in (await local("retry", run.run_id, code=1)).stderr
        assert (await local("retry", run.run_id, "--force")).stdout == f"{run.run_id} revived\n"
        assert await result(run) == "charged"
    assert "filters" in await local.refusal("retry")
    assert "not both" in await local.refusal("retry", run.run_id, "--diverged")


async def test_prune_counts_in_a_dry_run_what_it_then_deletes(local):
    async with tarry.Worker(wf, local.store):
        waiting = await idling()
        await result(await tarry.start(saga))
    assert "Pruned 0 runs" in (await local("prune", "--older-than", "1h")).stdout
    assert "Would prune 1 run " in (await local("prune", "--older-than", "0", "--dry-run")).stdout
    assert len(await local.json("runs")) == 2
    assert (await local.json("prune", "--older-than", "0"))["pruned"] == 1
    assert [each["run_id"] for each in await local.json("runs")] == [waiting.run_id]
