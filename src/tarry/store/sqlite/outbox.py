"""An outbox in an application's SQLite file. It leaves the file's own settings as they are."""

import asyncio
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tarry.errors import StoreError
from tarry.store.failures import UnavailableError
from tarry.store.outbox import tables
from tarry.store.outbox.database import LockedError, Outbox
from tarry.store.rows import Values
from tarry.store.sqlite.file import APPLICATION_ID

_SECONDS_FOR_A_LOCK = 0.05  # as a writer that waits keeps the application's readers out


class SqliteOutbox(Outbox):
    dialect = "sqlite"

    def __init__(self, path: Path, *, create: bool) -> None:
        self.name = str(path)
        self._file: object = None  # that the connection is to
        self._uri = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
        self._thread = ThreadPoolExecutor(1, "tarry-outbox")
        self._connection: sqlite3.Connection | None = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._uri, uri=True, timeout=_SECONDS_FOR_A_LOCK, isolation_level=None
        )
        try:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            if connection.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,):
                raise StoreError(
                    f"{self.name} is a tarry store, which only tarry may write to. "
                    "An outbox belongs in the application's own database."
                )
        except BaseException:
            connection.close()
            raise
        connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        return connection

    def _on_its_thread(self, text: str, arguments: list[Any]) -> list[Values]:
        if self._connection is not None and self._file != _identity(self.name):
            self._close()
            raise UnavailableError(f"The file of the outbox in {self.name} has been replaced.")
        try:
            if self._connection is None:
                self._connection, self._file = self._connect(), _identity(self.name)
            return self._connection.execute(text, arguments).fetchall()
        except sqlite3.Error as error:
            is_locked = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            kind = LockedError if is_locked else UnavailableError
            raise kind(f"The outbox in {self.name} failed: {error}") from None

    async def _execute(self, text: str, arguments: list[Any]) -> list[Values]:
        return await asyncio.wrap_future(self._thread.submit(self._on_its_thread, text, arguments))

    async def _create(self) -> None:
        for statement in tables.creating(self.dialect):
            await self._execute(statement, [])

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    async def close(self) -> None:
        closed = self._thread.submit(self._close)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)


def _identity(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None
