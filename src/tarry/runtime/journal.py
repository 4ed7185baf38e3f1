"""A body's place in its log, and the operations that it has issued."""

import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from tarry import logs
from tarry.model import events, limits
from tarry.model.commands import Command
from tarry.runtime import endings, sites
from tarry.runtime.divergence import Mismatch, Words
from tarry.runtime.loop.event_loop import Loop
from tarry.runtime.loop.futures import Future

T = TypeVar("T")
_EVENTS_FOR_AN_OPERATION = 2


class Operation(Protocol):
    """A step, timer, hook, reply or call that a body has issued."""

    @property
    def does(self) -> Words | str: ...
    @property
    def site(self) -> str: ...


class Journal:
    """What the parts of one body share. They read its fields, and change it by its methods.

    Operations are numbered in the order that the body issues them, and each event names its
    operation. So a replay matches events to operations by number, and needs nothing else.
    """

    __slots__ = (
        *("_applied", "_operations", "owed", "cancel", "finished", "format", "frozen", "is_new"),
        *("issued", "log_number", "loop", "now", "position", "run_id", "started_at", "stored"),
        *("given_up", "has_started", "workflow"),
    )

    def __init__(self, run_id: str, workflow: str, loop: Loop, stored: int, applied: int) -> None:
        self.run_id = run_id
        self.workflow = workflow
        self.loop = loop
        self.stored = stored  # the length of the log when this body began to replay it
        self._applied = applied  # how much of that an earlier body had run on
        self.position = 0  # events applied
        self.is_new = False  # whether the latest event is not yet in the store
        self.format = 1  # whose rules apply at this position
        self.log_number = 0
        self.now = 0
        self.has_started = False
        self.started_at = 0
        self.issued = 0
        self.cancel: events.CancelRequested | None = None
        self.frozen = False  # between a cancel request and the last running step's outcome
        self.finished = False
        self._operations: dict[int, Operation] = {}
        # In the order issued, until the log has it. A function gives its command at the flush.
        self.owed: dict[int | str, Command | Callable[[], Command]] = {}
        self.given_up: dict[int, events.GivenUp] = {}  # by operation, until the log has it

    @property
    def replaying(self) -> bool:
        return self.position <= self._applied or self.loop.closed

    # The log moves on.

    def move_past(self, event: events.AnyEvent, is_new: bool) -> None:
        event.seq, self.is_new = self.position, is_new
        self.position += 1
        if event.time > self.now:
            self.now = event.time

    def on_log_begun(
        self, event: events.RunCreated | events.RunRetried | events.RunRewound
    ) -> None:
        self.log_number = event.log

    def on_format(self, event: events.RunCreated | events.FormatChanged) -> None:
        self.format = event.format

    def start(self) -> None:
        self.has_started, self.started_at = True, self.now

    def freeze(self, cancel: events.CancelRequested) -> None:
        self.cancel, self.frozen = cancel, True

    def thaw(self) -> None:
        self.frozen = False

    def finish(self) -> None:
        self.finished = True

    # Operations.

    def next_op(self) -> int:
        if self.loop.closed:
            self.loop.refuse_if_closed()
            return -1
        needed = self.position + _EVENTS_FOR_AN_OPERATION * (len(self._operations) + 1)
        if needed > limits.LOG_EVENTS:
            limits.check_log_length(needed)
        if sys.exception() is not None:
            self.note_failure_in_hand()
        self.issued += 1
        return self.issued - 1

    def open(self, op: int, operation: Operation) -> None:
        self._operations[op] = operation

    def operation(self, op: int) -> Operation | None:
        return self._operations.get(op)

    def expect(self, op: int, kind: type[T]) -> T:
        """The open operation that an event names, which must be of that kind."""
        operation = self._operations.get(op)
        if type(operation) is kind:
            return operation
        if operation is not None:
            raise Mismatch(operation.does, operation.site)
        # Only a timer can be issued and then gone before the log has it.
        raise Mismatch("starts a timer there, and" if op < self.issued else "never does that: it")

    def close(self, op: int) -> None:
        self._operations.pop(op, None)
        self.owed.pop(op, None)

    def owe(self, key: int | str, command: Command | Callable[[], Command]) -> None:
        self.owed[key] = command

    def no_longer_owe(self, key: int | str) -> None:
        self.owed.pop(key, None)

    def take_owed(self) -> list[Command]:
        commands = [each() if callable(each) else each for each in self.owed.values()]
        self.owed.clear()
        return commands

    def on_given_up(self, event: events.GivenUp) -> None:
        self.given_up.pop(event.op, None)

    def clear(self) -> None:
        self._operations.clear()
        self.owed.clear()

    # Outcomes, on their way to the body.

    def is_awaited(self, future: Future) -> bool:
        return not self.finished and not future.done()

    def raise_in(self, future: Future, error: BaseException) -> None:
        if self.frozen:  # the cancel is what the body must see
            future.cancel()
        else:
            future.set_exception(endings.mark_foreign(error, self.position - 1, self.issued))

    def note_failure_in_hand(self) -> None:
        """What a body does in an `except` or `finally` follows from the error, for `retry()`."""
        if (error := sys.exception()) is not None:
            endings.mark_origin(error, self.position, self.issued)

    def site(self) -> str:
        """The user's line, if the log could still contradict it. Finding it costs time."""
        return sites.caller() if self.position < self.stored else sites.UNKNOWN

    def warn(self, event: str, **fields: Any) -> None:
        if not self.replaying:
            logs.warn(event, run_id=self.run_id, workflow=self.workflow, **fields)
