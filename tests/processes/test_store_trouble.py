"""A store that is locked, full, restarted, behind a pooler, or new to many processes at once."""

import asyncio
import resource
import signal
from contextlib import asynccontextmanager, suppress

import asyncpg
import pytest

import tarry
import tarry.store.postgres.backend
from tarry.store.rules.sending import Send
from tests.processes import app
from tests.processes.app import Note
from tests.processes.cluster import Trap
from tests.support import postgres
from tests.support.databases import be_impatient, is_sqlite, query
from tests.support.older import make_format_1
from tests.support.waiting import result, until_logged


async def test_paused_lock_holder_gives_the_others_an_error_and_loses_nothing(cluster, monkeypatch):
    await cluster.worker()
    run = await tarry.start(app.collect, "inbox")
    await tarry.get_hook_by_token("inbox", wait=20)
    paused = cluster.client(
        send_until_accepted, "inbox", 1, trap=Trap(Send, 1, "during", signal.SIGSTOP)
    )
    await paused.until_stopped()
    with monkeypatch.context() as patch:
        be_impatient(patch)
        with pytest.raises(tarry.StoreError):
            await impatient_resume(cluster.store)
    paused.go_on()
    await paused.answer()
    await Note(2).resume("inbox", resume_id="2")
    await Note("end").resume("inbox")
    assert sorted(await result(run)) == [1, 2]


async def impatient_resume(store):
    async with tarry.connect(store):
        await Note(2).resume("inbox", resume_id="2")


async def send_until_accepted(token, value):
    while True:
        with suppress(tarry.StoreError):
            return await Note(value).resume(token, resume_id=str(value), wait=20)


@asynccontextmanager
async def full_disk(store, *children):
    """On SQLite the kernel refuses these processes' writes. PostgreSQL gives its own error."""
    if is_sqlite(store):
        for child in children:  # room for their warnings, and for no page of the database
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))
        yield
        for child in children:
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return
    postgres.execute(
        store,
        """CREATE FUNCTION tarry.no_room() RETURNS trigger LANGUAGE plpgsql
           AS $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;
           CREATE TRIGGER no_room BEFORE INSERT OR UPDATE ON tarry.runs_v2
           FOR EACH ROW EXECUTE FUNCTION tarry.no_room()""",
    )
    try:
        yield
    finally:
        postgres.execute(store, "DROP FUNCTION tarry.no_room CASCADE")


async def resume_when_told(tell, store):
    async with tarry.connect(store):
        tell("open")
        await app.until_open()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(tarry.StoreError) as refusal:
            be_impatient(patch)
            await Note(1).resume("token", resume_id="id")
        tell(str(refusal.value))
        await app.until_open("room")
        await Note(1).resume("token", resume_id="id")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
async def test_full_disk_refuses_clients_and_holds_workers_until_there_is_room(cluster):
    worker = await cluster.worker()
    waiting = await tarry.start(app.hold, "token")
    busy = await tarry.start(app.quick_then_gated)
    await until_logged(waiting, "hook_created")
    await app.until_recorded("gated")
    sender = cluster.spawn(resume_when_told, cluster.store)
    await sender.answer()
    async with full_disk(cluster.store, worker, sender):
        app.open_gate()
        assert "failed" in await sender.answer()
        await worker.until_warned("store_error")
        assert await busy.status() == "running"
    app.open_gate("room")
    assert await result(busy) == [worker.pid, worker.pid]
    assert len(app.recorded("gated")) == 1
    assert await result(waiting) == [1]


async def keep_sending(token):
    sent = 0
    while not (app.folder / "gate").exists():
        await send_until_accepted(token, sent)
        app.record("sent")
        sent += 1
        await asyncio.sleep(0.01)
    await send_until_accepted(token, "end")
    return sent


async def check_load_across(cluster, *upsets):
    """Two workers and two senders carry on through each upset, and every payload arrives once."""
    async with tarry.connect(cluster.store):
        workers = [await cluster.worker(), await cluster.worker()]
        runs = [await tarry.start(app.collect_across_logs, token, [], 1) for token in "ab"]
        senders = [cluster.client(keep_sending, token) for token in "ab"]
        for upset in upsets:
            await app.until_recorded("sent", len(app.recorded("sent")) + 20)
            await upset()
        await app.until_recorded("sent", len(app.recorded("sent")) + 20)
        app.open_gate()
        for run, sender in zip(runs, senders, strict=True):
            assert (await result(run))[0] == list(range(await sender.answer()))
        assert all(worker.is_alive for worker in workers)


@pytest.fixture
def own_server():
    if postgres.binaries() is None:
        pytest.skip(postgres.MISSING)
    server = postgres.Server(durable=False)  # its files outlive its crash, if not the machine's
    yield server
    server.remove()


async def test_postgres_crashing_and_restarting_under_load_loses_nothing(cluster_on, own_server):
    async def restart(mode):
        await asyncio.to_thread(own_server.stop, mode)
        await asyncio.to_thread(own_server.start)

    cluster = cluster_on(own_server.url)
    await check_load_across(cluster, lambda: restart("immediate"), lambda: restart("fast"))


async def test_everything_works_behind_pgbouncer_in_transaction_mode(
    cluster_on, pgbouncer, blank_postgres
):
    cluster = cluster_on(pgbouncer)

    async def kill_a_worker():
        await (await cluster.victim()).kill()

    async def end_the_pools_sessions():
        await query(
            blank_postgres,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE datname = current_database() AND pid <> pg_backend_pid()",
        )

    await check_load_across(cluster, kill_a_worker, end_the_pools_sessions)
    names = ("jit", *tarry.store.postgres.sessions.SETTINGS)
    changed_settings = f"SELECT FROM pg_settings WHERE setting <> reset_val AND name IN {names}"
    connection = await asyncpg.connect(pgbouncer, statement_cache_size=0)
    try:
        for _ in range(6):  # the pool's other users find its sessions as they were
            assert await connection.execute(changed_settings) == "SELECT 0"
            assert await connection.execute("SELECT FROM pg_prepared_statements") == "SELECT 0"
    finally:
        await connection.close()


async def open_with_the_others(tell, store):
    tell("ready")
    await app.until_open()
    async with tarry.Worker(tarry.Workflows(), store):
        return (await tarry.start(app.where)).run_id


@pytest.mark.parametrize("store_is", ["new", "due for a migration"])
async def test_processes_that_open_a_store_at_once_all_succeed(cluster_on, blank_store, store_is):
    if store_is != "new":
        await make_format_1(blank_store)
    cluster = cluster_on(blank_store)
    openers = [cluster.spawn(open_with_the_others, blank_store) for _ in range(8)]
    for opener in openers:
        await opener.answer()
    app.open_gate()
    started = sorted([(await opener.answer(),) for opener in openers])
    stored = await query(blank_store, "SELECT id FROM tarry.runs ORDER BY id")
    assert set(started) <= set(stored)
    assert len(stored) == len(started) + (0 if store_is == "new" else 9)
