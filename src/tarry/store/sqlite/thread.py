"""Runs whole functions on an aiosqlite thread. Only this module reaches into aiosqlite."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import aiosqlite

from tarry.errors import StoreError
from tarry.store.backend import UnavailableError
from tarry.store.sqlite.file import SqliteFile
from tarry.store.store import resolve

T = TypeVar("T")


class SqliteThread(aiosqlite.Connection):
    """A transaction is one hop here. aiosqlite's debug log sees no parameter and no result."""

    def __init__(self, file: SqliteFile) -> None:
        super().__init__(file.connection, 1)
        self.file = file
        self.in_use = threading.Lock()
        self._thread.daemon = True  # a client that is never closed must not hang the exit
        self._thread.name = "tarry-sqlite"
        self._context = Context()
        self._started = False
        _THREADS.add(self)

    def post(self, job: Callable[[SqliteFile], T], done: Callable[[T | StoreError], None]) -> None:
        loop = asyncio.get_running_loop()

        def run() -> None:
            result: T | StoreError
            try:
                with self.in_use:
                    result = job(self.file)
            except StoreError as error:
                result = error
            except (sqlite3.OperationalError, OSError) as error:
                result = UnavailableError(f"The store {self.file.path} failed: {error}")
            except Exception as error:
                result = StoreError(f"The store {self.file.path} failed: {error!r}")
            with suppress(RuntimeError):  # the loop is gone
                loop.call_soon_threadsafe(done, result, context=self._context)

        if not self._started:
            self._started = True
            self._thread.start()
        self._tx.put_nowait((None, run))

    async def call(self, job: Callable[[SqliteFile], T]) -> T:
        answered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.post(job, partial(resolve, answered))
        if isinstance(result := await answered, StoreError):
            raise result
        return result  # type: ignore[no-any-return]

    async def finish(self) -> None:
        if self._started:
            await self.call(SqliteFile.close)
            if stopped := self.stop():
                await stopped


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
