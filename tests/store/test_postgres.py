"""PostgreSQL's own traps: odd databases, errors that quote secrets, and connections that fail."""

import asyncio
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.waking.notices import StreamWritten
from tests.store.support import HOUR, Apply, owned_run, send, start
from tests.support import postgres
from tests.support.databases import be_impatient, query, refuse_rows
from tests.support.older import make_format_1
from tests.support.waiting import result, until


@dataclass
class Note(tarry.BaseHook):
    text: str


@pytest.fixture
def store(postgres_store):
    return postgres_store


async def test_database_that_cannot_hold_every_token_is_refused(store):
    with (
        database(store, "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0") as latin,
        pytest.raises(tarry.StoreError, match=r"LATIN1.*UTF8"),
    ):
        await tarry.connect(latin).__aenter__()


@contextmanager
def database(beside, settings=""):
    name = f"{urlsplit(beside).path[1:]}_other"
    postgres.execute(beside, f"CREATE DATABASE {name} {settings}")
    try:
        yield f"{beside}_other"
    finally:
        postgres.execute(beside, f"DROP DATABASE {name} WITH (FORCE)")


async def test_names_beyond_ascii_work_in_a_sql_ascii_database(store, wf):
    @wf.step(name="wägen", concurrency=1, per="word", queue="default")
    async def weigh(word: str) -> int:
        return len(word)

    @wf.workflow(name="prüfen 𝄞", concurrency=1, per="word")
    async def check(word: str) -> int:
        await tarry.set_attributes(größe="groß")
        async with Note.wait(token="schlüssel") as hook:
            return await weigh(word + (await hook).text)

    with database(store, "ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0") as legacy:
        async with tarry.connect(legacy):
            run = await tarry.start(check.with_options(group="müller"), "ß")
            await Note("é").post("schlüssel")
        async with tarry.Worker(wf, legacy):
            assert await result(run) == 2
            assert [each.run_id async for each in tarry.list_runs(workflow=check)] == [run.run_id]


@pytest.mark.parametrize("is_older", [False, True], ids=["new", "format_1"])
async def test_database_that_publishes_all_tables_can_hold_a_store(store, wf, is_older):
    @wf.workflow
    async def answer() -> int:
        return 42

    with database(store) as published:
        if is_older:
            await make_format_1(published)
        postgres.execute(published, "CREATE PUBLICATION changes FOR ALL TABLES")
        async with tarry.Worker(wf, published):
            assert await result(await tarry.start(answer)) == 42
        cannot_be_updated = """
            SELECT relname FROM pg_class AS t WHERE relkind = 'r' AND relreplident <> 'f'
            AND relnamespace = 'tarry'::regnamespace
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = t.oid AND indisprimary)
        """
        assert await query(published, cannot_be_updated) == []


@pytest.mark.parametrize(("servers", "own"), [("off", "on"), ("remote_apply", "remote_apply")])
@pytest.mark.parametrize("way", ["blank_postgres", "pgbouncer"])
async def test_commits_are_synchronous_whatever_the_server_says(
    open_store, blank_postgres, pgbouncer, way, servers, own
):
    name = urlsplit(blank_postgres).path[1:]
    postgres.execute(blank_postgres, f"ALTER DATABASE {name} SET synchronous_commit = {servers}")
    try:
        postgres.empty(blank_postgres)  # which ends the pool's sessions
        opened = await open_store(pgbouncer if way == "pgbouncer" else blank_postgres)
        await refuse_rows(
            blank_postgres, "runs", f"current_setting('synchronous_commit') <> '{own}'"
        )
        assert await opened.call(start())
        opened._main.locked_batches = 1
        assert await opened.call(start())
    finally:
        postgres.execute(blank_postgres, f"ALTER DATABASE {name} RESET synchronous_commit")


async def test_connections_that_went_silent_fail_no_call(proxy, open_store, monkeypatch):
    be_impatient(monkeypatch, 1)
    distant = await until(lambda: unless_unavailable(open_store(proxy.url)))
    known = await distant.call(start())
    await reading.run(distant, known)
    proxy.silent.update(proxy.connections)
    started, read = await asyncio.gather(distant.call(start()), reading.run(distant, known))
    assert (read.id, (await reading.run(distant, started)).id) == (known, started)


