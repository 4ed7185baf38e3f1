"""Nothing that a step does stops its worker, or keeps it from stopping."""

import asyncio
import signal

import pytest

import tarry
from tests.processes import unruly
from tests.support.commands import process
from tests.support.composing import failure
from tests.support.waiting import result, types, until


def worker(store, folder, *options):
    app = f"{unruly.__file__}:wf"
    return process("worker", app, "--store", store, "--log-level", "error", *options, cwd=folder)


async def test_each_fails_within_its_retries_and_the_worker_goes_on(store, tmp_path):
    names = ["exits", "interrupts", "cancels_itself", "exits_in_a_thread", "interrupts_in_a_thread"]
    async with tarry.connect(store), worker(store, tmp_path) as child:
        for name in [*names, "exits_in_a_task"]:
            run = await tarry.start(unruly.call, name)
            assert type((await failure(run)).error) is tarry.RetriesExhaustedError
            assert len(await types(run, "step_started")) == 3
        ended = await result(await tarry.start(unruly.call, "ends_its_children"))
        assert ended == [-signal.SIGTERM] * 5
        await failure(await tarry.start(unruly.call, "exits"))
        assert child.returncode is None


@pytest.mark.parametrize("name", ["sticks_in_a_thread", "will_not_stop", "blocks_the_loop"])
async def test_the_worker_exits_after_sigterm(store, tmp_path, name):
    async with tarry.connect(store), worker(store, tmp_path, "--grace", "0") as child:
        run = await tarry.start(unruly.call, name)
        await until((tmp_path / "began").exists)
        child.terminate()
        assert await asyncio.wait_for(child.wait(), 20) == 0
        last = (await run.events())[-1]
    if name != "blocks_the_loop":
        assert (last.type, last.failure) == ("step_retrying", None)
