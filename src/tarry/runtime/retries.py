"""Whether a step that failed is tried again, and when."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from tarry.errors import FatalError, RetryableError, UsageError
from tarry.model import durations
from tarry.model.clock import END_OF_TIME, SECOND
from tarry.model.durations import Duration

# A fixed pause, or a function from the number of the failed attempt to a pause.
Backoff = Duration | Callable[[int], Duration]

_LONGEST_PAUSE_SECONDS = 300
_MOST_JITTER = 1.25
_jitter = random.SystemRandom()


@dataclass(frozen=True)
class RetryPolicy:
    max_retries: int | None
    backoff: Backoff | None = None
    retry_for: Duration | None = None
    retry_if: Callable[[Any], object] | None = None
    reraise: bool = False

    def __post_init__(self) -> None:
        count = self.max_retries
        if count is not None and (type(count) is not int or count < 0):
            raise UsageError(f"max_retries must be None or a number from 0, not {count!r}.")
        if self.backoff is not None and not callable(self.backoff):
            durations.length_in_seconds("backoff", self.backoff)
        if self.retry_for is not None:
            durations.length_in_seconds("retry_for", self.retry_for)
        is_function = callable(self.retry_if) and not isinstance(self.retry_if, type)
        if self.retry_if is not None and (not is_function or iscoroutinefunction(self.retry_if)):
            raise UsageError(
                "retry_if takes a plain function of the exception, as in "
                f"lambda error: isinstance(error, OSError), not {self.retry_if!r:.80}."
            )

    def ends_at(self, tried_since: int) -> int:
        """No retry is planned for later."""
        if self.retry_for is None:
            return END_OF_TIME
        return durations.parse(self.retry_for).deadline(tried_since)

    def allows_another(self, attempts_used: int, tried_since: int, now: int) -> bool:
        has_count = self.max_retries is None or attempts_used <= self.max_retries
        return has_count and now < self.ends_at(tried_since)

    def wants_another(self, error: BaseException) -> bool:
        return not isinstance(error, FatalError) and (
            not self.retry_if or bool(self.retry_if(error))
        )

    def retry_at(self, attempts_used: int, error: BaseException, now: int) -> int:
        if isinstance(error, RetryableError) and error.retry_after is not None:
            return durations.parse(error.retry_after).deadline(now)
        if self.backoff is None:
            # Capped before the jitter, so that steps that failed together stay apart at the cap.
            least = min(2 ** min(attempts_used - 1, 10), _LONGEST_PAUSE_SECONDS / _MOST_JITTER)
            return now + round(least * _jitter.uniform(1, _MOST_JITTER) * SECOND)
        pause = self.backoff(attempts_used) if callable(self.backoff) else self.backoff
        return durations.parse(pause).deadline(now)
