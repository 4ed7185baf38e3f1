"""SQLite's own traps: its files, its locks, its thread, and the pipes beside it."""

import fcntl
import logging
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from functools import partial

import psutil
import pytest

import tarry
from tarry.store import reading
from tarry.store.sqlite.lock import WriteLock
from tarry.store.sqlite.thread import SqliteThread
from tarry.store.waking.notices import StreamWritten
from tests.fixtures import format_1
from tests.store.support import Apply, owned_run, send, start
from tests.support.databases import be_impatient, path_of
from tests.support.waiting import until


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


def is_locked(store):
    with open(f"{path_of(store)}-lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def on_writer(opened, job):
    return opened.backend._writer.call(lambda file: job(file.connection()))


async def test_every_file_of_a_new_store_is_its_owners_alone(open_store, store, tmp_path):
    umask = os.umask(0)
    try:
        await (await open_store(store)).call(start())
    finally:
        os.umask(umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes.pop("tarry.db-bells") == 0o700
    assert {"tarry.db", "tarry.db-wal", "tarry.db-shm", "tarry.db-lock"} < modes.keys()
    assert set(modes.values()) == {0o600}


async def test_commits_are_synced_to_the_disk(one):
    def settings(connection):
        names = ("journal_mode", "synchronous", "fullfsync")
        return [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in names]

    assert await on_writer(one, settings) == ["wal", 2, 1]


async def test_lock_file_is_held_from_a_transactions_start_to_its_commit(one, store):
    seen = []
    watch = lambda text: seen.append((text.split()[0], is_locked(store)))  # noqa: E731
    await on_writer(one, lambda connection: connection.set_trace_callback(watch))
    await one.call(start())
    assert (seen[0], seen[-1]) == (("BEGIN", True), ("COMMIT", True))
    assert not is_locked(store)


async def test_lock_file_is_held_around_the_checkpoint_of_the_last_close(one, store, monkeypatch):
    await one.call(start())
    wal, release, wal_at_release = f"{path_of(store)}-wal", WriteLock.__exit__, []

    def noting(lock, *error):
        wal_at_release.append(os.path.exists(wal))
        release(lock, *error)

    monkeypatch.setattr(WriteLock, "__exit__", noting)
    await one.close()
    assert wal_at_release[-1] is False


async def test_held_lock_fails_writes_in_time_and_leaves_reads_alone(one, store, monkeypatch):
    run_id, refused = await one.call(start()), start()
    with closing(WriteLock(path_of(store))) as lock, lock, monkeypatch.context() as patch:
        be_impatient(patch, 0.05)
        with pytest.raises(tarry.StoreError, match=r"locked.*tarry\.db-lock"):
            await one.call(refused)
        assert (await reading.run(one, run_id)).id == run_id
    with pytest.raises(tarry.RunNotFoundError):
        await reading.run(one, refused.run.run_id)
    assert await one.call(refused) == refused.run.run_id


async def test_second_client_in_a_process_does_not_drop_the_firsts_locks(one, other, store):
    await one.call(start())
    await other.close()
    # Whoever closes the file and sees no other lock on it deletes the write-ahead log.
    visit = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('SELECT * FROM runs_v2')"
    )
    subprocess.run(
        [sys.executable, "-c", f"{visit}.fetchall(); c.close()", path_of(store)], check=True
    )
    assert os.path.exists(f"{path_of(store)}-wal")


async def test_full_database_rolls_back_whole_and_works_again_with_room(one, monkeypatch):
    run = await owned_run(one, token="t")
    large = send("t", "id", bytes(2**20))
    await on_writer(one, lambda connection: connection.execute("PRAGMA max_page_count = 1"))
    with monkeypatch.context() as patch, pytest.raises(tarry.StoreError, match="disk is full"):
        be_impatient(patch, 0.05)
        await one.call(large)
    await on_writer(one, lambda connection: connection.execute("PRAGMA max_page_count = 99999"))
    await one.call(large)
    assert (await reading.run(one, run.id)).mail_end == 1


async def test_transaction_is_one_hop_to_the_thread(one, monkeypatch):
    await owned_run(one, token="t")
    hops, post = [], SqliteThread.post
    monkeypatch.setattr(SqliteThread, "post", lambda *given: hops.append(post(*given)))
    await one.call(send("t", "id"))
    assert len(hops) == 1


async def test_debug_logging_shows_no_parameter(one, caplog):
    caplog.set_level(logging.DEBUG)
    await owned_run(one, token="secret-token")
    await one.call(send("secret-token", "id", "secret-payload"))
    await reading.token(one, "secret-token")
    assert "hook_created" in caplog.text
    assert "secret-" not in caplog.text


def test_client_that_is_never_closed_does_not_hang_the_exit(store):
    program = "import asyncio, sys, tarry; asyncio.run(tarry.connect(sys.argv[1]).__aenter__())"
    assert subprocess.run([sys.executable, "-c", program, store], timeout=60).returncode == 0


async def test_online_backup_is_a_store(one, open_store, store, tmp_path):
    run_id, copy = await one.call(start()), tmp_path / "copy.db"
    with closing(sqlite3.connect(path_of(store))) as connection:
        connection.execute("VACUUM INTO ?", [str(copy)])
    assert (await reading.run(await open_store(copy), run_id)).id == run_id


async def test_doorbell_works_under_a_path_too_long_for_a_socket(open_store, tmp_path):
    folder = tmp_path / ("deep " * 40)
    folder.mkdir()
    ringer, listener = await open_store(folder / "s.db"), await open_store(folder / "s.db")
    heard = []
    listener.switchboard.listen(StreamWritten, "run", heard.append)
    await ringer.call(Apply(lambda tx: tx.notify(StreamWritten("run"))))
    assert await until(lambda: heard) == [StreamWritten("run")]


async def test_process_that_does_not_read_its_doorbell_holds_nobody_up(one, other):
    for _ in range(20):  # with the loop never turning, far more than a pipe holds
        one.backend.doorbell.send([StreamWritten(f"{n:026}") for n in range(1000)])
    assert not one.backend.doorbell.is_gone(other.id)
    other.backend.doorbell._let_go()  # as by kill -9
    assert one.backend.doorbell.is_gone(other.id)


async def test_a_dead_process_is_known_to_later_ones_for_an_hour(one, other, open_store, store):
    other.backend.doorbell._let_go()
    await open_store(path_of(store))
    assert (await open_store(path_of(store))).backend.doorbell.is_gone(other.id)
    (grave,) = path_of(f"{store}-bells").glob(".*")
    os.utime(grave, (0, 0))
    await open_store(path_of(store))
    assert not grave.exists()


async def test_cleared_doorbell_folder_makes_no_live_process_look_dead(one, other, store):
    for pipe in path_of(f"{store}-bells").iterdir():
        pipe.unlink()
    assert not one.backend.doorbell.is_gone(other.id)
    await one.backend.doorbell.absent({})  # it makes its pipe again
    assert await one.backend.doorbell.absent({other.id: 0}) == set()
    await other.backend.doorbell.absent({})
    heard = []
    one.switchboard.listen(StreamWritten, "run", heard.append)
    await other.call(Apply(lambda tx: tx.notify(StreamWritten("run"))))
    await until(lambda: heard)


async def test_too_old_a_sqlite_is_refused_before_any_file_is_made(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 32, 3))
    with pytest.raises(tarry.StoreError, match=r"needs SQLite 3\.33"):
        await tarry.connect(store).__aenter__()
    assert not list(tmp_path.iterdir())


