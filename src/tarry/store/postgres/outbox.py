"""An outbox in a PostgreSQL database, on a connection of its own."""

from typing import Any

import asyncpg

from tarry.errors import StoreError
from tarry.store.outbox import tables
from tarry.store.outbox.database import Outbox
from tarry.store.postgres import schema, sessions, statements
from tarry.store.postgres.link import Connection, Link
from tarry.store.rows import Values

_LISTENING_POLL_SECONDS = 1.0


class PostgresOutbox(Outbox):
    dialect = "postgres"

    def __init__(self, link: Link) -> None:
        self._link, self.name = link, link.address.name
        self._configured: Connection | None = None
        self._listening: Connection | None = None
        link.holds = "outbox in"

    async def _prepare(self, connection: Connection) -> None:
        if self._configured is not connection:
            await sessions.configure(connection, pooled=self._link.pooled)
            self._configured = connection
        if (ring := self.on_ring) and not self._link.pooled and self._listening is not connection:
            connection.on_notification = lambda _: ring()
            connection.add_termination_listener(lambda _: ring())
            await connection.execute(f"LISTEN {tables.CHANNEL}")
            self._listening, self.poll_seconds = connection, _LISTENING_POLL_SECONDS

    async def _execute(self, text: str, arguments: list[Any]) -> list[Values]:
        async def execute(connection: Connection) -> list[Values]:
            await self._prepare(connection)
            if self._link.pooled:
                await connection.execute(sessions.BEGIN_POOLED)
            rows = await connection.fetch(text, *arguments)
            if self._link.pooled:
                await connection.execute("COMMIT")
            return [*map(tuple, rows)]

        return await self._link.use(execute)

    async def _create(self) -> None:
        async def create(connection: Connection) -> None:
            await connection.execute(sessions.BEGIN_DURABLY)
            try:
                await schema.create_outbox(connection)
            except asyncpg.PostgresError as error:
                if not statements.is_refusal(error):
                    raise
                raise StoreError(
                    f"The outbox's tables cannot be made in {self.name}: {error.args[0]}. "
                    "Run there what `tarry outbox sql` prints."
                ) from None
            await connection.execute("COMMIT")

        await self._link.use(create)

    async def close(self) -> None:
        await self._link.close()
