"""What a body has asked for and still waits on: steps, timers and calls to the store."""

from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any

from tarry.codec.signature import describe_call
from tarry.model.commands import Call
from tarry.model.durations import Span
from tarry.runtime.loop import Future, Handle

if TYPE_CHECKING:
    from tarry.runtime.definitions import Step
    from tarry.runtime.machine import Machine


class StepCall:
    __slots__ = (
        *("abandoned", "arguments", "attempt", "forgiven", "future", "log", "op", "retry_at"),
        *("running", "site", "started_at", "starts", "step"),
    )

    def __init__(
        self, op: int, log: int, step: "Step[..., Any]", arguments: bytes, future: Future, site: str
    ) -> None:
        self.op = op
        self.log = log
        self.step = step
        self.arguments = arguments
        self.future = future
        self.site = site
        self.attempt = 0  # attempts used, the running one included
        self.forgiven = 0  # of those, the ones from before a retry()
        self.starts = 0  # also counts those that a clean shutdown gave back
        self.started_at = 0
        self.retry_at = 0
        self.running = False  # by the log: started, with no outcome yet
        self.abandoned = False  # it gets no further attempt

    def __str__(self) -> str:
        return f"calls {describe_call(self.step.name, self.arguments)}"


class Timer(Handle):
    __slots__ = ("due", "machine", "op", "site", "span")

    def __init__(
        self,
        machine: "Machine",
        op: int,
        span: Span,
        callback: Callable[..., Any],
        args: Any,
        context: Context | None,
        site: str,
    ) -> None:
        super().__init__(callback, args, context)
        self.machine = machine
        self.op = op
        self.span = span
        self.site = site
        self.due = span.deadline(machine.now)

    def cancel(self) -> None:
        super().cancel()
        self.machine.forget(self.op)

    def when(self) -> float:
        return (self.due - self.machine.started_at) / 1e6

    def __str__(self) -> str:
        return "starts a timer"


class StoreCall:
    __slots__ = ("arguments", "call", "future", "op", "site")

    def __init__(self, op: int, call: Call[Any], arguments: bytes, future: Future, site: str):
        self.op = op
        self.call = call
        self.arguments = arguments
        self.future = future
        self.site = site

    def __str__(self) -> str:
        return f"makes {describe_call(self.call.logged_as, self.arguments)}"
