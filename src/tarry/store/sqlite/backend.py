"""The SQLite backend: one connection that writes and one that reads, each on its own thread."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.store.backend import Doorbell
from tarry.store.sqlite import statements
from tarry.store.sqlite.doorbell import FifoDoorbell
from tarry.store.sqlite.file import SqliteFile
from tarry.store.sqlite.thread import SqliteThread
from tarry.store.tx.snapshot import Values
from tarry.store.tx.transaction import Outcome, Transaction


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.clock = Clock()
        self.doorbell: Doorbell = FifoDoorbell(path)
        self._writer = SqliteThread(SqliteFile(path))
        self._cached = statements.RowCache()
        self._reader = SqliteThread(SqliteFile(path))

    def another(self) -> "Sqlite":
        return Sqlite(Path(self.name))

    async def open(self, *, create: bool) -> None:
        await self._writer.call(lambda file: file.prepare(create=create))

    def transact(self, work: Transaction, done: Callable[[Outcome | StoreError], None]) -> None:
        def commit(file: SqliteFile) -> Outcome:
            connection = file.connection()
            with file.write_lock:
                return statements.transact(connection, work, self.clock.now, self._cached)

        self._writer.post(commit, done)

    async def read(self, query: str, parameters: dict[str, Any]) -> list[Values]:
        return await self._reader.call(
            lambda file: statements.read(file.connection(), query, parameters)
        )

    async def close(self) -> None:
        await asyncio.shield(asyncio.gather(self._reader.finish(), self._writer.finish()))
