from urllib.parse import urlsplit

import pytest

from tests.support import postgres
from tests.support.commands import Tarry
from tests.support.databases import blank_postgres, blank_store  # noqa: F401
from tests.support.pgbouncer import pgbouncer  # noqa: F401


@pytest.fixture(autouse=True)
def no_keys_inherited(monkeypatch):
    monkeypatch.delenv("TARRY_ENCRYPTION_KEYS", raising=False)


@pytest.fixture
def cli(store, monkeypatch):
    return Tarry(store, monkeypatch)


@pytest.fixture
def other_postgres(postgres_database):
    """A blank database beside the tests' usual one."""
    name = f"{urlsplit(postgres_database).path[1:]}_app"
    postgres.execute(postgres_database, f"CREATE DATABASE {name}")
    yield f"{postgres_database}_app"
    postgres.execute(postgres_database, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def other_sqlite(tmp_path):
    return f"sqlite:///{tmp_path / 'app.db'}"


@pytest.fixture(params=["other_sqlite", "other_postgres"], ids=["app_sqlite", "app_postgres"])
def database(request):
    """The application's own, which is not the store."""
    return request.getfixturevalue(request.param)
