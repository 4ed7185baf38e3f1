"""The one time at which a resting run must next be woken."""

from collections.abc import Callable

from tarry.model.clock import Alarm, Clock


class RunAlarm:
    __slots__ = ("_alarm", "_clock", "at")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm: Alarm | None = None
        self.at: int | None = None

    def set(self, when: int | None, wake: Callable[[], None]) -> None:
        if when == self.at and (when is None or self._alarm is not None):
            return
        if self._alarm is not None:
            self._alarm.cancel()
        self.at = when
        self._alarm = None if when is None else self._clock.call_at(when, lambda: self._fire(wake))

    def _fire(self, wake: Callable[[], None]) -> None:
        self._alarm = None
        if self.at is not None and self.at > self._clock.now():  # a clock may call back early
            self.set(self.at, wake)
        else:
            wake()
