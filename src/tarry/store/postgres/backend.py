"""The PostgreSQL backend: a connection that writes, one that reads, and one for the doorbell."""

import asyncio
import secrets
import time
from collections.abc import Callable, Container
from contextvars import Context
from typing import Any

import asyncpg

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.model.events import FORMAT
from tarry.store.backend import PATIENCE_SECONDS, LiveWorker, NoRoomError, RefusedError
from tarry.store.postgres import schema, statements, url
from tarry.store.postgres.clock import ServerClock
from tarry.store.postgres.doorbell import NotifyDoorbell
from tarry.store.postgres.link import Connection, Link
from tarry.store.postgres.uplink import Uplink
from tarry.store.rows import Values
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.waking.doorbell import Doorbell
from tarry.store.waking.notices import StoreInDoubt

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
_LOCK_RACES = (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError)
_NO_ROOM = asyncpg.InsufficientResourcesError
_MOST_RACES = 16


class Postgres:
    def __init__(self, location: str) -> None:
        address = url.parse(location)
        self.name, self.location = address.name, address.dsn
        self._clock = ServerClock()
        self.clock: Clock = self._clock
        presence = secrets.randbits(62) + 1
        self.doorbell: Doorbell = NotifyDoorbell(Link(address, presence))
        self._writer, self._reader = Link(address, presence), Link(address, presence)
        self._uplink = Uplink()
        self._configured: dict[Link, Connection] = {}
        self.format = FORMAT
        self._last_server: object = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def another(self) -> "Postgres":
        return Postgres(self.location)

    async def open(self, *, create: bool) -> None:
        async def prepare(connection: Connection) -> None:
            await connection.execute(_BEGIN)
            await self._clock.synchronise(connection)
            self.format = await schema.prepare(connection, self.name, create=create)
            await connection.execute("COMMIT")
            self._last_server = connection, self._clock.server_started_at

        await self._writer.use(prepare)

    async def migrate(self, dead: Container[str]) -> list[LiveWorker]:
        async def migrate(connection: Connection) -> list[LiveWorker]:
            await connection.execute(f"{_BEGIN} SET LOCAL lock_timeout = {_PATIENCE_MS}")
            await self._clock.synchronise(connection)
            live = await schema.migrate(connection, self.name, dead, self.clock.now())
            await connection.execute("COMMIT")
            return live

        if not (live := await self._writer.use(migrate)):
            self.format = FORMAT
        return live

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

    async def _commit(self, connection: Connection, work: Transaction) -> Outcome | RefusedError:
        if not self._writer.pooled:
            await self._configure(self._writer, connection)
        give_up_at, lost_races = time.monotonic() + PATIENCE_SECONDS, 0
        while True:
            await connection.execute(_BEGIN_POOLED if self._writer.pooled else _BEGIN)
            try:
                if self._clock.is_stale:
                    await self._clock.synchronise(connection)
                outcome = await statements.transact(connection, work, self.clock.now, self._uplink)
                await connection.execute("COMMIT")
            except _LOCK_RACES:
                if time.monotonic() > give_up_at:
                    raise
                await connection.execute("ROLLBACK")
            except asyncpg.PostgresError as error:
                if not statements.is_refusal(error):
                    raise
                await connection.execute("ROLLBACK")
                # Another writer may have just made the same new row, which is then there to load.
                lost_races += 1
                if not isinstance(error, asyncpg.UniqueViolationError) or lost_races > _MOST_RACES:
                    kind = NoRoomError if isinstance(error, _NO_ROOM) else RefusedError
                    return kind(self._writer.describe(error))
            else:
                self._notice_another_server(connection, outcome)
                return outcome

    def _notice_another_server(self, connection: Connection, outcome: Outcome) -> None:
        server = connection, self._clock.server_started_at
        if server != self._last_server:
            self._last_server = server
            outcome.tx.notify(StoreInDoubt())

    async def read(self, query: str, parameters: dict[str, Any]) -> list[Values]:
        async def fetch(connection: Connection) -> list[Values]:
            if not self._reader.pooled:
                await self._configure(self._reader, connection)
                return await statements.read(connection, query, parameters, self.format)
            await connection.execute(_BEGIN_POOLED)
            rows = await statements.read(connection, query, parameters, self.format)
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
