"""Another writer to PostgreSQL, which holds its locks for as long as a test likes."""

from contextlib import asynccontextmanager

import asyncpg

from tarry.store.sql import table_name
from tests.support.databases import spelt_for
from tests.support.waiting import until


class Rival:
    def __init__(self, connection):
        self.connection = connection

    async def lock(self, table, column, key):
        """Takes a row's lock if it is free. One that waited could deadlock with the store."""
        statement = (
            f"SELECT FROM tarry.{table_name(table)} WHERE {column} = $1 FOR UPDATE SKIP LOCKED"
        )
        return await self.connection.execute(statement, key) == "SELECT 1"

    async def until_waited_for(self):
        waits = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        await until(lambda: self.connection.fetchval(waits))

    async def add_token(self, token):
        await self.connection.execute(
            f"INSERT INTO tarry.{table_name('tokens')} (token, live, created_at, shape, "
            "held_first, held_end, held_bytes) VALUES ($1, 0, 0, '', 0, 0, 0)",
            token,
        )

    async def write(self, statement):
        await self.connection.execute(spelt_for("postgresql:", statement))

    async def commit(self):
        await self.connection.execute("COMMIT")


@asynccontextmanager
async def rival_on(store):
    connection = await asyncpg.connect(store)
    await connection.execute("BEGIN; SET LOCAL lock_timeout = 100")
    yield Rival(connection)
    await connection.close()
