"""A URL means what it means to psql, or is refused by name."""

import os
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import pytest
import trustme

import tarry
from tarry.runtime.loop import internals
from tarry.store import reading
from tarry.store.postgres import url as postgres_url
from tests.store.support import start
from tests.support import postgres


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture(autouse=True)
def nothing_inherited(monkeypatch, tmp_path):
    for name in [each for each in os.environ if each.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def spelt(store):
    parts = urlsplit(store)
    return lambda form: form.format(port=parts.port, db=parts.path[1:], closed=postgres.free_port())


async def ask(opened, statement):
    return await opened.backend._reader.use(lambda connection: connection.fetchval(statement))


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


WHERE_AM_I = (
    "SELECT concat_ws(' ', current_database(), current_user, inet_server_port(), "
    "current_setting('application_name'), current_setting('work_mem'))"
)
SERVICES = "[shop]\nhost=127.0.0.1\nport={port}\nuser=postgres\ndbname={db}\n"


@pytest.mark.parametrize(
    ("form", "environment"),
    [
        ("postgres@127.0.0.1:{port}/?dbname={db}", {}),
        ("postgres@127.0.0.1:{port}/template0?dbname={db}", {}),
        ("postgres@127.0.0.1:{port}?dbname=wrong&dbname={db}", {}),
        ("stranger@127.0.0.1:{closed}/{db}?port={port}&user=postgres", {}),
        ("postgres@%2Fnowhere:{port}/{db}?host=127.0.0.1", {}),
        ("postgres@/{db}?host=/nowhere&host=127.0.0.1&port={port}", {}),
        ("postgres@/{db}?host=/nowhere,127.0.0.1&port={closed},{port}", {}),
        ("postgres@127.0.0.1:{closed},127.0.0.1:{port}/{db}", {"PGPORT": "{closed}"}),
        ("postgres@db.invalid:{port}/{db}?hostaddr=127.0.0.1", {}),
        ("postgres@127.0.0.1:{port}/{db}?application_name=a+b%20c", {"PGAPPNAME": "other"}),
        ("postgres@127.0.0.1:{port}/{db}?options=-c%20work_mem%3D7MB", {}),
        ("postgres@127.0.0.1:{port}/{db}?keepalives_idle=9&gssencmode=disable&sslsni=1", {}),
        (
            "",
            {"PGHOST": "127.0.0.1", "PGPORT": "{port}", "PGUSER": "postgres", "PGDATABASE": "{db}"},
        ),
        ("postgres@127.0.0.1/{db}", {"PGPORT": "{port}", "PGOPTIONS": "-c work_mem=5MB"}),
        ("?service=shop", {"PGDATABASE": "template0"}),
        ("?application_name=own", {"PGSERVICE": "shop"}),
    ],
)
async def test_url_leads_where_psql_goes(
    open_store, spelt, monkeypatch, tmp_path, form, environment
):
    (tmp_path / ".pg_service.conf").write_text(spelt(SERVICES))
    for name, value in ({"PGAPPNAME": "shop"} | environment).items():
        monkeypatch.setenv(name, spelt(value))
    url = spelt(f"postgresql://{form}")
    psql = [postgres.binaries() / "psql", "-XAtc", WHERE_AM_I, url]
    expected = subprocess.run(psql, capture_output=True, text=True, check=True).stdout.strip()
    assert await ask(await open_store(url), WHERE_AM_I) == expected


@pytest.mark.parametrize(
    "form",
    [
        "postgresql+asyncpg://postgres@/{db}?host=127.0.0.1:{port}&host=127.0.0.1:{closed}",
        "postgresql://postgres@/{db}?host=127.0.0.1:{closed}&host=127.0.0.1:{port}",
        "postgresql+psycopg://postgres@/{db}?host=127.0.0.1&host=/nowhere&port={port}",
        "postgresql+psycopg://postgres@127.0.0.1:{port}/{db}?options=-c+work_mem%3D7MB",
        "postgresql://postgres@127.0.0.1:{closed},127.0.0.1:{port}/{db}?load_balance_hosts=random",
    ],
)
async def test_sqlalchemys_and_newer_forms_reach_the_store(one, open_store, spelt, form):
    run_id = await one.call(start())
    assert (await reading.run(await open_store(spelt(form)), run_id)).id == run_id


async def test_silent_first_host_is_waited_for_once(open_store, spelt):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{{port}}"
        opened = await open_store(spelt(f"postgresql://postgres@{hosts}/{{db}}?connect_timeout=2"))
        assert await reading.run(opened, await opened.call(start()))
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


async def test_each_host_that_will_not_do_is_named_with_its_cause(spelt):
    url = spelt(
        "postgresql://postgres@127.0.0.1:{closed},127.0.0.1:{port}/{db}"
        "?options=-c%20default_transaction_read_only%3Don"
    )
    with pytest.raises(tarry.StoreError, match=spelt("Connect call failed.*:{port}: it is read-")):
        await tarry.connect(url).__aenter__()


@pytest.mark.parametrize(("query", "idle"), [("", 20), ("?keepalives_idle=7", 7)])
@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="This system names it otherwise.")
async def test_idle_connection_is_kept_alive(open_store, store, query, idle):
    end = internals.socket_of((await open_store(store + query)).backend._main.link._connection)
    assert end.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert end.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == idle


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("connect_timeout=3s", "connect_timeout"),
        ("keepalives=True", "keepalives"),
        ("sslmode=", "sslmode"),
        ("sslMode=require", "sslMode"),
        ("sslrootcert=system&sslmode=require", "sslrootcert"),
        ("channel_binding=require&sslmode=disable", "channel_binding"),
        ("channel_binding=require&host=/run/postgresql", "channel_binding"),
        ("channel_binding=required", "channel_binding"),
        ("gssencmode=require", "gssencmode"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("requirepeer=postgres", "requirepeer"),
        ("sslcrldir=/etc", "sslcrldir"),
        ("replication=database", "replication"),
        ("target_session_attrs=standby", "target_session_attrs"),
        ("hostaddr=127.0.0.1&sslmode=verify-full", "hostaddr"),
        ("host=a,b,c&port=1,2", "port"),
        ("service=undefined", "undefined"),
    ],
)
def test_option_that_cannot_be_obeyed_is_refused_by_name(query, named):
    with pytest.raises(tarry.StoreError, match=named):
        postgres_url.parse(f"postgresql://u@db/shop?{query}")


