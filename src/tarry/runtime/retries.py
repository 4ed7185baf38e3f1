"""Whether a step that failed is tried again, and when."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from msgspec import Struct

from tarry.errors import FatalError, RetryableError, UsageError
from tarry.model import durations
from tarry.model.clock import END_OF_TIME, SECOND
from tarry.model.durations import Duration, Span

# A fixed pause, or a function from the number of the failed attempt to a pause.
Backoff = Duration | Callable[[int], Duration]

_LONGEST_PAUSE_SECONDS = 300
_MOST_JITTER = 1.25
_jitter = random.SystemRandom()


class Judgement(Struct, array_like=True):
    """What an exception says about a retry. It is made there, as a copy holds less."""

    wants_another: bool | None  # None if there was no `retry_if` to ask
    retry_after: Span | None = None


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
        if callable(self.backoff) and not _is_plain_function(self.backoff):
            raise UsageError(
                f"backoff takes a duration or a plain function, not {self.backoff!r:.80}."
            )
        if self.retry_for is not None and not durations.length_in_seconds(
            "retry_for", self.retry_for
        ):
            raise UsageError(f"retry_for must be above zero, not {self.retry_for!r}.")
        if self.retry_if is not None and not _is_plain_function(self.retry_if):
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

    def judge(self, error: BaseException) -> Judgement:
        if isinstance(error, FatalError):
            return Judgement(False)
        with _blaming("retry_after", error):
            pause = error.retry_after if isinstance(error, RetryableError) else None
            retry_after = None if pause is None else durations.parse(pause)
        with _blaming("retry_if", error):
            return Judgement(bool(self.retry_if(error)) if self.retry_if else None, retry_after)

    def retry_at(self, attempts_used: int, error: BaseException, now: int) -> int:
        if self.backoff is None:
            # Capped before the jitter, so that steps that failed together stay apart at the cap.
            least = min(2 ** min(attempts_used - 1, 10), _LONGEST_PAUSE_SECONDS / _MOST_JITTER)
            return now + round(least * _jitter.uniform(1, _MOST_JITTER) * SECOND)
        with _blaming("backoff", error):
            pause = self.backoff(attempts_used) if callable(self.backoff) else self.backoff
            return durations.parse(pause).deadline(now)


def _is_plain_function(given: object) -> bool:
    if not callable(given) or isinstance(given, type):
        return False
    return not (iscoroutinefunction(given) or iscoroutinefunction(type(given).__call__))


@contextmanager
def _blaming(option: str, error: BaseException) -> Iterator[None]:
    try:
        yield
    except BaseException as mistake:
        raise FatalError(
            f"A step's {option} failed on its {type(error).__name__}: "
            f"{type(mistake).__name__}: {mistake}"
        ) from mistake
