"""A body's timers, and what their events do."""

import heapq
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.durations import Span
from tarry.runtime.journal import Journal
from tarry.runtime.loop.futures import Future, Handle

Callback = tuple[Callable[..., Any], Any, Context | None]  # with its arguments and its context


class Timer(Handle):
    __slots__ = ("_seconds", "_timers", "op", "site", "span")
    does = "starts a timer"

    def __init__(
        self, timers: "Timers", journal: Journal, span: Span, callback: Callback, site: str
    ) -> None:
        super().__init__(*callback)
        self.op = journal.next_op()
        self.span = span
        self.site = site
        self._timers = timers
        self._seconds = (span.deadline(journal.now) - journal.started_at) / SECOND

    def cancel(self) -> None:
        super().cancel()
        self._timers.cancelled(self.op)

    def when(self) -> float:
        return self._seconds


class Timers:
    __slots__ = ("_journal", "_live", "deadlines", "unwritten")

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._live: dict[int, None] = {}
        self.unwritten: dict[int, Timer] = {}
        # A heap of (deadline, op). A cancelled timer stays in it until it is in the way.
        self.deadlines: list[tuple[int, int]] = []

    def earliest(self) -> tuple[int, int] | None:
        """The deadline and the operation of the first recorded timer that is still live."""
        deadlines = self.deadlines
        while deadlines and deadlines[0][1] not in self._live:
            heapq.heappop(deadlines)
        return deadlines[0] if deadlines else None

    def take_unwritten(self, now: int) -> tuple[list[events.WaitCreated], list[int]]:
        """A timer counts from when it is recorded, so catching up cannot make it expire at once.

        With them come the operations of those that are set for a moment instead.
        """
        timers, self.unwritten = self.unwritten.values(), {}
        created = [events.WaitCreated(0, now, each.op, each.span.deadline(now)) for each in timers]
        return created, [each.op for each in timers if each.span.is_moment]

    def clear(self) -> None:
        self.unwritten.clear()

    # From the body.

    def start(self, span: Span, callback: Callback, site: str) -> Timer:
        timer = Timer(self, self._journal, span, callback, site)
        self._journal.open(timer.op, timer)
        self._live[timer.op] = None
        self.unwritten[timer.op] = timer
        return timer

    def sleep(self, span: Span) -> Coroutine[Any, Any, None]:
        waiting = self._sleep(span, self._journal.site())
        waiting.__qualname__ = "sleep"  # type: ignore[attr-defined]
        return waiting

    async def _sleep(self, span: Span, site: str) -> None:
        future = self._journal.loop.new_future()
        timer = self.start(span, (_wake, (future,), None), site)
        try:
            await future
        finally:
            timer.cancel()

    def cancelled(self, op: int) -> None:
        if op in self._live and op not in self.unwritten:
            self._note_cancelled(op)
        self._forget(op)

    def _note_cancelled(self, op: int) -> None:
        self._journal.given_up[op] = events.WaitCancelled(0, 0, op)

    def _forget(self, op: int) -> None:
        self._journal.close(op)
        self._live.pop(op, None)
        self.unwritten.pop(op, None)

    # From the log.

    def on_created(self, event: events.WaitCreated) -> None:
        journal = self._journal
        if event.op < journal.issued and journal.operation(event.op) is None:
            return self._note_cancelled(event.op)  # since it was written
        journal.expect(event.op, Timer)
        self.unwritten.pop(event.op, None)
        heapq.heappush(self.deadlines, (event.deadline, event.op))
        if len(self.deadlines) > 64 + 2 * len(self._live):
            self.deadlines = sorted(each for each in self.deadlines if each[1] in self._live)

    def on_completed(self, event: events.WaitCompleted) -> None:
        journal = self._journal
        if journal.operation(event.op) is not None:
            journal.loop.ready.append(journal.expect(event.op, Timer))
            self._forget(event.op)


def _wake(future: Future) -> None:
    if not future.done():
        future.set_result(None)
