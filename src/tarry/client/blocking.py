"""The blocking client, for Django, Flask and scripts."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterable, Awaitable
from concurrent.futures import CancelledError, Future
from contextlib import nullcontext
from typing import Any, Self, TypeVar, overload
from weakref import WeakSet

import anyio
from anyio.from_thread import BlockingPortal

from tarry.client.connection import Client, entered
from tarry.client.stream_reading import StreamReader
from tarry.errors import ContextError, NondeterminismError, StoreError, UsageError
from tarry.runtime import sites
from tarry.runtime.current import body_or_none, step_scope
from tarry.runtime.loop import internals
from tarry.store.locations import Location
from tarry.store.secrecy import keys
from tarry.store.secrecy.keys import Given

T = TypeVar("T")


class _ClientThread:
    """An open client on a loop of its own.

    It has no finalizer, so a forked child may drop it. anyio's `start_blocking_portal` has one,
    which would wait there for a thread that does not exist.
    """

    def __init__(self, location: Location | None, encryption_keys: Given) -> None:
        self.client = Client(location, encryption_keys=encryption_keys)
        self._closing: Future[None] = Future()
        opened: Future[BlockingPortal] = Future()
        self._thread = threading.Thread(
            target=anyio.run, args=(self._serve, opened), name="tarry-client", daemon=True
        )
        self._thread.start()
        try:
            self._portal = opened.result()
        except BaseException:
            self._closing.set_result(None)
            raise

    async def _serve(self, opened: "Future[BlockingPortal]") -> None:
        self._loop = asyncio.get_running_loop()
        try:
            await self.client.__aenter__()
        except Exception as error:
            return opened.set_exception(error)
        async with BlockingPortal() as portal:
            opened.set_result(portal)
            await asyncio.wrap_future(self._closing)
            await self.client.__aexit__()  # which ends the calls that wait on the store
            await portal.stop(cancel_remaining=True)

    def close(self) -> None:
        self._closing.set_result(None)
        self._thread.join()

    def submit(
        self, call: Awaitable[Any] | AsyncIterable[Any]
    ) -> "Future[tuple[Any, BaseException | None]]":
        """Gives a value or an error. One such as `SystemExit`, if raised, would end the portal."""
        own_loops = (self._loop, (Client.stand_in or self.client).store.loop)
        if internals.get_running_loop() in own_loops:
            raise ContextError("A blocking call here would block its own store. Use await.")

        async def run() -> tuple[Any, BaseException | None]:
            entered.set((self.client,))
            try:
                value = await (call if isinstance(call, Awaitable) else _as_list(call))
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                return None, error
            return value, None

        return self._portal.start_task_soon(run)


async def _as_list(items: AsyncIterable[T]) -> list[T]:
    return (
        await items.whole() if isinstance(items, StreamReader) else [each async for each in items]
    )


class SyncClient:
    """Runs client calls on a thread of its own, which starts on first use and after each fork."""

    def __init__(self, store: Location | None = None, *, encryption_keys: Given = None) -> None:
        self._location = store
        self._keys = None if encryption_keys is None else keys.read(encryption_keys).texts()
        self._lock = threading.RLock()
        self._open: _ClientThread | None = None
        _ALL.add(self)

    @overload
    def call(self, call: Awaitable[T]) -> T: ...
    @overload
    def call(self, call: AsyncIterable[T]) -> list[T]: ...
    def call(self, call: Awaitable[Any] | AsyncIterable[Any]) -> Any:
        """Blocks on any client call. One that is iterated, such as `list_runs()`, gives a list."""
        try:
            self._check(call)
            with self._lock:  # so that no call slips in behind a close
                running = self._thread().submit(call)
        except BaseException:
            if asyncio.iscoroutine(call):
                call.close()
            raise
        try:
            with nullcontext() if (scope := step_scope.get()) is None else scope.lend_thread():
                value, error = running.result()
        except CancelledError:
            raise StoreError("The client is closed.") from None
        finally:
            running.cancel()  # for when the caller is interrupted
        if error is not None:
            raise error
        return value

    @staticmethod
    def _check(call: object) -> None:
        if not isinstance(call, Awaitable | AsyncIterable):
            raise UsageError("call() takes a call, as in client.call(tarry.start(flow, 1)).")
        if body_or_none():
            raise NondeterminismError(
                f"The workflow uses a blocking client at {sites.caller()}, which every replay "
                "would do again. Await the call itself, or make it in a step."
            )

    def opened(self) -> Client:
        with self._lock:
            return self._thread().client

    def _thread(self) -> _ClientThread:
        if self._open and self._open.client._joined not in (None, Client.stand_in):
            self.close()  # the test environment that it joined is over
        if self._open is None:
            self._open = _ClientThread(self._location, self._keys)
            atexit.register(self.close)
        return self._open

    def close(self) -> None:
        with self._lock:
            opened, self._open = self._open, None
            atexit.unregister(self.close)
        if opened is not None:
            opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def connect_sync(store: Location | None = None, *, encryption_keys: Given = None) -> SyncClient:
    """A client for blocking code: `client.call(tarry.start(flow, 1))`."""
    return SyncClient(store, encryption_keys=encryption_keys)


def _after_fork() -> None:
    for client in _ALL:
        # Kept, never closed: its connections are the parent's, and its thread is not here.
        _INHERITED.append(client._open)
        client._open, client._lock = None, threading.RLock()


_ALL: WeakSet[SyncClient] = WeakSet()
_INHERITED: list[object] = []
os.register_at_fork(after_in_child=_after_fork)
