"""Checking, creating and migrating the schema `tarry`. Each runs in its caller's transaction."""

from collections.abc import Container

import asyncpg

from tarry.errors import StoreError
from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.backend import LiveWorker
from tarry.store.outbox import tables
from tarry.store.postgres import statements
from tarry.store.postgres.link import Connection

_ONE_AT_A_TIME = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'tarry')})"
_MIGRATION_SECONDS = 3600


async def prepare(connection: Connection, name: str, *, create: bool) -> int:
    """Creates the store if there is none, and returns its format."""
    if format := await _format(connection, name):
        return format
    if not create:
        raise StoreError(f"There is no store in {name}.")
    await connection.execute(_ONE_AT_A_TIME)
    if format := await _format(connection, name):
        return format
    await connection.execute(
        f"{tables.CREATE_SCHEMA};"
        "CREATE TABLE tarry.format (version BIGINT NOT NULL);"
        "INSERT INTO tarry.format VALUES (0)"
    )
    await _migrate_from(connection, name, 0)
    return FORMAT


async def migrate(
    connection: Connection, name: str, dead: Container[str], now: int
) -> list[LiveWorker]:
    async def live_workers(format: int) -> list[LiveWorker]:
        leased = await statements.read(connection, "leased_workers", {"now": now}, format)
        return [LiveWorker(*each) for each in leased if each[0] not in dead]

    await connection.execute(_ONE_AT_A_TIME)
    if (format := await _format(connection, name)) == FORMAT:
        return []
    if live := await live_workers(format):  # seen without a lock, which would hold them up
        return live
    # From here on no older worker can join, or renew a lease that had lapsed.
    await connection.execute(f"LOCK TABLE tarry.{sql.table_name('workers', format)}")
    if not (live := await live_workers(format)):
        await _migrate_from(connection, name, format)
    return live


async def create_outbox(connection: Connection) -> None:
    await connection.execute(_ONE_AT_A_TIME)
    if not await connection.fetch(tables.EXIST["postgres"]):
        await connection.execute(";".join(tables.creating("postgres")))


async def _format(connection: Connection, name: str) -> int:
    rows = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'tarry'")
    if not (names := {row[0] for row in rows}.difference(tables.NAMES)):
        return 0
    if "format" not in names:
        raise StoreError(f"The schema 'tarry' in {name} is not a tarry store.")
    format: int = await connection.fetchval("SELECT version FROM tarry.format")
    sql.check_not_newer(name, format)
    return format


async def _migrate_from(connection: Connection, name: str, format: int) -> None:
    script = [
        *sql.migration("postgres", format),
        "ALTER TABLE tarry.format REPLICA IDENTITY FULL",  # or a publication forbids its update
        f"UPDATE tarry.format SET version = {FORMAT}",
    ]
    try:
        await connection.execute(";".join(script), timeout=_MIGRATION_SECONDS)
        await create_outbox(connection)
    except asyncpg.PostgresError as error:
        if not statements.is_refusal(error):
            raise
        raise StoreError(f"{name} could not be migrated: {error.args[0]}") from None
