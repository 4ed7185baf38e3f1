"""Every error that tarry raises."""

from datetime import datetime, timedelta
from typing import Any, Literal

ErrorCode = Literal["USER_ERROR", "REPLAY_DIVERGENCE"]


def missing_extra(feature: str, package: str | None, extra: str) -> str:
    """The message for an optional package that is not installed."""
    return f"{feature} needs {package}: install tarry with its extra {extra!r}."


class TarryError(Exception):
    """The base of tarry's errors."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Not by its constructor, which would take the message for a token or an id."""
        return _rebuilt, (type(self), self.args), vars(self)


def _rebuilt(kind: type[TarryError], args: tuple[Any, ...]) -> TarryError:
    return kind.__new__(kind, *args)


class FatalError(TarryError):
    """A failure that another attempt cannot mend. A step that raises it is not retried."""


class RetriesExhaustedError(FatalError):
    """A step has run out of retries. Its last error is the `__cause__`."""


class TypeValidationError(FatalError):
    """A value does not fit its annotation."""


class ArgumentError(TypeValidationError, TypeError):
    """A call's arguments do not bind to the parameters. As for any function, it is a TypeError."""


class SerializationError(FatalError):
    """A value cannot be stored, or stored bytes cannot be read."""


class LimitError(FatalError):
    """One of the stated limits is passed. Nothing was written."""


class UsageError(FatalError, ValueError):
    """An argument or a setting makes no sense, such as a mistyped duration."""


class ContextError(TarryError, RuntimeError):
    """A call was made where it cannot work, such as `sleep()` outside a workflow."""


class RetryableError(TarryError):
    """Raised by a step to say when its next attempt is due."""

    def __init__(
        self, message: str, *, retry_after: float | timedelta | str | datetime | None = None
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NondeterminismError(TarryError):
    """A workflow does something that would not replay alike."""


class ReplayDivergenceError(NondeterminismError):
    """Today's code does not do what a run's log records."""

    seq: int | None = None  # the event at which it does not
    outline: str = ""  # the difference, with no value or token in it


class StoreError(TarryError):
    """The store cannot be opened, reached or written."""


class EntityConflictError(TarryError):
    """The call contradicts what is already stored."""


class RemoteError(TarryError):
    """Stands in for an exception whose class this process has not imported."""

    def __init__(self, message: str, *, name: str) -> None:
        super().__init__(message)
        self.name = name


class RunNotFoundError(TarryError, RuntimeError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"There is no run {run_id!r} in this store.")
        self.run_id = run_id


class ScheduleNotFoundError(TarryError):
    def __init__(self, schedule_id: str) -> None:
        super().__init__(f"There is no schedule {schedule_id!r} in this store.")
        self.schedule_id = schedule_id


class RunCancelledError(TarryError, RuntimeError):
    def __init__(self, run_id: str, reason: str | None = None) -> None:
        super().__init__(f"Run {run_id} was cancelled" + (f": {reason}" if reason else "."))
        self.run_id = run_id
        self.reason = reason


class WorkflowRunFailedError(TarryError):
    """The run failed. `error` is what it raised, with the original traceback as a note."""

    def __init__(
        self, run_id: str, error: BaseException, *, error_code: ErrorCode = "USER_ERROR"
    ) -> None:
        name = error.name if isinstance(error, RemoteError) else type(error).__name__
        super().__init__(f"Run {run_id} failed with {name}: {error}")
        self.run_id = run_id
        self.error = error
        self.error_code = error_code
        self.__cause__ = error


class HookNotFoundError(TarryError):
    waits_until = 0  # recorded for a workflow's resume(wait=), so that replay obeys it

    def __init__(self, token: str, reason: Literal["unknown", "ended"] = "unknown") -> None:
        super().__init__(
            f"No hook has claimed the token {token!r}. If its run may not be there yet, wait."
            if reason == "unknown"
            else f"The hook for the token {token!r} has ended."
        )
        self.token = token
        self.reason = reason


class HookConflictError(TarryError):
    def __init__(self, token: str, conflicting_run_id: str | None = None) -> None:
        super().__init__(f"The token {token!r} is claimed by run {conflicting_run_id}.")
        self.token = token
        self.conflicting_run_id = conflicting_run_id


class HookDisposedError(TarryError):
    def __init__(self, token: str) -> None:
        super().__init__(f"The hook for the token {token!r} is disposed.")
        self.token = token


class HookResumeConflictError(TarryError):
    def __init__(self, resume_id: str, difference: str = "another payload") -> None:
        super().__init__(f"The resume id {resume_id!r} was already used with {difference}.")
        self.resume_id = resume_id


class StreamRewoundError(TarryError):
    """A step has withdrawn chunks that this reader had. Iterate it again to go on from `keep`."""

    def __init__(self, keep: int) -> None:
        super().__init__(keep)
        self.keep = keep

    def __str__(self) -> str:
        return (
            "A step that was retried has withdrawn chunks that this reader had. "
            f"Keep the stream's first {self.keep:,}, and iterate the same reader again."
        )
