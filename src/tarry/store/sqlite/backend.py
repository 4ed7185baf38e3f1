"""The SQLite backend: one connection that writes and one that reads, each on its own thread."""

import asyncio
import sqlite3
from collections.abc import Callable, Container
from functools import partial
from pathlib import Path
from typing import Any

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.model.events import FORMAT
from tarry.store.backend import LiveWorker
from tarry.store.failures import NoRoomError, RefusedError
from tarry.store.outbox.database import Outbox
from tarry.store.rows import Values
from tarry.store.sqlite import scrubbing, statements
from tarry.store.sqlite.doorbell import FifoDoorbell
from tarry.store.sqlite.file import SqliteFile
from tarry.store.sqlite.thread import SqliteThread
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.waking.doorbell import Doorbell

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


class Sqlite:
    is_distant = False
    outbox: Outbox | None = None

    def __init__(self, path: Path) -> None:
        self.name = self.location = str(path)
        self.clock = Clock()
        self.doorbell: Doorbell = FifoDoorbell(path)
        self.format = FORMAT
        self._writer, self._reader = SqliteThread(path), SqliteThread(path)
        self._cached = statements.RowCache()
        self._scrubbing = asyncio.Lock()

    def another(self) -> "Sqlite":
        return Sqlite(Path(self.name))

    async def open(self, *, create: bool) -> list[Values]:
        await self._writer.start()
        self.format = await self._writer.call(lambda file: file.prepare(create=create))
        await self._reader.start()
        if self.format < FORMAT:
            return []
        return await self._writer.call(
            lambda file: statements.read(file.connection(), "last_of_charter", {})
        )

    async def migrate(self, dead: Container[str]) -> list[LiveWorker]:
        live = await self._writer.call(lambda file: file.migrate(dead, self.clock.now()))
        if not live:
            self.format = FORMAT
        return live

    def transact(self, work: Transaction, done: Callable[[Outcome | StoreError], None]) -> None:
        self._writer.post(partial(self._commit, work), done)

    def _commit(self, work: Transaction, file: SqliteFile) -> Outcome:
        connection = file.connection()
        with file.write_lock:
            try:
                return statements.transact(connection, work, self.clock.now, self._cached)
            except sqlite3.OperationalError as error:
                problem = f"The store {self.name} failed: {error}"
                if error.sqlite_errorcode in _NO_ROOM:
                    raise NoRoomError(problem) from None
                if error.sqlite_errorcode == sqlite3.SQLITE_ERROR:
                    raise RefusedError(problem) from None
                raise
            except StoreError:
                raise
            except Exception as error:  # a constraint, or a value that SQLite cannot hold
                raise RefusedError(f"The store {self.name} failed: {error!r}") from None

    async def read(self, query: str, each: list[dict[str, Any]]) -> list[list[Values]]:
        return await self._reader.call(
            lambda file: [
                statements.read(file.connection(), query, one, self.format) for one in each
            ]
        )

    async def outlast_commits(self) -> None:
        """Commits come one at a time."""

    async def scrub(self) -> None:
        async with self._scrubbing:
            await (thread := SqliteThread(self._writer.file.path)).start()
            try:
                await thread.call(scrubbing.scrub)
            finally:
                await asyncio.shield(thread.close())

    async def close(self) -> None:
        await asyncio.shield(asyncio.gather(self._reader.close(), self._writer.close()))
