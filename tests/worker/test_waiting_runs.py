"""A run that waits costs its worker nothing, and only so many stay in memory."""

import asyncio
import gc
import weakref

import pytest

import tarry
from tarry.actors.run.cycle import Phase
from tarry.store.rules.leases import Renew
from tests.support.composing import Note
from tests.support.waiting import result, until


class Local:
    """Lives as long as the body that made it is in memory."""


@pytest.fixture
def bodies():
    return weakref.WeakSet()


@pytest.fixture
def wait_all(wf, bodies):
    @wf.workflow
    async def waiter(token: str) -> str:
        bodies.add(local := Local())
        async with asyncio.timeout(86400):
            return (await Note.wait(token)).text if local else ""

    async def wait_all(worker, count):
        runs = await asyncio.gather(*(tarry.start(waiter, f"t{n}") for n in range(count)))
        await asyncio.gather(*(tarry.get_hook_by_token(f"t{n}", wait=20) for n in range(count)))
        actors = worker.supervisor.residents.by_id.values()
        await until(
            lambda: worker.store.is_idle and all(each.phase is Phase.RESTING for each in actors)
        )
        return runs

    return wait_all


async def test_waiting_runs_cause_no_commits_and_no_reads_of_their_own(worker, wait_all):
    async with worker(lease="200ms") as one:
        await wait_all(one, 50)
        backend, requests, reads = one.store.backend, [], []
        transact, read = backend.transact, backend.read

        def spy_transact(work, done):
            requests.extend(work.requests)
            transact(work, done)

        async def spy_read(query, each):
            found = await read(query, each)
            reads.extend((query, len(rows)) for rows in found)
            return found

        backend.transact, backend.read = spy_transact, spy_read
        backend.doorbell.poll_seconds = 0.02
        one.supervisor.look_now()
        await until(lambda: len(requests) >= 3 and reads.count(("alerted", 0)) >= 3)
        assert {type(request) for request in requests} == {Renew}
        polls = {("next_due", 1), ("next_ready", 1), ("next_ticks", 1), ("ends_of_work", 0)}
        assert set(reads) <= {*polls, ("manners", 0), ("alerted", 0), ("workers", 1)}


@pytest.mark.parametrize("max_resident", [0, 5])
async def test_max_resident_bounds_the_bodies_in_memory(worker, wait_all, bodies, max_resident):
    gc.disable()  # they must go at once, and not when the collector gets to them
    try:
        async with worker() as one:
            runs = await wait_all(one, 60)
            assert len(bodies) == (await one.health()).resident_runs == max_resident
            await asyncio.gather(*(Note(str(n)).resume(f"t{n}") for n in range(60)))
            assert [await result(run) for run in runs] == [str(n) for n in range(60)]
            await until(lambda: not one.supervisor.residents.by_id)
            assert len(bodies) == 0
    finally:
        gc.enable()
