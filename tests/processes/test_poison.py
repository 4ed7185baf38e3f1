"""What keeps killing its workers is singled out by name, and its neighbours complete."""

import asyncio

import pytest

import tarry
from tarry.store.rules.leases import Reap
from tests.processes import app, poison
from tests.processes.app import Note
from tests.support.composing import failure
from tests.support.databases import query
from tests.support.waiting import result, until


async def deaths_until(cluster, ended):
    """Keeps one worker up, as a supervisor would. The test reaps, to spare the wait for that."""
    deaths, store = 0, tarry.client.connection.current().store

    def has_blocked():
        return len(app.recorded("blocking")) > deaths

    while True:
        worker = cluster.spawn_worker(poison.workflows)
        await until(lambda w=worker: ended.done() or not w.is_alive or has_blocked(), 60)
        if ended.done():
            return deaths
        if worker.is_alive:
            await worker.kill()
        deaths += 1
        assert deaths <= 15
        for (worker_id,) in await query(cluster.store, "SELECT id FROM tarry.workers"):
            await store.call(Reap(worker_id))


async def neighbours(count):
    runs = await asyncio.gather(*(tarry.start(poison.neighbour, n) for n in range(count)))
    return asyncio.gather(*(result(run, 100) for run in runs))


@pytest.mark.parametrize(
    ("name", "count"), [("deadly", 1000), ("deadly_thread", 30), ("blocking", 30), ("exiting", 30)]
)
async def test_a_step(cluster, name, count):
    run = await tarry.start(poison.in_a_step, name)
    ended = asyncio.gather(result(run, 100), await neighbours(count))
    await deaths_until(cluster, ended)
    (*siblings, verdict), others = ended.result()
    assert (siblings, others) == ([*range(20)], [*range(count)])
    assert verdict == f"The step {name} killed or blocked 13 workers in a row as it ran."


@pytest.mark.parametrize(
    ("after", "count"), [("nothing", 1000), ("a step", 30), ("a payload", 30), ("an interrupt", 5)]
)
async def test_a_body(cluster, after, count):
    await Note(1).post("poison")
    run = await tarry.start(poison.deadly_body, after)
    ended = asyncio.gather(failure(run, 100), await neighbours(count))
    await deaths_until(cluster, ended)
    verdict, others = ended.result()
    assert others == [*range(count)]
    assert "The workflow deadly_body killed 10 workers" in str(verdict)
