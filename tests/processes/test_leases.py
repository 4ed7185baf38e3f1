"""A worker keeps its lease while its loop turns and its store can be reached."""

import asyncio
import os
import shutil
import sys
import threading
import time

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.postgres import sessions, uplink
from tarry.store.postgres.clock import ServerClock
from tarry.worker import crowding
from tarry.worker.lease import SAFE_SHARE
from tests.processes import app
from tests.store.support import renewal
from tests.support.databases import be_impatient, path_of, query
from tests.support.proxy import proxy  # noqa: F401
from tests.support.waiting import result, until

LEASE = 2


def nothing():
    return tarry.Workflows()


async def outlasts(store, worker, upset=None, lease=LEASE):
    """Waits for more renewals than a lease has, after which a step of the worker must finish."""
    run = await tarry.start(app.at_most_once)
    await app.until_recorded("gated")
    if upset is not None:
        await upset()
    renewals, began = set(), time.monotonic()

    async def has_been_renewed():
        rows = await query(store, f"SELECT lease_until FROM tarry.workers WHERE pid = {worker.pid}")
        renewals.update(rows)
        assert rows
        return len(renewals) > 2 and time.monotonic() > began + 1.5 * lease

    await until(has_been_renewed)
    return run


@pytest.mark.parametrize("which", range(3), ids=["writer", "doorbell", "reader"])
async def test_one_silent_connection(cluster_on, postgres_store, proxy, which):  # noqa: F811
    worker = await cluster_on(proxy.url).worker(lease=LEASE)
    await cluster_on(postgres_store).worker(nothing, lease=LEASE)

    async def silence():
        proxy.silent.add(proxy.connections[which])

    async with tarry.connect(postgres_store):
        run = await outlasts(postgres_store, worker, silence)
        proxy.connections[which].close()
        app.open_gate()
        assert await result(run) == worker.pid


async def test_sessions_that_are_ended_come_back(cluster_on, postgres_store):
    cluster = cluster_on(postgres_store)
    worker = await cluster_on(f"{postgres_store}?application_name=victim").worker()
    await cluster.worker(nothing)
    sessions = "FROM pg_stat_activity WHERE application_name = 'victim'"
    async with tarry.connect(postgres_store):
        run = await tarry.start(app.at_most_once)
        await app.until_recorded("gated")
        began = time.monotonic()
        while time.monotonic() < began + 2:
            await until(
                lambda: query(postgres_store, f"SELECT pg_terminate_backend(pid) {sessions}")
            )
            await asyncio.sleep(0.3)
        app.open_gate()
        assert await result(run) == worker.pid


def on_a_clock_that_steps():
    def stepped(now):
        return lambda *args: now(*args) + (app.folder / "step").exists() * 60 * per_second[now]

    per_second = {time.time_ns: 10**9, ServerClock.now: 10**6}
    time.time_ns, ServerClock.now = stepped(time.time_ns), stepped(ServerClock.now)
    return app.wf


def observing_that_clock():
    on_a_clock_that_steps()
    return nothing()


async def test_a_step_of_the_clock(cluster):
    worker = await cluster.worker(on_a_clock_that_steps, lease=4)
    await cluster.worker(observing_that_clock, lease=0.2)

    async def step():
        app.open_gate("step")

    run = await outlasts(cluster.store, worker, step, lease=0)
    app.open_gate()
    assert await result(run) == worker.pid


async def test_a_deleted_doorbell(cluster_on, sqlite_store):
    cluster = cluster_on(sqlite_store)
    async with tarry.connect(sqlite_store):
        worker = await cluster.worker(lease=LEASE)

        async def delete():
            shutil.rmtree(f"{path_of(sqlite_store)}-bells")
            await cluster.worker(nothing)

        run = await outlasts(sqlite_store, worker, delete, lease=0)
        assert os.path.exists(f"{path_of(sqlite_store)}-bells/{worker.worker_id}")
        app.open_gate()
        assert await result(run) == worker.pid


def beside_busy_threads():
    def burn():
        while not (app.folder / "burn").exists():
            time.sleep(0.05)
        while not stop.is_set():
            sum(range(20_000))

    def watch():
        while not (app.folder / "gate").exists():
            time.sleep(0.05)
        stop.set()

    stop = threading.Event()
    for target in [burn] * 32 + [watch]:
        threading.Thread(target=target, daemon=True).start()
    return app.wf


async def test_cpu_bound_threads(cluster):
    worker = await cluster.worker(beside_busy_threads, lease=4)
    await cluster.worker(nothing, lease=4)

    async def burn():
        app.open_gate("burn")

    run = await outlasts(cluster.store, worker, burn, lease=4)
    app.open_gate()
    assert await result(run) == worker.pid


def test_threads_switch_quickly_only_until_the_crowd_has_been_gone_for_a_while(monkeypatch):
    usual, crowd = sys.getswitchinterval(), crowding.Crowding()
    crowd.woke(1)
    crowd.woke(0)
    assert sys.getswitchinterval() < usual / 10
    monkeypatch.setattr(crowding, "_CALM_SECONDS", -1)
    crowd.woke(0)
    assert sys.getswitchinterval() == pytest.approx(usual, rel=0.01)


@pytest.mark.parametrize("is_foreseen", [True, False])
async def test_a_slow_upload(wf, postgres_store, proxy, monkeypatch, caplog, is_foreseen):  # noqa: F811
    """Each commit of it takes longer than both the lease and the store's patience."""
    be_impatient(monkeypatch, 0.3)
    monkeypatch.setattr(
        sessions, "FOR_THE_SESSION", "SET idle_in_transaction_session_timeout = 300"
    )
    monkeypatch.setattr(uplink, "_USUAL_RATE", 2**17 if is_foreseen else 2**20)
    attempts = []

    @wf.step
    async def download() -> bytes:
        attempts.append(None)
        return os.urandom(2**19)

    @wf.workflow
    async def archive() -> int:
        return len(await download())

    proxy.upload_bytes_per_second = 2**18
    async with tarry.Worker(wf, proxy.url, lease=1.5), tarry.Worker([], postgres_store, lease=1.5):
        assert await result(await tarry.start(archive)) == 2**19
    assert (len(attempts), "lease_lost" in caplog.text) == (1, False)


async def test_a_step_of_the_clock_ends_no_lease_that_its_worker_still_trusts(sqlite_store):
    async def is_given_up():
        return "silent" not in [row.id for row in await reading.workers(client.store)]

    async with tarry.connect(sqlite_store) as client:
        await client.store.call(renewal("silent", lease=2 * SECOND))
        renewed_at = time.monotonic()
        await query(sqlite_store, "UPDATE tarry.workers SET lease_until = 1")
        async with tarry.Worker(tarry.Workflows(), sqlite_store):
            await until(is_given_up)
        assert time.monotonic() > renewed_at + 2 * SAFE_SHARE
