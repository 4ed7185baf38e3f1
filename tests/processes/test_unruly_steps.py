"""Nothing that a step does stops its worker, or keeps it from stopping."""

import asyncio
import signal

import pytest

import tarry
from tarry.store.rules.leases import Reap
from tests.processes import unruly
from tests.support.commands import process
from tests.support.composing import failure
from tests.support.databases import query
from tests.support.waiting import result, types, until


def worker(store, folder, *options):
    app = f"{unruly.__file__}:wf"
    return process("worker", app, "--store", store, "--log-level", "error", *options, cwd=folder)


async def test_each_fails_within_its_retries_and_the_worker_goes_on(store, tmp_path):
    names = ["exits", "interrupts", "cancels_itself", "exits_in_a_thread", "interrupts_in_a_thread"]
    async with tarry.connect(store), worker(store, tmp_path) as child:
        for name in [*names, "exits_in_a_task", "exits_in_its_message"]:
            run = await tarry.start(unruly.call, name)
            assert type((await failure(run)).error) is tarry.RetriesExhaustedError
            assert len(await types(run, "step_started")) == 3
        ended = await result(await tarry.start(unruly.call, "ends_its_children"))
        assert ended == [-signal.SIGTERM] * 5
        for name in ("forks_on_the_loop", "forks_in_a_thread", "forks_in_a_process"):
            assert await result(await tarry.start(unruly.call, name)) == 7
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


async def test_the_worker_exits_after_sigterm_while_a_step_holds_the_gil(sqlite_store, tmp_path):
    async with tarry.connect(sqlite_store), worker(sqlite_store, tmp_path, "--grace", "0") as child:
        await tarry.start(unruly.call, "holds_the_gil")
        await until((tmp_path / "began").exists)
        child.terminate()
        assert await asyncio.wait_for(child.wait(), 20) in (0, 1)


async def test_one_that_blocks_the_loop_is_interrupted_once_it_is_of_no_use(store, tmp_path):
    async with tarry.connect(store) as client, worker(store, tmp_path, "--lease", "1s"):
        late = await tarry.start(unruly.call, "blocks_past_its_timeout")
        assert "TimeoutError: The step blocks_past_its_timeout blocked" in str(await failure(late))
        run = await tarry.start(unruly.call, "blocks_at_first")
        await until((tmp_path / "began").exists)
        ((worker_id,),) = await query(store, "SELECT id FROM tarry.workers")
        await client.store.call(Reap(worker_id))
        assert await result(run) > 1
