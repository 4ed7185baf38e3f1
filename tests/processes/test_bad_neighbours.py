"""One run's trouble does not become the trouble of those that share its worker or its commit."""

import asyncio
from functools import partial

import pytest

import tarry
from tarry.client.connection import current
from tarry.store import reading
from tests.processes import app
from tests.processes.app import Note
from tests.processes.cluster import SHORT_LEASE
from tests.support.waiting import result, until


async def test_step_that_blocks_the_loop_is_named(cluster_on, sqlite_store):
    async with tarry.connect(sqlite_store):
        worker = await cluster_on(sqlite_store).worker()
        run = await tarry.start(app.blocking)
        assert f"blocks_the_loop ({app.__file__}:" in await worker.until_warned("blocks_the_loop")
        app.open_gate()
        await result(run)


async def test_body_that_hangs_three_workers_is_failed_and_its_neighbour_is_not(cluster):
    neighbour = await tarry.start(app.hold, "neighbour")
    worker = await cluster.worker(lease=SHORT_LEASE)
    await tarry.get_hook_by_token("neighbour", wait=20)
    hanging = await tarry.start(app.never_suspends)
    assert hanging.run_id in await worker.until_warned("never_suspends")

    async def has_hung(times):
        return (await reading.run(current().store, hanging.run_id)).extras().hangs >= times

    for times in (1, 2):  # as a supervisor would restart it
        await until(partial(has_hung, times))
        await worker.kill()
        worker = await cluster.worker(lease=SHORT_LEASE)
    with pytest.raises(tarry.WorkflowRunFailedError, match="hung 3 workers"):
        await result(hanging, 60)
    await Note(1).resume("neighbour")
    assert await result(neighbour) == [1]


async def test_hang_in_an_evicted_body_is_not_blamed_on_the_run_that_displaced_it(cluster):
    async def hangs(run):
        return (await reading.run(current().store, run.run_id)).extras().hangs

    worker = await cluster.worker(lease=SHORT_LEASE, max_resident=1)
    guilty = await tarry.start(app.spins_when_unwound)
    await tarry.get_hook_by_token("spinner", wait=20)
    bystander = await tarry.start(app.hold, "bystander")
    assert guilty.run_id in await worker.until_warned("loop_blocked")
    assert guilty.run_id in await worker.until_warned("workflow_hung")
    await Note(1).resume("bystander", wait=20)
    assert await result(bystander) == [1]
    assert (await hangs(guilty), await hangs(bystander)) == (1, 0)


async def test_bad_values_and_failures_spare_the_runs_that_share_their_commits(wf, worker):
    @wf.step(max_retries=0)
    async def produce(kind: str):
        if kind == "error":
            raise ValueError("nul \0 and a lone surrogate \ud800")
        return object() if kind == "value" else kind

    @wf.workflow
    async def flow(kind: str):
        if kind == "token":
            Note.wait("nul \0")
        return await produce(kind)

    kinds = ["good", "error", "good", "value", "good", "token", "good"]
    async with worker():
        runs = await asyncio.gather(*(tarry.start(flow, kind) for kind in kinds))
        outcomes = await asyncio.gather(*map(result, runs), return_exceptions=True)
    assert outcomes[::2] == ["good"] * 4
    assert {type(outcome) for outcome in outcomes[1::2]} == {tarry.WorkflowRunFailedError}


async def flood(token):
    while True:
        await asyncio.gather(*(Note(n).resume(token) for n in range(200)))
        app.record("flooded")


async def test_flooded_run_does_not_shut_out_the_others(cluster):
    worker = await cluster.worker()
    flooded = await tarry.start(app.collect, "flood")
    await tarry.get_hook_by_token("flood", wait=20)
    sender = cluster.client(flood, "flood")
    await app.until_recorded("flooded", 2)
    for _ in range(5):
        assert await result(await tarry.start(app.where)) == worker.pid
    assert sender.is_alive
    assert await flooded.status() == "running"
