"""PostgreSQL's own traps: pasted URLs, errors that quote secrets, and connections that fail."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.postgres import url as postgres_url
from tarry.store.waking.notices import StreamWritten
from tests.store.support import HOUR, Apply, owned_run, send, start
from tests.support import postgres
from tests.support.databases import be_impatient, query
from tests.support.waiting import until


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.mark.parametrize(
    "form",
    [
        "postgres://postgres@{host}/{database}",
        "postgresql+asyncpg://postgres@{host}/{database}?prepared_statement_cache_size=0",
        "postgresql+psycopg2://postgres:pw@{host}/{database}",
        "POSTGRESQL://postgres:p%40ss%2Fw@{host}/{database}",
        "postgresql://postgres:p@ss@{host}/{database}",
        "  postgresql://postgres@{host}/{database}\n",
        "postgresql://postgres@{host}/{database}?connect_timeout=10&channel_binding=prefer",
        "postgresql://postgres@{host}/{database}?sslmode=disable&application_name=shop",
        "postgresql://postgres@{host}/{database}?ssl=false&schema=public&pgbouncer=true",
        "postgresql://postgres@{host}/{database}?options=-c%20search_path%3Delsewhere",
        "postgresql://{host}/{database}?user=postgres&password=p@ss&keepalives=1",
        "postgresql:///{database}?host={host}&user=postgres",
        "postgresql://postgres@{host},{host}/{database}?target_session_attrs=read-write",
    ],
)
async def test_url_as_people_paste_it_reaches_the_same_store(one, open_store, store, form):
    run_id, parts = await one.call(start()), urlsplit(store)
    pasted = form.format(host=f"{parts.hostname}:{parts.port}", database=parts.path[1:])
    assert (await reading.run(await open_store(pasted), run_id)).id == run_id


@pytest.mark.parametrize("option", ["sslmode=require", "ssl=true", "ssl=require"])
def test_demand_for_encryption_is_passed_on(option):
    address = postgres_url.parse(f"postgresql://u@db/shop?{option}&channel_binding=require")
    assert parse_qs(urlsplit(address.dsn).query) == {"sslmode": ["require"]}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hun/ter2@db/shop",
        "postgresql://user:hun#ter2@db/shop",
        "postgresql://user:hun?ter2@db/shop",
        "postgresql://user:4711?ter2@db/shop",
        "postgresql://user:4711/ter2@db/shop",
        "postgresql://user:4711?a=ter2@db/shop",
        "postgresql://user:hunter2@db:port/shop",
        "postgresql://user:hunter2@[::1/shop",
        "postgresql://user:hunter2@db/shop?connect_timeout=soon",
        "postgresql:/user:hunter2@db/shop",
    ],
)
def test_unreadable_url_is_refused_without_its_password(url):
    with pytest.raises(tarry.StoreError, match="cannot be read") as refusal:
        postgres_url.parse(url)
    assert not any(part in str(refusal.value) for part in ("hun", "ter2", "4711"))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://postgres:hunter2@{host}/missing", 'database "missing" does not exist'),
        ("postgresql://stranger:hunter2@{host}/postgres", 'role "stranger" does not exist'),
        ("postgresql://postgres@{host}/postgres?password=hunter2&colour=red", "colour"),
        ("postgresql://postgres:hunter2@{host}/postgres?sslmode=hunter2", "sslmode"),
        ("postgresql://postgres:hunter2@{host}/postgres?sslmode=require", "SSL"),
    ],
)
async def test_failure_to_connect_names_its_cause_and_no_password(store, url, cause):
    with pytest.raises(tarry.StoreError, match=cause) as refusal:
        await tarry.connect(url.format(host=urlsplit(store).netloc.partition("@")[2])).__aenter__()
    assert "hunter2" not in repr(refusal.value)
    assert refusal.value.__cause__ is refusal.value.__context__ is None


async def test_database_that_cannot_hold_every_token_is_refused(store):
    name = f"{urlsplit(store).path[1:]}_latin"
    postgres.execute(store, f"CREATE DATABASE {name} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    try:
        with pytest.raises(tarry.StoreError, match=r"LATIN1.*UTF8"):
            await tarry.connect(f"{store}_latin").__aenter__()
    finally:
        postgres.execute(store, f"DROP DATABASE {name} WITH (FORCE)")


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
