"""Decides when steps stop waiting for a slot in memory, and wait in the store instead.

There they take their turns, cost no memory, and can go to another worker. That costs three commits,
which steps that pass a gate by the thousand are better without.
"""

import asyncio
from collections.abc import Callable, Sized
from dataclasses import dataclass, field

from tarry.worker.steps.gates import Gate, Waiter

_LOOK_SECONDS = 0.02
_BRISK = 20  # attempts that end between two looks, at the least
_SLOW_LOOKS = 2
_STUCK_LOOKS = 50


@dataclass
class _Watch:
    turnover: int
    waiters: dict[Waiter, None] = field(default_factory=dict)
    slow_looks: int = 0
    still_looks: int = 0


class Congestion:
    def __init__(self, running: Sized, on_congested: Callable[[], None]) -> None:
        self._running, self._on_congested = running, on_congested
        self._watches: dict[Gate, _Watch] = {}

    def waits(self, gate: Gate, waiter: Waiter) -> None:
        if gate not in self._watches:
            self._watches[gate] = _Watch(gate.turnover)
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, gate)
        self._watches[gate].waiters[waiter] = None

    def no_longer_waits(self, gate: Gate, waiter: Waiter) -> None:
        if gate in self._watches:
            self._watches[gate].waiters.pop(waiter, None)

    def begin(self, gate: Gate) -> None:
        """It lasts until the gate has a place that no queued step wants."""
        gate.is_congested = True
        self._on_congested()
        for waiter in [*self._watches[gate].waiters] if gate in self._watches else ():
            waiter()

    def _look(self, gate: Gate) -> None:
        watch = self._watches[gate]
        ended, watch.turnover = gate.turnover - watch.turnover, gate.turnover
        # Places that only wait for a slow commit say nothing of the steps.
        is_slow = ended < max(_BRISK, gate.places // 10) and 2 * len(self._running) >= gate.places
        watch.slow_looks = watch.slow_looks + 1 if is_slow else 0
        watch.still_looks = 0 if ended else watch.still_looks + 1
        if watch.waiters and (watch.slow_looks >= _SLOW_LOOKS or watch.still_looks >= _STUCK_LOOKS):
            self.begin(gate)
        elif watch.waiters:
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look, gate)
            return
        del self._watches[gate]
