import asyncio
from dataclasses import dataclass

import pytest

import tarry
from tests.support.waiting import result, types


@dataclass
class Approval(tarry.BaseHook):
    approved: bool


async def test_approval_waits_across_workers_and_pays_once(wf, worker):
    paid = []

    @wf.step
    async def pay(expense: str) -> str:
        paid.append(expense)
        return f"paid {expense}"

    @wf.workflow
    async def reimburse(expense: str) -> str:
        async with Approval.wait(token=f"expense:{expense}") as hook, asyncio.timeout(86400):
            decision = await hook
        return await pay(expense) if decision.approved else "declined"

    async with worker():
        run = await tarry.start(reimburse, "e17")
        await tarry.get_hook_by_token("expense:e17", wait=10)
    async with worker():
        await Approval(approved=True).resume("expense:e17")
        assert await result(run) == "paid e17"
        assert await types(run, "hook") == ["hook_created", "hook_received", "hook_disposed"]
    assert paid == ["e17"]


async def test_features_work_together_in_one_run(wf, worker):
    @wf.step(concurrency=2, rate="1000/s", backoff=0)
    def double(n: int) -> int:
        if tarry.get_step_metadata().attempt == 1:
            raise OSError("first try")
        return 2 * n

    @wf.step
    async def say(text: str) -> None:
        await tarry.get_writable().write(text)

    @wf.workflow
    async def child(n: int) -> int:
        await tarry.sleep("1ms")
        return await double(n)

    @wf.workflow
    async def parent(total: int = 0) -> int:
        async with Approval.wait("go") as hook:
            hook.reply(await hook, total)
            await say(f"round {total}")
            if total:
                await tarry.set_attributes(phase="last")
                await hook
            children = [await tarry.start(child, n) for n in range(5)]
            results = await asyncio.gather(*(each.return_value() for each in children))
            await tarry.continue_as_new(sum(results))

    async with worker():
        run = await Approval(True).post("go", start=parent.bind())
        await tarry.get_hook_by_token("go", wait=10)
        assert await Approval(True).ask("go", timeout=20) == 20
        chunks = run.readable()
        assert [await anext(chunks), await anext(chunks)] == ["round 0", "round 20"]
        await run.cancel(reason="enough")
        with pytest.raises(tarry.RunCancelledError, match="enough"):
            await result(run)
        assert [chunk async for chunk in chunks] == []
        assert len([info async for info in tarry.list_runs(workflow=child)]) == 5