async def test_idle_process_keeps_no_descriptor_for_those_that_have_left(one, open_store, store):
    before = psutil.Process().num_fds()
    for _ in range(30):
        visitor = await open_store(store)
        await until(partial(one.backend.doorbell._others.get, visitor.id))
        await visitor.close()
    assert psutil.Process().num_fds() < before + 10


WITH_SIGPIPE = """
import asyncio, signal, sys
from tarry.store.locations import backend_for
from tarry.store.store import Store
from tarry.store.waking.notices import StreamWritten

async def main():
    stores = leaving, staying = [Store(backend_for(sys.argv[1])) for _ in range(2)]
    for store in stores:
        await store.open()
    await leaving.close()
    assert staying.backend.doorbell._others
    staying.backend.doorbell.send([StreamWritten("run")])
    assert not staying.backend.doorbell._others
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
asyncio.run(main())
"""


def test_pipe_of_a_process_that_has_left_raises_no_signal(store):
    assert subprocess.run([sys.executable, "-c", WITH_SIGPIPE, store]).returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="It needs root.")
@pytest.mark.parametrize("is_new", [True, False], ids=["new", "restored"])
async def test_what_root_makes_belongs_to_the_stores_user(open_store, store, tmp_path, is_new):
    if not is_new:
        shutil.copy(format_1.DATABASE, path_of(store))
    os.chown(tmp_path if is_new else path_of(store), 4711, 4712)
    async with tarry.Worker(tarry.Workflows(), store):
        await (await open_store(store)).call(start())
        files = {each.name: each.stat() for each in tmp_path.rglob("*")}
    assert {"tarry.db-lock", "tarry.db-bells", "tarry.db-wal"} < files.keys()
    assert {(each.st_uid, each.st_gid) for each in files.values()} == {(4711, 4712)}
