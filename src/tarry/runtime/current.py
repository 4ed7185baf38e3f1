"""Finds the workflow or the step that is running now."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

from msgspec import Struct

from tarry.codec import homes
from tarry.errors import ContextError
from tarry.model.clock import to_datetime
from tarry.runtime.body import Body
from tarry.runtime.journal import Journal
from tarry.runtime.loop.threads import running


@dataclass(frozen=True)
class WorkflowInfo:
    run_id: str
    workflow_name: str
    started_at: datetime | None
    scheduled_for: datetime | None = None  # the tick that started it


@dataclass(frozen=True)
class StepInfo:
    run_id: str
    step_id: str  # the same for every attempt, so it serves as an idempotency key
    step_name: str
    attempt: int
    step_started_at: datetime  # of the first attempt
    checkpoint: Any = field(default=None, repr=False, hash=False)  # of earlier attempts


Stream = tuple[str, str]  # a run's id, and a name
StreamVerb = Literal["write", "close", "drain"]


class Outlet(Protocol):
    """Takes what an attempt gives out while it runs, from any thread."""

    def beat(self, checkpoint: bytes | None) -> None:
        """Raises CancelledError once the attempt is of no more use."""

    async def send(self, stream: Stream, verb: StreamVerb, chunk: bytes = b"") -> None: ...


class StepScope(Struct):
    """One attempt at a step."""

    run_id: str
    step_id: str
    name: str
    attempt: int
    started_at: int
    workflow: str
    run_started_at: int | None
    author: str | None = None  # by which it may write. None in a plain call, outside any run
    trace: str | None = None
    scheduled_for: int | None = None
    handles_failure: bool = False
    checkpoint: bytes | None = None
    outlet: Outlet | None = None
    once_names: set[str] | None = None  # those that it has given to `tarry.once`
    # Of a step in a thread: entered while it is blocked in a call of tarry's.
    lend_thread: Callable[[], AbstractContextManager[None]] = nullcontext

    def info(self) -> StepInfo:
        started_at = to_datetime(self.started_at)
        checkpoint = self.checkpoint and homes.decode(self.checkpoint, "checkpoint")
        return StepInfo(self.run_id, self.step_id, self.name, self.attempt, started_at, checkpoint)


step_scope: ContextVar[StepScope | None] = ContextVar("tarry.step_scope", default=None)


def body_or_none() -> Body | None:
    return running.owner  # type: ignore[no-any-return]


def body_for(call: str) -> Body:
    body: Body | None = running.owner
    if body is None:
        where = "a step" if step_scope.get() else "ordinary code"
        raise ContextError(
            f"{call} works only in a running workflow, and this is {where}. "
            "A workflow is run with tarry.start()."
        )
    return body


def whose() -> Journal | StepScope | None:
    """Whichever of a body and a step is running, for its `run_id`."""
    body = body_or_none()
    return step_scope.get() if body is None else body.journal
