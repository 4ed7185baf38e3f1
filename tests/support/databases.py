"""Reaching under a store: plain SQL, a store not yet made, and a short patience."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

import tarry.store.postgres.backend  # noqa: F401  (so that `be_impatient` finds it)
from tests.support import postgres


def is_sqlite(store):
    return store.startswith("sqlite:")


def path_of(store):
    return Path(store.removeprefix("sqlite:///"))


async def query(store, statement):
    """The rows of one statement, in which tables are named `tarry.runs` and so on."""
    if is_sqlite(store):
        with closing(sqlite3.connect(path_of(store), isolation_level=None)) as connection:
            return connection.execute(statement.replace("tarry.", "")).fetchall()
    connection = await asyncpg.connect(store)
    try:
        return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()


@pytest.fixture
def blank_postgres(postgres_store):
    """A database without tarry's schema. Whatever the test makes of it is dropped."""
    postgres.execute(postgres_store, "DROP SCHEMA IF EXISTS tarry CASCADE")
    yield postgres_store
    postgres.execute(postgres_store, "DROP SCHEMA IF EXISTS tarry CASCADE")


@pytest.fixture(params=["sqlite_store", "blank_postgres"], ids=["sqlite", "postgres"])
def blank_store(request):
    return request.getfixturevalue(request.param)


def be_impatient(monkeypatch, seconds=0.2):
    """From now on this process gives up on a store after `seconds`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tarry.") and "PATIENCE_SECONDS" in vars(module):
            monkeypatch.setattr(module, "PATIENCE_SECONDS", seconds)
