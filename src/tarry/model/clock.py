"""Time as tarry keeps it: whole microseconds since the epoch."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol

SECOND = 1_000_000
MICROSECOND = timedelta(microseconds=1)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
END_OF_TIME = (datetime(9999, 1, 1, tzinfo=UTC) - EPOCH) // MICROSECOND


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(0, 0, micros)


def to_micros(moment: datetime) -> int:
    return (moment - EPOCH) // MICROSECOND


class Alarm(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """The store's clock. Every deadline that a user can see is set and judged by it."""

    def now(self) -> int:
        return time.time_ns() // 1000

    def call_at(self, when: int, callback: Callable[[], None]) -> Alarm:
        """Calls back at about that time, or in an hour if that is sooner: check `now()` then."""
        # Loops count in milliseconds, and on a clock that stops while the machine sleeps.
        seconds = min((when - self.now()) / SECOND + 0.001, 3600)
        return asyncio.get_running_loop().call_later(seconds, callback)