def test_old_variable_demands_encryption_too(monkeypatch):
    monkeypatch.setenv("PGREQUIRESSL", "1")
    assert postgres_url.parse("postgresql://db/shop").options["sslmode"] == "require"


def test_name_is_that_of_the_database_reached():
    address = postgres_url.parse("postgresql://u:hunter2@a,[::1]:7/wrong?dbname=shop&user=v")
    assert address.name == "postgresql://v@a,[::1]:7/shop"
    assert "hunter2" not in repr(address)


@pytest.fixture(scope="module")
def secured(postgres_database):
    """A server whose certificate is for 127.0.0.1, with the files of its signer and of another."""
    server, signer = postgres.Server(durable=False), trustme.CA()
    certificate = signer.issue_cert("127.0.0.1")
    for name, pem in {
        "data/server.crt": certificate.cert_chain_pems[0],
        "data/server.key": certificate.private_key_pem,
        "signer.pem": signer.cert_pem,
        "stranger.pem": trustme.CA().cert_pem,
    }.items():
        pem.write_to_path(server.folder / name)
        (server.folder / name).chmod(0o600)
        if postgres.UNPRIVILEGED:
            shutil.chown(server.folder / name, **postgres.UNPRIVILEGED)
    postgres.execute(server.url, "ALTER SYSTEM SET ssl = on")
    server.stop("fast")
    server.start()
    yield server
    server.remove()


DEMANDS = [
    ("?sslrootcert=system", {}),
    ("?sslrootcert=system&sslmode=verify-full&ssl_min_protocol_version=tlsv1.3", {}),
    ("?sslmode=require&channel_binding=require", {}),
    ("", {"PGCHANNELBINDING": "require"}),
    ("", {"PGSSLROOTCERT": "system"}),
]


@pytest.mark.parametrize(("query", "environment"), DEMANDS)
async def test_server_is_verified_against_the_systems_signers(
    open_store, secured, store, monkeypatch, query, environment
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SSL_CERT_FILE", str(secured.folder / "signer.pem"))
    opened = await open_store(secured.url + query)
    assert await ask(opened, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
    with pytest.raises(tarry.StoreError, match="mismatch"):
        await open_store(secured.url.replace("127.0.0.1", "localhost") + query)
    with pytest.raises(tarry.StoreError, match="SSL"):
        await open_store(store + query)
    monkeypatch.setenv("SSL_CERT_FILE", str(secured.folder / "stranger.pem"))
    with pytest.raises(tarry.StoreError, match="verify failed"):
        await open_store(secured.url + query)


async def test_channel_binding_takes_the_signer_that_the_url_names(open_store, secured):
    url = f"{secured.url}?channel_binding=require&sslrootcert={secured.folder}"
    assert await (await open_store(f"{url}/signer.pem")).call(start())
    with pytest.raises(tarry.StoreError, match=r"verify failed.*channel_binding"):
        await open_store(f"{url}/stranger.pem")
    with pytest.raises(tarry.StoreError, match=r"no file .*absent\.pem, which sslrootcert="):
        await open_store(f"{url}/absent.pem")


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
        ("postgresql://postgres:hunter2@{host}/postgres?ssl=true", "SSL"),
        ("postgresql://postgres:hunter2@{host}/postgres?ssl=require", "SSL"),
        ("postgresql://postgres:hunter2@{host}/postgres?requiressl=1", "SSL"),
    ],
)
async def test_failure_to_connect_names_its_cause_and_no_password(store, url, cause):
    with pytest.raises(tarry.StoreError, match=cause) as refusal:
        await tarry.connect(url.format(host=urlsplit(store).netloc.partition("@")[2])).__aenter__()
    assert "hunter2" not in repr(refusal.value)
    assert refusal.value.__cause__ is refusal.value.__context__ is None
