"""How the end of an attempt becomes an event: a result, a retry, or the step's failure. No I/O."""

import enum
from typing import NamedTuple

from tarry import logs
from tarry.codec import failures
from tarry.errors import FatalError, RetriesExhaustedError, TarryError
from tarry.model import deaths, events
from tarry.model.clock import SECOND
from tarry.model.deaths import CutOffs
from tarry.runtime.retries import Judgement
from tarry.runtime.specs import StepSpec
from tarry.store.secrecy.keys import MissingKeyError

_KEY_SECONDS = 10
Outcome = events.StepOutcome


class Stop(enum.Enum):
    CANCELLED = "was cancelled"
    SHUTDOWN = "was cut off as its worker stopped"


class StepInterruptedError(TarryError):
    pass


class Ended(NamedTuple):
    """An attempt that has ended without a result."""

    step: StepSpec
    op: int
    attempts_used: int
    tried_since: int
    at: int

    def stopped(self, why: Stop, *, had_begun: bool) -> Outcome:
        if why is Stop.SHUTDOWN and (self.step.retries.max_retries != 0 or not had_begun):
            return self._retrying(None, self.at)
        error = StepInterruptedError(f"The step {self.step.name} {why.value}.")
        return self._given_up(error, FatalError if why is Stop.CANCELLED else RetriesExhaustedError)

    def cut_off(self, cut_offs: CutOffs) -> Outcome:
        name = self.step.name
        error = StepInterruptedError(
            f"The step {name} was cut off: its worker died or lost its lease."
        )
        if self.step.retries.max_retries == 0:
            return self._given_up(error, RetriesExhaustedError)
        if cut_offs.count >= deaths.STEP_IS_GUILTY_AT:
            guilt = (
                f"The step {name} killed or blocked {cut_offs.count} workers in a row as it ran."
            )
            return self._given_up(RetriesExhaustedError(guilt), RetriesExhaustedError)
        failure = failures.capture(error)
        return events.StepRetrying(0, self.at, self.op, name, failure, self.at, cut_offs)

    def raised(self, error: BaseException, judged: Judgement | None) -> Outcome:
        """An error from a child process has been `judged` there, if the child knows the options."""
        policy = self.step.retries
        if isinstance(error, MissingKeyError) and policy.max_retries != 0:
            # A deploy's mistake, so it costs no retry.
            logs.warn("key_missing", step=self.step.name, cause=str(error))
            return self._retrying(None, self.at + _KEY_SECONDS * SECOND)
        try:
            if judged is None:
                judged = policy.judge(error)
            elif judged.wants_another is None and policy.retry_if:
                judged.wants_another = policy.judge(error).wants_another
            if judged.wants_another is False:
                return self._ended_by(error, FatalError)
            if not self._may_go_again:
                return self._ended_by(error, RetriesExhaustedError)
            if judged.retry_after is None:
                retry_at = policy.retry_at(self.attempts_used, error, self.at)
            else:
                retry_at = judged.retry_after.deadline(self.at)
        except FatalError as mistake:  # in retry_after, or in one of the user's functions
            return self._given_up(mistake, FatalError)
        if retry_at > (ends_at := policy.ends_at(self.tried_since)):
            if judged.retry_after is not None:
                return self._ended_by(error, RetriesExhaustedError)
            retry_at = ends_at
        return self._retrying(error, retry_at)

    @property
    def _may_go_again(self) -> bool:
        return self.step.retries.allows_another(self.attempts_used, self.tried_since, self.at)

    def _retrying(self, error: BaseException | None, retry_at: int) -> Outcome:
        failure = None if error is None else failures.capture(error)
        return events.StepRetrying(0, self.at, self.op, self.step.name, failure, retry_at)

    def _ended_by(self, error: BaseException, kind: type[FatalError]) -> Outcome:
        # The others would end the body's task, or cannot be put in a future.
        is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
        if self.step.retries.reraise and is_ordinary:
            failure = failures.capture(error)
            return events.StepFailed(0, self.at, self.op, self.step.name, failure, reraised=True)
        return self._given_up(error, kind)

    def _given_up(self, error: BaseException, kind: type[FatalError]) -> Outcome:
        if not isinstance(error, FatalError):
            attempts = f"{self.attempts_used} attempt{'s' if self.attempts_used != 1 else ''}"
            cause, last = error, failures.capture(error, depth=1)
            error = kind(
                f"The step {self.step.name} failed after {attempts}: "
                f"{last.short_name}: {last.message}"
            )
            error.__cause__ = cause
        return events.StepFailed(0, self.at, self.op, self.step.name, failures.capture(error))
