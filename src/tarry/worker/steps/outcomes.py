"""How the end of an attempt becomes an event: a result, a retry, or the step's failure. No I/O."""

import enum
from typing import NamedTuple

from tarry.codec import failures
from tarry.errors import FatalError, TarryError
from tarry.model import events
from tarry.runtime.specs import StepSpec

Outcome = events.StepCompleted | events.StepFailed | events.StepRetrying


class Stop(enum.Enum):
    CANCELLED = "was cancelled"
    SHUTDOWN = "was cut off as its worker stopped"
    CRASH = "was cut off: its worker died or lost its lease"


class StepInterruptedError(TarryError):
    pass


class Ended(NamedTuple):
    """An attempt that has ended without a result."""

    step: StepSpec
    op: int
    attempts_used: int
    at: int

    def stopped(self, why: Stop, *, had_begun: bool) -> Outcome:
        if why is Stop.SHUTDOWN and (self.step.retries.max_retries != 0 or not had_begun):
            return self._retrying(None, self.at)
        error = StepInterruptedError(f"The step {self.step.name} {why.value}.")
        if why is Stop.CRASH and self.step.retries.allows_another(self.attempts_used):
            return self._retrying(error, self.at)
        return self._given_up(error)

    def raised(self, error: BaseException) -> Outcome:
        if not self.step.retries.allows_another(self.attempts_used, error):
            return self._given_up(error)
        try:
            retry_at = self.step.retries.retry_at(self.attempts_used, error, self.at)
        except Exception as mistake:  # in retry_after, or in the user's backoff function
            return self._given_up(mistake)
        return self._retrying(error, retry_at)

    def _retrying(self, error: BaseException | None, retry_at: int) -> Outcome:
        failure = None if error is None else failures.capture(error)
        return events.StepRetrying(0, self.at, self.op, self.step.name, failure, retry_at)

    def _given_up(self, error: BaseException) -> Outcome:
        if not isinstance(error, FatalError):
            attempts = f"{self.attempts_used} attempt{'s' if self.attempts_used != 1 else ''}"
            cause, last = error, failures.capture(error, depth=1)
            error = FatalError(
                f"The step {self.step.name} failed after {attempts}: "
                f"{last.short_name}: {last.message}"
            )
            error.__cause__ = cause
        return events.StepFailed(0, self.at, self.op, self.step.name, failures.capture(error))
