"""The functions that a workflow or a step calls to learn about itself, and about time."""

import random as _random
import uuid
from collections.abc import Coroutine
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn, cast

from tarry import logs
from tarry.codec import encoding, homes
from tarry.errors import ContextError
from tarry.model import durations
from tarry.model.clock import to_datetime
from tarry.runtime.current import StepInfo, WorkflowInfo, body_for, body_or_none, step_scope

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


def sleep(duration: durations.Duration) -> Coroutine[Any, Any, None]:
    """Waits durably, for a length of time or until an aware datetime."""
    return body_for("tarry.sleep()").timers.sleep(durations.parse(duration))


def now() -> datetime:
    """The time of the run's latest event. It never goes back, and is the same on replay."""
    return to_datetime(body_for("tarry.now()").journal.now)


def time_ns() -> int:
    return body_for("tarry.time_ns()").journal.now * 1000


def random() -> _random.Random:
    """The run's own generator, which gives the same numbers on replay."""
    return body_for("tarry.random()").generator("random")


def uuid4() -> uuid.UUID:
    bits = body_for("tarry.uuid4()").generator("uuid").getrandbits(128)
    return uuid.UUID(int=bits, version=4)


def patched(name: str) -> bool:
    """True for new runs, and false for one that passed this point before the change."""
    return body_for("tarry.patched()").choices.patched(name)


async def continue_as_new(*args: Any, **kwargs: Any) -> NoReturn:
    """Starts the workflow over with these arguments and a fresh log, as the same run."""
    await body_for("tarry.continue_as_new()").continue_as_new(args, kwargs)


def set_state(value: Any) -> None:
    """Sets what `run.state()` gives. It is stored with the next flush, and is not in the log."""
    body_for("tarry.set_state()").state = encoding.encode(value, "the state")


def in_workflow() -> bool:
    """Whether a workflow's body is what is running. It is false in a step."""
    return body_or_none() is not None


def is_replaying() -> bool:
    """Whether a body is going over what it has done before, and so should not log it again."""
    body = body_or_none()
    return body is not None and body.journal.replaying


def get_workflow_metadata() -> WorkflowInfo:
    if body := body_or_none():
        journal = body.journal
        times: tuple[int | None, int | None] = journal.started_at, body.created.scheduled_for
        return WorkflowInfo(journal.run_id, journal.workflow, *map(_moment, times))
    scope = step_scope.get()
    if scope is None:
        raise ContextError("get_workflow_metadata() works only in a workflow or a step.")
    times = scope.run_started_at, scope.scheduled_for
    return WorkflowInfo(scope.run_id, scope.workflow, *map(_moment, times))


def _moment(micros: int | None) -> datetime | None:
    return None if micros is None else to_datetime(micros)


def get_step_metadata() -> StepInfo:
    scope = step_scope.get()
    if scope is None:
        raise ContextError("get_step_metadata() works only in a step.")
    return scope.info()


def heartbeat(checkpoint: Any = None) -> None:
    """Says that the step is alive, and perhaps how far it has come, for its next attempt.

    Raises `asyncio.CancelledError` once the attempt is cancelled, timed out or disowned.
    """
    scope = None if body_or_none() else step_scope.get()
    if scope is None:
        raise ContextError(
            "heartbeat() works only in a step. Give a thread of its own the step's context, "
            "as with contextvars.copy_context().run."
        )
    if scope.outlet is not None:  # a step that is called plainly has no worker
        scope.outlet.beat(None if checkpoint is None else homes.encode(checkpoint, "checkpoint"))


class _RunLogger:
    """Looks up the run at each call, so it can be imported, bound and kept anywhere."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def bind(self, **fields: Any) -> "_RunLogger":
        return _RunLogger(self._fields | fields)

    def new(self, **fields: Any) -> "_RunLogger":
        return _RunLogger(fields)

    def unbind(self, *keys: str) -> "_RunLogger":
        return _RunLogger({key: value for key, value in self._fields.items() if key not in keys})

    try_unbind = unbind

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        if method.startswith("a"):  # structlog's own ainfo() and its like need a thread

            async def log_in_place(*args: Any, **kwargs: Any) -> None:
                getattr(self, method[1:])(*args, **kwargs)

            return log_in_place

        def log(*args: Any, **kwargs: Any) -> Any:
            run: dict[str, Any] = {}
            if body := body_or_none():
                if body.journal.replaying:
                    return None
                run = {"run_id": body.journal.run_id, "workflow": body.journal.workflow}
            elif scope := step_scope.get():
                run = {"run_id": scope.run_id, "workflow": scope.workflow, "step": scope.name}
            return getattr(logs.get_logger().bind(**run | self._fields), method)(*args, **kwargs)

        return log


logger = cast("FilteringBoundLogger", _RunLogger({}))
