"""The store as the rest of tarry sees it: one ordered queue of requests, committed in groups."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from tarry import logs, telemetry
from tarry.errors import StoreError
from tarry.model import bounds, ids
from tarry.model.commands import Request
from tarry.store.backend import PATIENCE_SECONDS, Backend, UnavailableError
from tarry.store.tx.snapshot import Values
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.waking.switchboard import Switchboard

T = TypeVar("T")
# Gets the answer, or the exception that stands for it.
Callback = Callable[[Any], None]


def pause_after(failures: int) -> float:
    """Seconds to back off for."""
    return min(0.01 * 2.0 ** min(failures, 10), 1.0)


class Store:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.clock = backend.clock
        self.id = ids.new_id(self.clock.now())
        self.loop = asyncio.get_running_loop()
        self.switchboard = Switchboard(backend.doorbell)
        self.telemetry = telemetry.if_set_up()
        self.commits = 0
        self.closed = False
        self._queue: deque[tuple[Request[Any], Callback]] = deque()
        self._committing = False
        self._reads = 0
        self._last_created = 0
        self._drained: asyncio.Future[None] | None = None
        self._context = Context()  # so that no caller's variables are kept alive by a batch

    async def open(self, *, create: bool = True) -> None:
        try:
            await self.backend.open(create=create)
            await self.backend.doorbell.open(self.id, self.switchboard.notify)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self.closed = True
        self.switchboard.close()
        try:
            if self._committing:
                self._drained = self.loop.create_future()
                await self._drained
        finally:
            await self.backend.doorbell.close()
            await self.backend.close()

    @property
    def is_idle(self) -> bool:
        return not self._committing and not self._reads

    def submit(self, request: Request[Any], callback: Callback) -> None:
        """Requests are decided in the order submitted. The callback comes after the commit."""
        if self.closed:
            self.loop.call_soon(callback, StoreError("The client is closed."))
            return
        self._queue.append((request, callback))
        if not self._committing:
            self._committing = True
            self.loop.call_soon(self._gather, 0, context=self._context)

    async def call(self, request: Request[T]) -> T:
        """Submits a request that is safe to repeat, and repeats it for a while if need be."""
        began, failures = self.loop.time(), 0
        while True:
            answered: asyncio.Future[Any] = self.loop.create_future()
            self.submit(request, partial(resolve, answered))
            answer = await answered
            if not isinstance(answer, Exception):
                return answer  # type: ignore[no-any-return]
            failures += 1
            if not self.may_repeat(answer, began):
                raise answer
            request.repeated = True
            await asyncio.sleep(pause_after(failures))

    def may_repeat(self, error: Exception, began: float) -> bool:
        return isinstance(error, UnavailableError) and self.loop.time() < began + PATIENCE_SECONDS

    async def read(self, query: str, /, **parameters: Any) -> list[Values]:
        began, failures = self.loop.time(), 0
        self._reads += 1
        try:
            while not self.closed:
                try:
                    return await self.backend.read(query, parameters)
                except UnavailableError as error:
                    failures += 1
                    if not self.may_repeat(error, began):
                        raise
                await asyncio.sleep(pause_after(failures))
            raise StoreError("The client is closed.")
        finally:
            self._reads -= 1

    def _gather(self, seen: int) -> None:
        # Whoever the last commit woke is about to write again: let the loop get round to them.
        if seen < len(self._queue) < bounds.BATCH_REQUESTS:
            self.loop.call_soon(self._gather, len(self._queue))
        else:
            self._commit()

    def _commit(self) -> None:
        requests: list[Request[Any]] = []
        callbacks, size = [], 0
        while self._queue and len(requests) < bounds.BATCH_REQUESTS and size < bounds.BATCH_BYTES:
            request, callback = self._queue.popleft()
            requests.append(request)
            callbacks.append(callback)
            size += request.size
        work = Transaction(requests, self.clock.now, self._last_created)
        self.backend.transact(work, partial(self._committed, callbacks))

    def _committed(self, callbacks: list[Callback], outcome: Outcome | StoreError) -> None:
        if isinstance(outcome, StoreError):
            # Those still queued would each wait as long again, to learn the same.
            callbacks += [callback for _, callback in self._queue]
            self._queue.clear()
            for callback in callbacks:
                self._safely(callback, type(outcome)(*outcome.args))
        else:
            self._last_created = outcome.tx.last_created
            self.commits += bool(outcome.writes)
            self._safely(self._report, outcome)
            for callback, answer in zip(callbacks, outcome.answers, strict=True):
                self._safely(callback, answer)
            if outcome.tx.rings:
                self._safely(self._ring, outcome.tx.rings)
        if self._queue:
            self.loop.call_soon(self._gather, 0, context=self._context)
        else:
            self._committing = False
            if self._drained is not None:
                resolve(self._drained, None)

    def _safely(self, callback: Callback, value: Any) -> None:
        try:
            callback(value)
        except Exception as error:  # the others in the batch still get their answers
            self.loop.call_exception_handler({"message": "tarry callback", "exception": error})

    def _report(self, outcome: Outcome) -> None:
        logs.log_events(outcome.tx.logged)
        for event, fields in outcome.tx.warnings:
            logs.warn(event, **fields)
        if self.telemetry is not None and outcome.writes:
            logged = (event for _, _, events in outcome.tx.logged for event in events)
            self.telemetry.committed(len(outcome.answers), logged)

    def _ring(self, rings: list[tuple[str, str, Any]]) -> None:
        elsewhere = {(channel, detail): None for channel, detail, _ in rings if channel != self.id}
        if elsewhere:
            self.backend.doorbell.ring(list(elsewhere))
        for channel, detail, value in rings:
            self.switchboard.notify(channel, detail, value)


def resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)
