"""One connection to PostgreSQL, made when it is needed and again after any failure."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

import asyncpg

from tarry.errors import StoreError
from tarry.runtime.loop import internals
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.failures import DroppedError, UnavailableError
from tarry.store.postgres import dialling
from tarry.store.postgres.url import Address

T = TypeVar("T")
_READ_BYTES = 8192
if TYPE_CHECKING:
    _Base = asyncpg.Connection[Any]
else:
    _Base = asyncpg.Connection


class Connection(_Base):
    on_notification: Callable[[str], None] | None = None

    # In place of `add_listener`, which takes a round trip for each channel.
    def _process_notification(self, pid: int, channel: str, payload: str) -> None:
        if self.on_notification is not None:
            self.on_notification(payload)


class Link:
    def __init__(self, address: Address, presence: int) -> None:
        self.address = address
        self.presence = presence  # the advisory lock that each session of this process shares
        self.holds = "store"  # for messages
        self.pooled = False  # a pooler such as PgBouncer stands in between
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._failures = 0
        self._failure = UnavailableError  # the kind of the latest
        _LINKS.add(self)

    async def use(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        failures = self._failures
        async with self._turn:
            if failures != self._failures:  # or each in the queue would wait as long again
                raise self._failure(f"The {self.holds} {self.address.name} is unavailable.")
            earlier = self._connection
            try:
                if self._connection is None or self._connection.is_closed():
                    self._connection = await self._connect()
                return await work(self._connection)
            except BaseException as error:
                went_silent = isinstance(error, OSError) and earlier is self._connection is not None
                self.drop()  # whatever state it is in, the server rolls back
                if isinstance(error, UnavailableError):
                    problem = self._failed(str(error))
                elif isinstance(error, Exception) and not isinstance(error, StoreError):
                    problem = self.describe(error)
                else:
                    raise
                # A missing table or right says nothing of the others' statements.
                self._failures += not isinstance(error, asyncpg.SyntaxOrAccessError)
                self._failure = DroppedError if went_silent else UnavailableError
        raise self._failure(problem)

    def describe(self, error: Exception) -> str:
        return self._failed(dialling.describe(self.address, error))

    def _failed(self, cause: str) -> str:
        return f"The {self.holds} {self.address.name} failed: {cause}"

    async def _connect(self) -> Connection:
        connect: Callable[..., Awaitable[Connection]] = partial(  # type: ignore[assignment]
            asyncpg.connect,
            connection_class=Connection,
            command_timeout=2 * PATIENCE_SECONDS,
            statement_cache_size=0 if self.pooled else 256,
            max_cached_statement_lifetime=0,
        )
        connection = await dialling.dial(self.address, connect)
        self._connection, self._descriptor = connection, internals.socket_of(connection).fileno()
        # In any other, one token that it cannot spell would fail all who share its commit.
        if (encoding := connection.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"{self.address.name} is encoded as {encoding}; tarry needs UTF8.")
        internals.limit_reads(connection, _READ_BYTES)
        if self.pooled:
            return connection
        # A pooler makes up the process id. The simple protocol prepares nothing on its server.
        same = (
            f"SELECT pg_advisory_lock_shared({self.presence}) "
            f"WHERE pg_backend_pid() = {connection.get_server_pid()}"
        )
        if await connection.execute(same) == "SELECT 1":
            return connection
        self.drop()
        self.pooled = True
        return await self._connect()

    def drop(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None

    async def close(self) -> None:
        if self._connection is not None and not self._turn.locked():
            with suppress(Exception):
                await self._connection.close(timeout=1)
        self.drop()

    def disinherit(self) -> None:
        """A child that kept its parent's sessions open would make a dead parent look alive."""
        if self._connection is not None and not self._connection.is_closed():
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), self._descriptor, inheritable=False)


def _disinherit_all() -> None:
    for link in list(_LINKS):
        link.disinherit()
    _LINKS.clear()


_LINKS: WeakSet[Link] = WeakSet()
os.register_at_fork(after_in_child=_disinherit_all)
