"""Runs whole functions on an aiosqlite connection's thread, so that a transaction is one hop."""

import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakSet

import aiosqlite

from tarry.errors import StoreError
from tarry.store.backend import UnavailableError
from tarry.store.sqlite.file import SqliteFile

T = TypeVar("T")


class _JobRunner(sqlite3.Connection):
    """The connection that aiosqlite holds, and whose methods it calls on its thread.

    It is to no file, as the real connection must be closed around every fork.
    """

    def executemany(self, unused: str, job: Any, /) -> Any:
        job()


class SqliteThread:
    def __init__(self, path: Path) -> None:
        self.file = SqliteFile(path)
        self.in_use = threading.Lock()
        self._runner: aiosqlite.Connection | None = None
        with _forking:
            _THREADS.add(self)

    async def start(self) -> None:
        made: list[aiosqlite.Connection] = []
        # aiosqlite's thread is a daemon if the thread that makes it is one, and a client that is
        # never closed must not hang the exit.
        maker = threading.Thread(
            target=lambda: made.append(aiosqlite.connect(":memory:", factory=_JobRunner)),
            daemon=True,
        )
        maker.start()
        maker.join()
        self._runner = await made[0]

    async def attempt(self, function: Callable[[SqliteFile], T]) -> T | StoreError:
        """aiosqlite gets a closure, so its debug log sees no parameter and no result."""
        result: T | StoreError = StoreError("The client is closed.")

        def job() -> None:
            nonlocal result
            result = self._run(function)

        if self._runner is not None:
            await self._runner.executemany("", cast(Any, job))
        return result

    def _run(self, function: Callable[[SqliteFile], T]) -> T | StoreError:
        try:
            with self.in_use:
                return function(self.file)
        except StoreError as error:
            return error
        except (sqlite3.OperationalError, OSError) as error:
            return UnavailableError(f"The store {self.file.path} failed: {error}")
        except Exception as error:
            return StoreError(f"The store {self.file.path} failed: {error!r}")

    async def call(self, function: Callable[[SqliteFile], T]) -> T:
        if isinstance(result := await self.attempt(function), StoreError):
            raise result
        return result

    async def close(self) -> None:
        await self.attempt(SqliteFile.close)
        runner, self._runner = self._runner, None
        if runner is not None:
            await runner.close()


# SQLite keeps its table of locks in memory. A child that inherited an open connection would
# believe that it holds locks which it does not, so all are closed first, and reopen on use.
_THREADS: WeakSet[SqliteThread] = WeakSet()
_paused: list[SqliteThread] = []
_forking = threading.Lock()


def _before_fork() -> None:
    _forking.acquire()
    _paused[:] = list(_THREADS)
    for thread in _paused:
        thread.in_use.acquire()
        thread.file.close()


def _after_fork() -> None:
    for thread in _paused:
        thread.in_use.release()
    _paused.clear()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
