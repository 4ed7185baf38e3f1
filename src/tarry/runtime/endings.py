"""How a body's outcome becomes the last event of its log."""

from typing import Any

from tarry.codec import failures
from tarry.codec.typed import Codec
from tarry.errors import RunCancelledError, WorkflowRunFailedError
from tarry.model import events
from tarry.model.events import CancelRequested, Ending, RunCancelled, RunFailed

_ORIGIN = "__tarry_origin__"


def mark_origin(error: BaseException, seq: int, op: int) -> BaseException:
    """Notes the first event and the first operation that follow from this error."""
    vars(error).setdefault(_ORIGIN, (seq, op))
    return error


def mark_foreign(error: BaseException, seq: int, op: int) -> BaseException:
    """For one from a step or another run. The body may raise its cause in its place."""
    for each in _related(error):
        mark_origin(each, seq, op)
    return error


def came_before(error: BaseException, position: int) -> bool:
    """Whether the body has seen an event since it first had this error."""
    return _ORIGIN in vars(error) and bool(vars(error)[_ORIGIN][0] < position)


def _origin(error: BaseException) -> tuple[int, int] | None:
    marked = (vars(each)[_ORIGIN] for each in _related(error) if _ORIGIN in vars(each))
    return min(marked, default=None)


def _related(error: BaseException) -> list[BaseException]:
    related, seen = [error], {id(error)}
    for each in related:
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                related.append(other)
    return related


def completed(value: Any, codec: Codec, workflow: str) -> Ending:
    try:
        return events.completed(codec.encode(value, f"{workflow}() result"))
    except Exception as error:
        return failed(error)


def failed(error: BaseException) -> RunFailed:
    return events.failed(failures.capture(error), cut=_origin(error))


def cancelled(request: CancelRequested, otherwise: object) -> RunCancelled:
    """However a body ends after a cancel, the run is cancelled. A failed clean-up is kept."""
    failure = otherwise.failure if isinstance(otherwise, RunFailed) else None
    if failure is not None and failure.name in ("CancelledError", "RunCancelledError"):
        failure = None
    return events.cancelled(request.reason, failure=failure)


def error_of(run_id: str, ending: RunFailed | RunCancelled) -> Exception:
    """What `return_value()` raises."""
    if isinstance(ending, RunFailed):
        error = failures.restore(ending.failure)
        return WorkflowRunFailedError(run_id, error, error_code=ending.code)
    stopped = RunCancelledError(run_id, ending.reason)
    if ending.failure is not None:
        stopped.__cause__ = failures.restore(ending.failure)
    return stopped
