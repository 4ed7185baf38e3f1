import time
from dataclasses import dataclass

import tarry
from tests.support.waiting import result, until_logged


@dataclass
class Payment(tarry.BaseHook):
    cents: int


def release(calls, *, bad):
    wf = tarry.Workflows()

    @wf.step
    async def reserve(order: str):
        calls.append(f"reserve {order}")

    @wf.step
    async def screen(order: str):
        calls.append(f"screen {order}")

    @wf.workflow
    async def collect(order: str) -> list[int]:
        print("collecting")
        if bad:
            await screen(order)
        await reserve(order)
        async with Payment.wait(token=order) as payments:
            return [(await payments).cents for _ in range(3)]

    @wf.workflow
    async def checkout(order: str) -> list[int]:
        return await (await tarry.start(collect, order)).return_value()

    @wf.workflow
    async def broken():
        raise ValueError("its own fault")

    return wf


async def test_a_bad_deploy_is_caught_and_the_runs_that_it_failed_can_be_retried(cli, store):
    calls = []
    good, bad = release(calls, bad=False), release(calls, bad=True)
    async with tarry.Worker(good, store):
        alone = await tarry.start(good.workflows["collect"], "a")
        parent = await tarry.start(good.workflows["checkout"], "b")
        unrelated = await tarry.start(good.workflows["broken"])
        hooks = [await Payment(1).resume(order, wait=20) for order in "ab"]
        for hook in hooks:
            await until_logged(tarry.get_run(hook.run_id), "hook_received")
        await until_logged(parent, "run_awaited")
        await until_logged(unrelated, "run_failed")

    assert "Replayed 3 unfinished runs: none diverged" in (await cli("check", cli.app(good))).stdout
    found = await cli.json("check", cli.app(bad), code=1)
    assert {each["run_id"] for each in found["diverged"]} == {hook.run_id for hook in hooks}
    assert "the code now calls screen" in found["diverged"][0]["message"]
    assert len(await cli.json("runs", "--status", "running")) == 3

    for order in "ab":  # accepted between the two releases
        await cli("resume", order, '{"cents": 2}')
    async with tarry.Worker(bad, store, stall_limit=0):
        for run in (alone, parent):
            await until_logged(run, "run_failed")
        assert "has ended" in await cli.refusal("resume", "a", '{"cents": 3}')
        for order in "ab":
            await Payment(3).post(order)
    assert (await cli.json("show", alone.run_id))["error_code"] == "REPLAY_DIVERGENCE"

    assert len(await cli.json("retry", "--diverged")) == 3
    async with tarry.Worker(good, store):
        assert await result(alone) == await result(parent) == [1, 2, 3]
        assert await unrelated.status() == "failed"
    assert sorted(calls) == ["reserve a", "reserve b"]
    assert await cli.json("retry", "--diverged") == []


async def test_check_names_the_runs_whose_workflow_is_gone(local):
    async with tarry.connect(local.store):
        await tarry.start(release([], bad=False).workflows["collect"], "a")
    empty = local.app(tarry.Workflows())
    assert "Not checked: 1 run of collect" in (await local("check", empty, code=1)).stdout
    await local("check", empty, "--no-strict")
    assert (await local.json("check", empty, "--strict", code=1))["undefined"] == {"collect": 1}


async def test_check_catches_a_signature_that_a_pending_run_no_longer_fits(local):
    async def old(order: str): ...
    async def retyped(order: int): ...
    async def longer(order: str, country: str): ...
    async def with_default(order: str, country: str = "NL"): ...

    def app(function):
        wf = tarry.Workflows()
        wf.workflow(name="ship")(function)
        return wf

    async with tarry.connect(local.store):
        await tarry.start(app(old).workflows["ship"], "a")
    assert "does not fit int" in (await local("check", local.app(app(retyped)), code=1)).stdout
    assert "'country'" in (await local("check", local.app(app(longer)), code=1)).stdout
    await local("check", local.app(app(with_default)))


async def test_check_catches_a_workflow_whose_every_new_run_would_fail(local, wf):
    @wf.workflow
    async def stamp():
        return time.time()

    async with tarry.connect(local.store):
        ran = await local("check", local.app(wf), code=1)
    assert "New runs of stamp would fail" in ran.stdout and "time.time" in ran.stdout
