"""What happens to runs when their worker is killed, stopped or replaced."""

import asyncio
import signal
from collections import Counter

import pytest

import tarry
from tarry.store.rules.flush import Flush
from tests.processes import app
from tests.processes.app import Note
from tests.processes.cluster import LONG_LEASE, SHORT_LEASE, Trap
from tests.support.databases import query
from tests.support.waiting import result, types, until, until_logged


async def test_killed_workers_step_runs_again_and_its_recorded_step_does_not(cluster):
    first = await cluster.victim()
    run = await tarry.start(app.quick_then_gated)
    await app.until_recorded("gated")
    await first.kill()
    app.open_gate()
    second = await cluster.worker()
    assert await result(run) == [first.pid, second.pid]
    assert len(app.recorded("quick")) == 1
    cut_off, repeated = app.recorded("gated")
    assert (cut_off["attempt"], repeated["attempt"]) == (1, 2)
    assert cut_off["step_id"] == repeated["step_id"]


@pytest.mark.parametrize("workflow", [app.quick_then_gated, app.forks_then_gated])
async def test_survivor_takes_over_without_waiting_for_the_lease(cluster, workflow):
    first = await cluster.worker()
    run = await tarry.start(workflow)
    await app.until_recorded("gated")
    survivor = await cluster.worker()
    await first.kill()
    await app.until_recorded("gated", 2)
    app.open_gate()
    assert await result(run) == [first.pid, survivor.pid]


async def test_live_worker_keeps_its_run_when_another_joins(cluster):
    first = await cluster.worker()
    run = await tarry.start(app.quick_then_gated)
    await app.until_recorded("gated")
    await cluster.worker()
    app.open_gate()
    assert await result(run) == [first.pid, first.pid]
    assert len(app.recorded("gated")) == 1


@pytest.mark.parametrize("how", ["killed", "stopped"])
async def test_step_without_retries_fails_rather_than_run_twice(cluster, how):
    first = await cluster.victim(grace=0)
    run = await tarry.start(app.at_most_once)
    await app.until_recorded("gated")
    if how == "killed":
        await first.kill()
    else:
        first.terminate()
        assert await first.exit_code() == 0
    app.open_gate()
    await cluster.worker()
    with pytest.raises(tarry.WorkflowRunFailedError, match="cut off"):
        await result(run)
    assert len(app.recorded("gated")) == 1


async def test_sigterm_takes_no_new_work_and_lets_running_steps_finish(cluster):
    first = await cluster.worker(grace=60)
    waiting = await tarry.start(app.hold, "waiting")
    await tarry.get_hook_by_token("waiting", wait=20)
    busy = await tarry.start(app.quick_then_gated)
    await app.until_recorded("gated")
    first.terminate()
    await until(lambda: query(cluster.store, "SELECT 1 FROM tarry.workers WHERE draining = 1"))
    new = await tarry.start(app.where)

    second = await cluster.worker()
    assert await result(new) == second.pid
    await Note(1).resume("waiting")
    assert await result(waiting) == [1]
    assert first.is_alive  # so the idle run was handed over ahead of the grace period

    app.open_gate()
    assert await result(busy) == [first.pid, first.pid]
    assert await first.exit_code() == 0
    assert await query(cluster.store, "SELECT id FROM tarry.workers") == [(second.worker_id,)]


async def test_clean_shutdowns_cost_a_step_no_attempt(cluster):
    run = await tarry.start(app.quick_then_gated)
    for count in (1, 2, 3):  # more often than the step has attempts
        worker = await cluster.worker(grace=0)
        await app.until_recorded("gated", count)
        worker.terminate()
        assert await worker.exit_code() == 0
    app.open_gate()
    last = await cluster.worker()
    assert (await result(run))[1] == last.pid


@pytest.mark.parametrize("starter", ["client", "worker"])
async def test_every_worker_gets_a_share_of_new_runs(cluster, starter):
    await asyncio.gather(*(cluster.worker() for _ in range(3 if starter == "client" else 2)))
    opened = tarry.Worker(app.wf, cluster.store, lease=LONG_LEASE)
    shares = Counter()
    async with opened if starter == "worker" else tarry.connect(cluster.store):
        # Who gets one run is chance, and the machine's load tilts it, so this goes on until fair.
        while len(shares) < 3 or min(shares.values()) < shares.total() / 10:
            assert shares.total() < 1500, shares
            runs = await asyncio.gather(*(tarry.start(app.where) for _ in range(30)))
            shares.update(await asyncio.gather(*map(result, runs)))


async def test_run_waits_for_a_worker_that_has_its_workflow(cluster):
    old = await cluster.worker()
    run = await tarry.start(app.newcomer)
    assert await result(await tarry.start(app.where)) == old.pid
    assert await types(run) == ["run_created"]
    await cluster.worker("changed")
    assert await result(run) == "new"


async def test_changed_worker_hands_a_run_untouched_to_one_with_the_old_code(cluster):
    first = await cluster.worker()
    run = await tarry.start(app.hold, "deploy")
    await until_logged(run, "hook_created")
    before = await run.events()
    old = await cluster.worker(max_resident=0)
    first.terminate()
    await first.exit_code()

    # With the old worker out of the race for a moment, it is a new one that takes the run.
    await cluster.pause(old)
    new = [await cluster.worker("changed") for _ in range(2)]
    await Note(7).resume("deploy")
    owned = f"SELECT 1 FROM tarry.runs WHERE owner = '{old.worker_id}'"
    await until(lambda: query(cluster.store, owned))
    assert await run.events() == before
    old.go_on()

    assert await result(run) == [7]
    assert [entry["pid"] for entry in app.recorded("quick", "audit")] == [old.pid]
    assert all(worker.is_alive for worker in new)


async def test_run_fails_when_every_live_worker_diverges_from_it(cluster):
    old = await cluster.victim()
    run = await tarry.start(app.hold, "deploy")
    await until_logged(run, "hook_created")
    await old.kill()
    await asyncio.gather(*(cluster.worker("changed", stall_limit=0) for _ in range(2)))
    with pytest.raises(tarry.WorkflowRunFailedError) as failure:
        await result(run)
    assert failure.value.error_code == "REPLAY_DIVERGENCE"
    assert app.recorded("audit") == []


async def test_step_is_not_begun_by_a_worker_that_was_paused_past_its_lease(cluster):
    # Its first flush has committed the step's start, and it has yet to hear so.
    stale = await cluster.worker(lease=SHORT_LEASE, trap=Trap(Flush, 1, "after", signal.SIGSTOP))
    run = await tarry.start(app.where)
    await stale.until_stopped()
    current = await cluster.worker()
    assert await result(run) == current.pid
    stale.go_on()
    await stale.until_warned("lease_lost")
    assert [entry["pid"] for entry in app.recorded("quick")] == [current.pid]
