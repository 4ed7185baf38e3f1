"""A clock that moves only when it is told to."""

import heapq
import itertools
from collections.abc import Callable

from tarry.model.clock import END_OF_TIME, Clock


class _Alarm:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback: Callable[[], None] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock(Clock):
    def __init__(self, now: int) -> None:
        self._now = now
        self._alarms: list[tuple[int, int, _Alarm]] = []
        self._order = itertools.count()
        self.alarms_rung = 0

    def now(self) -> int:
        return self._now

    def call_at(self, when: int, callback: Callable[[], None]) -> _Alarm:
        alarm = _Alarm(callback)
        heapq.heappush(self._alarms, (when, next(self._order), alarm))
        return alarm

    def skip(self, no_later_than: int = END_OF_TIME - 1) -> bool:
        """Moves to the next alarm and rings it, if there is one by then."""
        while self._alarms and self._alarms[0][0] <= no_later_than:
            when, _, alarm = heapq.heappop(self._alarms)
            if alarm.callback is not None:
                self.move_to(when)
                self.alarms_rung += 1
                alarm.callback()
                return True
        return False

    def move_to(self, when: int) -> None:
        self._now = max(self._now, when)
