"""The blocking client, for Django, Flask and scripts."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self, TypeVar
from weakref import WeakSet

from tarry.client.connection import Client, entered
from tarry.errors import ContextError
from tarry.store.backend import Location

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

T = TypeVar("T")


class SyncClient:
    """Runs client calls on a thread of its own, which starts on first use and after each fork."""

    def __init__(self, store: Location | None = None) -> None:
        self._location = store
        self._lock = threading.Lock()
        self._open: tuple[BlockingPortal, Client, ExitStack] | None = None
        _ALL.add(self)

    def call(self, call: Awaitable[T]) -> T:
        """Blocks on any client call, as in `client.call(tarry.start(flow, 1))`."""
        try:
            portal, client = self._ensure_open()
        except BaseException:
            if asyncio.iscoroutine(call):
                call.close()
            raise
        if asyncio._get_running_loop() is client.store.loop:
            raise ContextError("A blocking call here would block its own store. Use await.")

        async def run() -> T:
            entered.set((client,))
            return await call

        running: Future[T] = portal.start_task_soon(run)
        try:
            return running.result()
        finally:
            running.cancel()  # for when the caller is interrupted

    def _ensure_open(self) -> tuple["BlockingPortal", Client]:
        from anyio.from_thread import start_blocking_portal

        with self._lock:
            if self._open is None:
                with ExitStack() as stack:
                    portal = stack.enter_context(start_blocking_portal())
                    stack.callback(portal.call, portal.stop, True)
                    opening = portal.wrap_async_context_manager(Client(self._location))
                    self._open = portal, stack.enter_context(opening), stack.pop_all()
                atexit.register(self.close)
            return self._open[:2]

    def close(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
        if opened is not None:
            atexit.unregister(self.close)
            opened[2].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def connect_sync(store: Location | None = None) -> SyncClient:
    return SyncClient(store)


def _after_fork() -> None:
    for client in _ALL:
        # Kept, never closed: its connections are the parent's, and its thread is not here.
        _INHERITED.append(client._open)
        client._open, client._lock = None, threading.Lock()


_ALL: WeakSet[SyncClient] = WeakSet()
_INHERITED: list[object] = []
os.register_at_fork(after_in_child=_after_fork)
