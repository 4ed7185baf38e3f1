"""Stores as the first release left them."""

import shutil
import sqlite3
from contextlib import closing

import asyncpg

from tarry.store import sql
from tests.fixtures import format_1
from tests.support.databases import is_sqlite, path_of


async def make_format_1(store):
    """Fills a blank store from the fixture. Both kinds of store hold the same rows."""
    if is_sqlite(store):
        shutil.copy(format_1.DATABASE, path_of(store))
        return
    connection = await asyncpg.connect(store)
    await connection.execute(
        "CREATE SCHEMA tarry; CREATE TABLE tarry.format (version BIGINT NOT NULL);"
        "INSERT INTO tarry.format VALUES (1);" + ";".join(sql.migration("postgres", 0, upto=1))
    )
    uri = f"{format_1.DATABASE.as_uri()}?immutable=1"
    with closing(sqlite3.connect(uri, uri=True)) as fixture:
        for (table,) in fixture.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            rows = fixture.execute(f"SELECT * FROM {table}").fetchall()
            await connection.copy_records_to_table(table, schema_name="tarry", records=rows)
    await connection.close()
