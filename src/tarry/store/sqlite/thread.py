"""Runs whole functions on an aiosqlite connection's thread, so that a transaction is one hop."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import starmap
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

import aiosqlite

from tarry.errors import StoreError
from tarry.runtime.loop import internals
from tarry.store.failures import UnavailableError
from tarry.store.sqlite.file import SqliteFile
from tarry.store.store import resolve

T = TypeVar("T")
_Job = tuple[Callable[[SqliteFile], Any], Callable[[Any], None]]


class _JobRunner(sqlite3.Connection):
    """The connection that aiosqlite holds, and whose methods it calls on its thread.

    It is to no file, as the real connection must be closed around every fork.
    """

    def __init__(self, serve: Callable[[], None], database: str, **_: Any) -> None:
        super().__init__(database)
        self._serve = serve

    def commit(self) -> None:
        self._serve()


class SqliteThread:
    """Jobs and results go round aiosqlite, which would log them and wake the loop once more."""

    def __init__(self, path: Path) -> None:
        self.file = SqliteFile(path)
        self.in_use = threading.Lock()
        self._runner: aiosqlite.Connection | None = None
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        with _forking:
            _THREADS.add(self)

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        made: list[aiosqlite.Connection] = []
        factory = partial(_JobRunner, self._serve)
        # aiosqlite's thread is a daemon if the thread that makes it is one, and a client that is
        # never closed must not hang the exit.
        maker = threading.Thread(
            target=lambda: made.append(aiosqlite.connect(":memory:", factory=factory)), daemon=True
        )
        maker.start()
        maker.join()
        self._runner = await made[0]
        internals.run_without_task(self._runner.commit())

    def post(self, job: Callable[[SqliteFile], T], done: Callable[[T | StoreError], None]) -> None:
        if self._runner is None:
            asyncio.get_running_loop().call_soon(done, StoreError("The client is closed."))
        else:
            self._jobs.put((job, done))

    def _serve(self) -> None:
        for _ in starmap(self._run, iter(self._jobs.get, None)):
            pass  # with no variable to keep a job's values while it waits for the next

    def _run(self, job: Callable[[SqliteFile], Any], done: Callable[[Any], None]) -> None:
        try:
            with self.in_use:
                result = job(self.file)
        except StoreError as error:
            result = error
        except (sqlite3.OperationalError, OSError) as error:
            result = UnavailableError(f"The store {self.file.path} failed: {error}")
        except Exception as error:
            result = StoreError(f"The store {self.file.path} failed: {error!r}")
        self._loop.call_soon_threadsafe(done, result)

    async def call(self, job: Callable[[SqliteFile], T]) -> T:
        answered: asyncio.Future[T | StoreError] = asyncio.get_running_loop().create_future()
        self.post(job, partial(resolve, answered))
        if isinstance(result := await answered, StoreError):
            raise result
        return result

    async def close(self) -> None:
        with suppress(StoreError):
            await self.call(SqliteFile.close)
        runner, self._runner = self._runner, None
        if runner is not None:
            self._jobs.put(None)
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
