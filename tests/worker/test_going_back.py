"""A store that goes back in time, as on a restore or a failover to a replica that is behind."""

import asyncio
from contextlib import nullcontext

import pytest

import tarry
from tarry.store import reading
from tarry.store.custody import Fence, Stale
from tarry.store.rules.releasing import Release
from tests.hooks.support import Note, Tap, is_flush, received, started
from tests.store.support import flush, owned_run
from tests.support import postgres
from tests.support.databases import TABLES, query, run_script, spelt_for
from tests.support.waiting import result, until, until_logged


class Backup:
    """Copies every table, and later puts the rows back under the processes that have it open."""

    def __init__(self, store):
        self._store = store

    async def take(self):
        await self._for_each_table("CREATE TABLE backup_{0} AS SELECT * FROM tarry.{0}")

    async def restore(self):
        await self._for_each_table(
            "DELETE FROM tarry.{0}; INSERT INTO tarry.{0} SELECT * FROM backup_{0};"
            "DROP TABLE backup_{0}"
        )

    async def _for_each_table(self, statements):
        script = ";".join(statements.format(table.table) for table in TABLES)
        await run_script(self._store, spelt_for(self._store, script))


@pytest.fixture
def backup(store):
    return Backup(store)


@pytest.fixture
def ledger(wf):
    @wf.step
    async def record(text: str) -> str:
        return text

    @wf.workflow
    async def ledger() -> list[str]:
        seen = []
        async for note in Note.wait("ledger"):
            if note.text == "end":
                return seen
            seen.append(await record(note.text))

    return ledger


async def send_all(*texts):
    for text in texts:
        await Note(text).resume("ledger")


@pytest.mark.parametrize("sender", ["in the worker", "elsewhere"])
@pytest.mark.parametrize("accepted_since", [1, 3, 6])
async def test_a_worker_replays_what_is_there_and_loses_nothing_accepted_since(
    wf, store, ledger, backup, caplog, sender, accepted_since
):
    later = [f"later {n}" for n in range(accepted_since)]
    async with tarry.Worker(wf, store, lease="1h") as worker:
        run = await started(ledger)
        await send_all("kept")
        await until_logged(run, "step_completed")
        await backup.take()
        await send_all("lost 1", "lost 2", "lost 3")
        await until_logged(run, "step_completed", 4)
        await until(lambda: worker.store.is_idle)
        await backup.restore()
        async with tarry.connect(store) if sender == "elsewhere" else nullcontext():
            await send_all(*later, "end")
        assert await result(run) == ["kept", *later]
        assert [event.seq for event in await run.events()] == [*range(len(await run.events()))]
    assert "store_went_back" in caplog.text


@pytest.mark.parametrize("others", [0, 2])
async def test_a_payload_in_hand_does_not_displace_the_one_that_took_its_place(
    wf, store, ledger, backup, caplog, others
):
    """The log is as the worker left it. Only the inbox went back."""
    later = [f"later {n}" for n in range(1 + others)]
    async with tarry.Worker(wf, store, lease="1h") as worker:
        run = await started(ledger)
        await until(lambda: worker.store.is_idle)
        await backup.take()
        async with Tap(worker).catch(is_flush, "hold") as write:
            await send_all("lost")
            await write.reached.wait()
            await backup.restore()
            async with tarry.connect(store):
                await send_all(*later)
        await send_all("end")
        assert await result(run) == later
        assert len(await received(run)) == len(later) + 1
    assert "store_went_back" in caplog.text


async def test_a_run_that_the_worker_has_finished_and_forgotten_is_finished_again(
    wf, store, backup, caplog
):
    begun, finish = asyncio.Event(), asyncio.Event()

    @wf.step
    async def work() -> int:
        begun.set()
        await finish.wait()
        return tarry.get_step_metadata().attempt

    @wf.workflow
    async def flow() -> int:
        return await work()

    async with tarry.Worker(wf, store, lease="2s") as worker:
        run = await tarry.start(flow)
        await begun.wait()
        await backup.take()
        finish.set()
        assert await result(run) == 1
        await worker.supervisor.lease.renew()
        await backup.restore()
        assert await result(run) == 2
    assert "store_went_back" in caplog.text


async def test_an_epoch_that_is_given_out_twice_fences_its_first_holder(store):
    async with tarry.connect(store) as client:
        run = await owned_run(client.store, "first")
        await query(store, "UPDATE tarry.runs SET owner = 'second'")
        for write in (flush(run), Release(Fence.of(run), None)):
            assert await client.store.call(write) == Stale(went_back=True)
        assert (await reading.run(client.store, run.id)).owner == "second"


async def test_failover_to_a_replica_that_is_behind(wf, ledger, caplog):
    if postgres.binaries() is None:
        pytest.skip(postgres.MISSING)
    server = postgres.Server(durable=False)

    @wf.workflow
    async def sleeper() -> str:
        await Note.wait("wake")
        return "woke"

    try:
        async with tarry.Worker(wf, server.url, lease="1h"):
            run, forgotten = await started(ledger), await started(sleeper)
            await asyncio.to_thread(server.take_replica)
            await send_all("lost 1", "lost 2")
            await Note().resume("wake")
            await asyncio.gather(result(forgotten), until_logged(run, "step_completed", 2))
            await asyncio.to_thread(server.fail_over)
            await send_all("later 1", "later 2", "later 3", "end")
            await Note().resume("wake")
            assert await result(run) == ["later 1", "later 2", "later 3"]
            assert await result(forgotten) == "woke"
    finally:
        server.remove()
    assert "store_went_back" in caplog.text
