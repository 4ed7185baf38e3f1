"""The store as the rest of tarry sees it: one ordered queue of requests, committed in groups."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

import anyio

from tarry import logs, telemetry
from tarry.errors import StoreError
from tarry.model import bounds, ids
from tarry.model.events import FORMAT
from tarry.store import formats
from tarry.store.backend import PATIENCE_SECONDS, Backend, RefusedError, UnavailableError
from tarry.store.rows import Values
from tarry.store.tx.request import Request
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.waking.notices import Notice
from tarry.store.waking.switchboard import Switchboard

T = TypeVar("T")
# Gets the answer, or the exception that stands for it.
Callback = Callable[[Any], None]
_Batch = list[tuple[Request[Any], Callback]]
_REQUEST = itemgetter(0)


def pause_after(failures: int) -> float:
    """Seconds to back off for."""
    return min(0.01 * 2.0 ** min(failures, 10), 1.0)


class Store:
    """One process's way to the database. It is used from one event loop only.

    Requests are decided in the order submitted, and whatever arrives during one commit shares the
    next. After a commit, answers and notices are delivered in the order that the rules made them,
    before the next batch is formed.

    A request that the database refuses fails alone. If the store cannot be reached, all that are
    queued fail together, so none overtakes one that will be repeated.
    """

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
        self._halves: list[_Batch] = []  # of a batch that was refused; the last goes first
        self._committing = False
        self._is_grouping = False
        self._follow_ups: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._reads = 0
        self._last_created = 0
        self._emptied: asyncio.Future[None] | None = None
        self._context = Context()  # so that no caller's variables are kept alive by a batch

    async def open(
        self, *, create: bool = True, if_older: formats.IfOlder = formats.refuse
    ) -> None:
        try:
            await self.backend.open(create=create)
            await self.backend.doorbell.open(self.id, self.switchboard.notify)
            if self.backend.format < FORMAT:
                await if_older(self.backend)
        except BaseException:
            await asyncio.shield(self.close())
            raise

    async def close(self) -> None:
        """Finishes what was submitted, and refuses the rest."""
        self.closed = True
        self.switchboard.close()
        try:
            if self._committing:
                self._emptied = self.loop.create_future()
                await self._emptied
        finally:
            await self.backend.doorbell.close()
            await self.backend.close()

    @property
    def is_idle(self) -> bool:
        return not self._committing and not self._reads

    def soon(self, callback: Callable[..., None], *arguments: Any) -> None:
        """What a large batch's answers schedule runs together, after the tasks that they woke.

        Python gets through a batch much faster one kind of work at a time.
        """
        if self._is_grouping:
            self._follow_ups.append((callback, arguments))
        else:
            self.loop.call_soon(callback, *arguments, context=self._context)

    def _follow_up(self) -> None:
        callbacks = self._follow_ups
        try:
            while callbacks:
                callback, arguments = callbacks.popleft()
                callback(*arguments)
        finally:
            if callbacks:  # one has raised
                self.soon(self._follow_up)

    def submit(self, request: Request[Any], callback: Callback) -> None:
        """The callback comes after the commit, and never from inside this call."""
        if self.closed:
            self.loop.call_soon(callback, StoreError("The client is closed."))
            return
        self._queue.append((request, callback))
        if not self._committing:
            self._committing = True
            self.soon(self._gather, 1)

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

    def _gather(self, expected: int) -> None:
        """Commits once those whom the last commit answered are back, or the queue stops growing."""
        if not self._queue:
            self._committing = False
            if self._emptied is not None:
                resolve(self._emptied, None)
            return
        if expected != len(self._queue) < bounds.BATCH_REQUESTS:
            self.soon(self._gather, len(self._queue))
            return
        batch: _Batch = [self._queue.popleft()]
        size = batch[0][0].size
        while self._queue and len(batch) < bounds.BATCH_REQUESTS and size < bounds.BATCH_BYTES:
            batch.append(self._queue.popleft())
            size += batch[-1][0].size
        if size > bounds.LIGHT_BATCH_BYTES:
            _, alike = next(groupby(batch, lambda each: each[0].locks_a_lease))
            count = len([*alike])
            self._queue.extendleft(reversed(batch[count:]))
            del batch[count:]
        self._commit(batch)

    def _commit(self, batch: _Batch) -> None:
        work = Transaction([*map(_REQUEST, batch)], self.clock.now, self._last_created)
        self.backend.transact(work, partial(self._committed, batch))

    def _committed(self, batch: _Batch, outcome: Outcome | StoreError) -> None:
        if isinstance(outcome, Outcome):
            self._is_grouping = len(batch) > bounds.SMALL_BATCH_REQUESTS
            try:
                self._deliver(batch, outcome)
            finally:
                self._is_grouping = False
                if self._follow_ups:
                    self.soon(self._follow_up)
        elif isinstance(outcome, RefusedError) and len(batch) > 1:
            self._halves += batch[len(batch) // 2 :], batch[: len(batch) // 2]
        else:
            self._fail(batch, outcome)
        if self._halves:
            self._commit(self._halves.pop())
        else:
            self.soon(self._gather, len(self._queue) + len(batch))

    def _deliver(self, batch: _Batch, outcome: Outcome) -> None:
        self._last_created = outcome.tx.last_created
        self.commits += bool(outcome.writes)
        self._safely(self._report, outcome)
        notices, notify, delivered = outcome.tx.notices, self.switchboard.notify, 0
        for (_, callback), answer, upto in zip(batch, outcome.answers, outcome.notices_upto):  # noqa: B905
            while delivered < upto:
                self._safely(notify, notices[delivered])
                delivered += 1
            self._safely(callback, answer)
        if notices:
            for notice in notices[delivered:]:  # the backend's own
                self._safely(notify, notice)
            self._safely(self._notify_others, notices)

    def _fail(self, batch: _Batch, error: StoreError) -> None:
        if not isinstance(error, RefusedError):
            while self._halves:
                batch += self._halves.pop()
            batch += self._queue
            self._queue.clear()
        for _, callback in batch:
            self._safely(callback, type(error)(*error.args))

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

    def _notify_others(self, notices: list[Notice]) -> None:
        if others := [each for each in notices if each.sent_fields and each.key != self.id]:
            self.backend.doorbell.send(others)


async def call_apart(backend: Backend, request: Request[T]) -> T:
    """On a connection of its own, for when the usual one, or its loop, is held up."""
    store = Store(backend.another())
    try:
        await store.backend.open(create=False)
        return await store.call(request)
    finally:
        with anyio.CancelScope(shield=True):
            await store.close()


def resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)
