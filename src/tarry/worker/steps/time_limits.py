"""An attempt's two time limits: on all of it, and on its silence."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tarry.runtime.specs import StepSpec
from tarry.worker.steps.outlet import Outlet

T = TypeVar("T")
_LEAST_LOOKS = 4


class HungError(BaseException):
    """Raised inside a body or a step that has held the loop for a whole lease."""


class TimeLimits:
    def __init__(self, step: StepSpec, outlet: Outlet) -> None:
        self._step, self._outlet = step, outlet
        self._loop = asyncio.get_running_loop()
        self._limit = asyncio.timeout(None)
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._breach: str | None = None

    async def hold_for(self, work: Callable[[], Awaitable[T]]) -> T:
        step = self._step
        if step.timeout is not None:
            breach = f"ran past its {step.timeout:g} s"
            self._timers["all"] = self._loop.call_later(step.timeout, self._expire, breach)
        if step.heartbeat_timeout is not None:
            self._listen(step.heartbeat_timeout, -1, 0)
        try:
            async with self._limit:
                return await work()
        except (TimeoutError, asyncio.CancelledError):  # `heartbeat()` may be first to raise
            if self._breach is None:
                raise
            raise TimeoutError(f"The step {step.name} {self._breach}.") from None
        except HungError as hung:
            raise TimeoutError(f"The step {step.name} blocked its worker's loop.") from hung
        finally:
            for timer in self._timers.values():
                timer.cancel()

    def _listen(self, seconds: float, beats: int, silent_looks: int) -> None:
        """Looks are counted, not timed, so that a loop that was held up blames no step."""
        looks = max(_LEAST_LOOKS, math.ceil(seconds))
        silent_looks = silent_looks + 1 if beats == self._outlet.beats else 0
        if silent_looks == looks:
            return self._expire(f"gave no heartbeat for {seconds:g} s")
        self._timers["silence"] = self._loop.call_later(
            seconds / looks, self._listen, seconds, self._outlet.beats, silent_looks
        )

    def _expire(self, breach: str) -> None:
        if self._breach is None:
            self._breach, self._outlet.is_stopped = breach, True
            self._limit.reschedule(self._loop.time())
