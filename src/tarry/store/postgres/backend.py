"""The PostgreSQL backend: a connection that writes, one that reads, and one for the doorbell."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any

import asyncpg

from tarry.errors import StoreError
from tarry.model.clock import SECOND, Clock
from tarry.store import sql
from tarry.store.backend import PATIENCE_SECONDS, Doorbell
from tarry.store.postgres import statements, url
from tarry.store.postgres.doorbell import NotifyDoorbell
from tarry.store.postgres.link import Connection, Link
from tarry.store.tx.snapshot import Values
from tarry.store.tx.transaction import Outcome, Transaction

_PATIENCE_MS = round(PATIENCE_SECONDS * 1000)
_SETTINGS = {
    # Every query here is meant for an index, also when it was planned while the tables were empty.
    "enable_seqscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_bitmapscan": "off",
    "jit_above_cost": -1,  # not `jit` itself, which asyncpg would copy to a pool's session
    "plan_cache_mode": "force_generic_plan",
    "lock_timeout": _PATIENCE_MS,
    "idle_in_transaction_session_timeout": _PATIENCE_MS,  # frees a paused worker's locks
}
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED;"
_FOR_THE_SESSION = "".join(f"SET {name} = {value};" for name, value in _SETTINGS.items())
_BEGIN_POOLED = _BEGIN + _FOR_THE_SESSION.replace("SET ", "SET LOCAL ")
_RACES = (
    asyncpg.UniqueViolationError,  # two writers made the same new row
    asyncpg.LockNotAvailableError,
    asyncpg.DeadlockDetectedError,
)
_MIGRATION_LOCK = int.from_bytes(b"tarry")


class ServerClock(Clock):
    """The server's time, carried forward from the last reading by this machine's steady clock."""

    def __init__(self) -> None:
        self._offset = time.time_ns() // 1000 - _steady()
        self._read_at: int | None = None

    def now(self) -> int:
        return _steady() + self._offset

    @property
    def is_stale(self) -> bool:
        return self._read_at is None or _steady() - self._read_at > SECOND

    async def synchronise(self, connection: Connection) -> None:
        asked = _steady()
        server = await connection.fetchval(
            "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
        )
        self._read_at = answered = _steady()
        # The true offset lies between these two, so a slow answer moves a good estimate nowhere.
        self._offset = min(max(self._offset, server - answered), server - asked)


def _steady() -> int:
    return time.monotonic_ns() // 1000


class Postgres:
    def __init__(self, location: str) -> None:
        address = url.parse(location)
        self.name = address.name
        self._clock = ServerClock()
        self.clock: Clock = self._clock
        self.doorbell: Doorbell = NotifyDoorbell(Link(address))
        self._writer, self._reader = Link(address), Link(address)
        self._configured: dict[Link, Connection] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def another(self) -> "Postgres":
        return Postgres(self._writer.address.dsn)

    async def open(self, *, create: bool) -> None:
        await self._writer.use(lambda connection: self._prepare(connection, create))

    async def _prepare(self, connection: Connection, create: bool) -> None:
        steps = sql.migrations("postgres")
        await connection.execute(_BEGIN)
        await self._clock.synchronise(connection)
        if await self._version(connection, len(steps), create) < len(steps):
            await connection.execute(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            version = await self._version(connection, len(steps), create)
            if version == 0:
                await connection.execute(
                    "DO $$ BEGIN IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tarry')"
                    "  THEN CREATE SCHEMA tarry; END IF; END $$;"
                    "CREATE TABLE tarry.format (version BIGINT NOT NULL);"
                    "INSERT INTO tarry.format VALUES (0)"
                )
            for step in steps[version:]:
                await connection.execute(";".join(step), timeout=3600)
            await connection.execute(f"UPDATE tarry.format SET version = {len(steps)}")
        await connection.execute("COMMIT")

    async def _version(self, connection: Connection, known: int, create: bool) -> int:
        rows = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'tarry'")
        tables = {row[0] for row in rows}
        if tables and "format" not in tables:
            raise StoreError(f"The schema 'tarry' in {self.name} is not a tarry store.")
        if not tables and not create:
            raise StoreError(f"There is no store in {self.name}.")
        version: int = (
            await connection.fetchval("SELECT version FROM tarry.format") if tables else 0
        )
        sql.check_version(self.name, version, known)
        return version

    def transact(self, work: Transaction, done: Callable[[Outcome | StoreError], None]) -> None:
        async def commit() -> None:
            outcome: Outcome | StoreError
            try:
                outcome = await self._writer.use(lambda connection: self._commit(connection, work))
            except StoreError as error:
                outcome = error
            except asyncio.CancelledError:
                outcome = StoreError("The event loop is shutting down.")
            asyncio.get_running_loop().call_soon(done, outcome)

        self._spawn(commit())

    def _spawn(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.get_running_loop().create_task(work, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # its caller may have left

    async def _configure(self, link: Link, connection: Connection) -> None:
        if self._configured.get(link) is not connection:
            await connection.execute(_FOR_THE_SESSION)
            self._configured[link] = connection

    async def _commit(self, connection: Connection, work: Transaction) -> Outcome:
        if not self._writer.pooled:
            await self._configure(self._writer, connection)
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while True:
            await connection.execute(_BEGIN_POOLED if self._writer.pooled else _BEGIN)
            try:
                if self._clock.is_stale:
                    await self._clock.synchronise(connection)
                outcome = await statements.transact(connection, work, self.clock.now)
            except _RACES:
                if time.monotonic() > give_up_at:
                    raise
                await connection.execute("ROLLBACK")
            else:
                await connection.execute("COMMIT")
                return outcome

    async def read(self, query: str, parameters: dict[str, Any]) -> list[Values]:
        async def fetch(connection: Connection) -> list[Values]:
            if not self._reader.pooled:
                await self._configure(self._reader, connection)
                return await statements.read(connection, query, parameters)
            await connection.execute(_BEGIN_POOLED)
            rows = await statements.read(connection, query, parameters)
            await connection.execute("COMMIT")
            return rows

        # A caller that is cancelled must not take the shared connection down with it.
        reading: asyncio.Task[list[Values]] = self._spawn(self._reader.use(fetch))
        await asyncio.wait([reading])
        if reading.cancelled():
            raise StoreError("The client is closed.")
        return reading.result()

    async def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._reader.close()
        await self._writer.close()
