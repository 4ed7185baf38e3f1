"""Reaching under a store: plain SQL, a store not yet made, and a short patience."""

import asyncio
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

import tarry.store.postgres.backend  # noqa: F401  (so that `be_impatient` finds it)
from tarry.model.events import FORMAT
from tarry.store import rows, sql
from tests.support import postgres

TABLES = [table for table in rows.TABLES if table is not rows.CharterRow]


def is_sqlite(store):
    return store.startswith("sqlite:")


def path_of(store):
    return Path(store.removeprefix("sqlite:///"))


def spelt_for(store, statement, format=FORMAT):
    return sql.in_dialect(statement, "sqlite" if is_sqlite(store) else "postgres", format)


async def query(store, statement, format=FORMAT):
    """The rows of one statement, in which tables are named `tarry.runs` and so on."""
    statement = spelt_for(store, statement, format)
    if is_sqlite(store):
        with closing(sqlite3.connect(path_of(store), isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
    connection = await asyncpg.connect(store)
    try:
        return [tuple(row) for row in await connection.fetch(statement)]
    finally:
        await connection.close()


async def run_script(store, script):
    """Several statements in one transaction."""
    if not is_sqlite(store):
        return await asyncio.to_thread(postgres.execute, store, script)
    with closing(sqlite3.connect(path_of(store), isolation_level=None)) as connection:
        connection.executescript(f"BEGIN IMMEDIATE; {script}; COMMIT")


async def refuse_rows(store, table, condition):
    """Has the database refuse each new row of the table for which the SQL `condition` holds."""
    if is_sqlite(store):
        guard = f"WHEN {condition} BEGIN SELECT RAISE(ABORT, 'refused by the test'); END"
    else:
        await run_script(
            store,
            "CREATE OR REPLACE FUNCTION tarry.refuse() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE 'refused by the test'; END $$",
        )
        guard = f"FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION tarry.refuse()"
    on_table = spelt_for(store, f"CREATE TRIGGER refuse_{table} BEFORE INSERT ON tarry.{table}")
    await run_script(store, f"{on_table} {guard}")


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