async def test_drivers_error_does_not_quote_a_key(one, store, monkeypatch):
    await owned_run(one, token="secret-token")
    await one.call(send("secret-token", "id"))
    be_impatient(monkeypatch, 0)
    with pytest.raises(tarry.StoreError, match="duplicate key") as refusal:
        await one.call(send("secret-token", "id", id_is_new=True))
    assert "secret-token" not in repr(refusal.value)
    assert refusal.value.__cause__ is refusal.value.__context__ is None


async def test_store_keeps_to_its_schema_and_to_three_connections(one, store):
    await reading.run(one, await one.call(start()))
    elsewhere = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    assert await query(store, elsewhere) == []
    others = (
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )

    async def are_three():  # the last query's own connection may take a moment to go
        return await query(store, others) == [(3,)]

    assert await until(are_three)


async def test_time_is_the_servers_whatever_this_machine_thinks(open_store, store, monkeypatch):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + HOUR * 1000)
    skewed = await open_store(store)
    assert abs(await skewed.call(Apply(lambda tx: tx.now)) - real() // 1000) < 60 * SECOND


class Cable:
    """A TCP relay to the test's server, which can freeze, be cut, or lose a commit's answer."""

    def __init__(self, store):
        self._server = urlsplit(store)
        self._ends = []
        self.frozen = False
        self.loses_answer_to = self._unheard = None

    async def plug_in(self):
        self.listener = await asyncio.start_server(self._join, "127.0.0.1", 0)
        port = self.listener.sockets[0].getsockname()[1]
        self.url = f"postgresql://postgres:hunter2@127.0.0.1:{port}{self._server.path}"

    async def _join(self, from_client, to_client):
        server = self._server
        from_server, to_server = await asyncio.open_connection(server.hostname, server.port)
        self._ends += [to_client, to_server]
        await asyncio.gather(
            self._relay(from_client, to_server, from_server), self._relay(from_server, to_client)
        )

    async def _relay(self, source, target, answers=None):
        with suppress(ConnectionError):
            while data := await source.read(2**16):
                if source is self._unheard:
                    break
                if self.loses_answer_to and self.loses_answer_to in data:
                    self.loses_answer_to, self._unheard = None, answers
                if not self.frozen:
                    target.write(data)
        target.close()

    def cut(self):
        for end in self._ends:
            end.close()


@pytest.fixture
async def cable(store):
    cable = Cable(store)
    await cable.plug_in()
    yield cable
    cable.listener.close()
    cable.cut()


async def test_commit_whose_answer_is_lost_on_the_wire_happens_once(cable, open_store, one):
    run, distant = await owned_run(one, token="t"), await open_store(cable.url)
    cable.loses_answer_to = b"only-in-the-write"
    request = send("t", "only-in-the-write", id_is_new=True)
    assert (await distant.call(request)).run_id == run.id
    assert request.repeated
    assert (await reading.run(one, run.id)).mail_end == 1


async def test_frozen_server_gives_an_error_and_a_thawed_one_is_used_again(
    cable, open_store, monkeypatch, one
):
    with monkeypatch.context() as patch:
        be_impatient(patch, 0.5)
        distant = await until(lambda: unless_unavailable(open_store(cable.url)))
        await until(lambda: unless_unavailable(distant.call(start())))
        cable.frozen = True
        async with asyncio.timeout(60):
            errors = await asyncio.gather(
                distant.call(start()), reading.workers(distant), return_exceptions=True
            )
    assert all(isinstance(error, tarry.StoreError) for error in errors)
    assert "hunter2" not in repr(errors)
    cable.frozen = False
    assert await reading.run(distant, await distant.call(start()))


async def unless_unavailable(work):
    with suppress(tarry.StoreError):
        return await work


async def test_server_that_is_gone_gives_an_error(cable, open_store, monkeypatch):
    distant = await open_store(cable.url)
    cable.listener.close()
    cable.cut()
    be_impatient(monkeypatch)
    with pytest.raises(tarry.StoreError, match=r"127\.0\.0\.1"):
        await distant.call(start())


async def test_doorbell_listens_again_after_its_connection_is_lost(cable, open_store, one):
    distant, heard = await open_store(cable.url), []
    distant.switchboard.listen(StreamWritten, "again", lambda notice: heard.append(notice.key))
    cable.cut()

    async def notice_is_heard():
        await one.call(Apply(lambda tx: tx.notify(StreamWritten("again"))))
        return heard

    assert (await until(notice_is_heard))[0] == "again"
