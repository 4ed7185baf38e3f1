"""Whether a step that failed is tried again, and when."""

import random
from collections.abc import Callable

from tarry.errors import FatalError, RetryableError, UsageError
from tarry.model import durations
from tarry.model.clock import SECOND
from tarry.model.durations import Duration

# A fixed pause, or a function from the number of the failed attempt to a pause.
Backoff = Duration | Callable[[int], Duration]

_LONGEST_PAUSE_SECONDS = 300
_MOST_JITTER = 1.25
_jitter = random.SystemRandom()


class RetryPolicy:
    def __init__(self, max_retries: int | None, backoff: Backoff | None) -> None:
        if max_retries is not None and (type(max_retries) is not int or max_retries < 0):
            raise UsageError(f"max_retries must be None or a number from 0, not {max_retries!r}.")
        if backoff is not None and not callable(backoff):
            durations.length_in_seconds("backoff", backoff)
        self.max_retries = max_retries
        self.backoff = backoff

    def allows_another(self, attempts_used: int, error: BaseException | None = None) -> bool:
        if isinstance(error, FatalError):
            return False
        return self.max_retries is None or attempts_used <= self.max_retries

    def retry_at(self, attempts_used: int, error: BaseException, now: int) -> int:
        if isinstance(error, RetryableError) and error.retry_after is not None:
            return durations.parse(error.retry_after).deadline(now)
        if self.backoff is None:
            # Capped before the jitter, so that steps that failed together stay apart at the cap.
            least = min(2 ** min(attempts_used - 1, 10), _LONGEST_PAUSE_SECONDS / _MOST_JITTER)
            return now + round(least * _jitter.uniform(1, _MOST_JITTER) * SECOND)
        pause = self.backoff(attempts_used) if callable(self.backoff) else self.backoff
        return durations.parse(pause).deadline(now)
