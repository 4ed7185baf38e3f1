"""The PostgreSQL backend: a connection for each lane in use, reads, the doorbell and the outbox."""

import asyncio
import secrets
from collections.abc import Callable, Container
from contextvars import Context
from functools import partial
from typing import Any

import asyncpg

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.backend import LiveWorker, Result
from tarry.store.failures import RefusedError
from tarry.store.lanes import HEAVY, MAIN, SEARCHING
from tarry.store.outbox.database import Outbox
from tarry.store.postgres import schema, sessions, statements, url
from tarry.store.postgres.clock import ServerClock
from tarry.store.postgres.doorbell import NotifyDoorbell
from tarry.store.postgres.link import Connection, Link
from tarry.store.postgres.outbox import PostgresOutbox
from tarry.store.postgres.writer import Writer
from tarry.store.rows import Values
from tarry.store.tx.transaction import Transaction
from tarry.store.waking.doorbell import Doorbell


class Postgres:
    is_distant = True

    def __init__(self, location: str, address: url.Address | None = None) -> None:
        self._address = address = address or url.parse(location)
        self.name, self.location = address.name, location
        self._clock = ServerClock()
        self.clock: Clock = self._clock
        presence = secrets.randbits(62) + 1
        self.doorbell: Doorbell = NotifyDoorbell(Link(address, presence))
        lanes = MAIN, SEARCHING, HEAVY
        self._writers = {lane: Writer(Link(address, presence), self._clock) for lane in lanes}
        self._main, self._reader = self._writers[MAIN], Link(address, presence)
        self.outbox: Outbox | None = PostgresOutbox(Link(address, presence))
        self._configured: Connection | None = None  # the reader's
        self.format = FORMAT
        self._commits: dict[str, asyncio.Task[None]] = {}  # the latest in each lane

    def another(self) -> "Postgres":
        return Postgres(self.location, self._address)

    async def open(self, *, create: bool) -> list[Values]:
        async def prepare(connection: Connection) -> list[Values]:
            await connection.execute(sessions.BEGIN_DURABLY)
            await self._clock.synchronise(connection)
            self.format = await schema.prepare(connection, self.name, create=create)
            is_current = self.format == FORMAT
            charter = await statements.read(connection, "last_of_charter", {}) if is_current else []
            await connection.execute("COMMIT")
            self._main.note_server(connection)
            return charter

        return await self._main.link.use(prepare)

    async def migrate(self, dead: Container[str]) -> list[LiveWorker]:
        async def migrate(connection: Connection) -> list[LiveWorker]:
            await connection.execute(
                f"{sessions.BEGIN_DURABLY} SET LOCAL lock_timeout = {sessions.PATIENCE_MS}"
            )
            await self._clock.synchronise(connection)
            live = await schema.migrate(connection, self.name, dead, self.clock.now())
            await connection.execute("COMMIT")
            return live

        if not (live := await self._main.link.use(migrate)):
            self.format = FORMAT
        return live

    def transact(self, work: Transaction, done: Callable[[Result], None]) -> None:
        async def commit() -> None:
            outcome: Result
            try:
                outcome = await writer.link.use(partial(writer.commit, work))
            except StoreError as error:
                outcome = error
            except asyncio.CancelledError:
                outcome = StoreError("The event loop is shutting down.")
            loop.call_soon(done, outcome)

        writer, loop = self._writers[work.lane], asyncio.get_running_loop()
        self._commits[work.lane] = loop.create_task(commit(), context=Context())

    async def read(self, query: str, each: list[dict[str, Any]]) -> list[list[Values]]:
        async def fetch(connection: Connection) -> list[list[Values]]:
            if self._reader.pooled:
                await connection.execute(sessions.BEGIN_POOLED)
            elif self._configured is not connection:
                await sessions.configure(connection, pooled=False)
                self._configured = connection
            try:
                rows = await statements.read_each(connection, query, each, self.format)
            except asyncpg.DataError as error:  # of one caller's making, so no cause to back off
                raise RefusedError(self._reader.describe(error)) from None
            if self._reader.pooled:
                await connection.execute("COMMIT")
            return rows

        return await self._reader.use(fetch)

    async def outlast_commits(self) -> None:
        lock = f"LOCK TABLE tarry.{sql.table_name('charter')}"
        script = f"{sessions.BEGIN} SET LOCAL lock_timeout = {sessions.PATIENCE_MS}; {lock}; COMMIT"
        await self._main.link.use(lambda connection: connection.execute(script))

    async def scrub(self) -> None:
        """The server's files are its own."""

    async def close(self) -> None:
        for task in self._commits.values():
            task.cancel()
        await asyncio.gather(*self._commits.values(), return_exceptions=True)
        await self._reader.close()
        if self.outbox is not None:
            await self.outbox.close()
        for writer in self._writers.values():
            await writer.link.close()
