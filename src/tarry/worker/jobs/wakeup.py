"""How a background job sleeps: until it is woken, until a time on the store's clock, or a poll."""

import asyncio

from tarry.model.clock import Alarm, Clock


class Wakeup:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._event = asyncio.Event()
        self._alarm: Alarm | None = None
        self._alarm_at: int | None = None
        self._is_waiting = False

    @property
    def is_asleep(self) -> bool:
        return self._is_waiting and not self._event.is_set()

    def now(self) -> None:
        self._event.set()

    def by(self, when: int) -> None:
        if self._alarm_at is None or when < self._alarm_at:
            self.cancel()
            self._alarm, self._alarm_at = self._clock.call_at(when, self._on_alarm), when

    def _on_alarm(self) -> None:
        self._alarm = self._alarm_at = None
        self._event.set()

    def cancel(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self._alarm_at = None

    async def wait(self, poll_seconds: float) -> None:
        poll = asyncio.get_running_loop().call_later(poll_seconds, self._event.set)
        self._is_waiting = True
        try:
            await self._event.wait()
        finally:
            self._is_waiting = False
            poll.cancel()
        self._event.clear()
