import asyncio
import gc
from dataclasses import dataclass

import pytest

import tarry
from tests.support.waiting import result, until_logged


@dataclass
class Go(tarry.BaseHook):
    pass


async def test_a_body_that_catches_everything_can_still_be_dropped(wf, worker):
    calls = []

    @wf.step
    async def act() -> None:
        calls.append("act")

    @wf.workflow
    async def stubborn() -> str:
        hook = Go.wait("go")
        while True:
            try:
                await act()
                await hook
                return "done"
            except:  # noqa: E722
                continue

    async with worker():
        run = await tarry.start(stubborn)
        await until_logged(run, "step_completed")
    gc.collect()
    async with worker():
        await Go().resume("go")
        assert await result(run) == "done"
    gc.collect()
    assert calls == ["act"]


async def test_as_completed_refuses_finished_gathers_whose_order_is_by_address(wf, worker):
    @wf.workflow
    async def flow() -> None:
        groups = [asyncio.gather(tarry.sleep(0)) for _ in range(3)]
        await asyncio.gather(*groups)
        for group in asyncio.as_completed(groups):
            await group

    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError, match="already finished"):
            await result(await tarry.start(flow))
