"""Keeps a worker's loop turning while CPU-bound threads crowd it out of the GIL.

Each of them keeps the GIL for a switch interval, and a commit must win it dozens of times.
"""

import math
import sys
import time

_CROWDED_SECONDS = 0.05  # a thread that wakes this late has waited behind several others
_STILL_CROWDED_SECONDS = 0.002  # the same, once they switch quickly
_QUICK_SWITCH_SECONDS = 0.0002  # it costs 32 such threads a tenth of their speed
_CALM_SECONDS = 5


class Crowding:
    def __init__(self) -> None:
        self._usual: float | None = None  # the interval to go back to
        self._crowded_at = -math.inf

    def woke(self, late_by: float) -> None:
        if late_by > (_CROWDED_SECONDS if self._usual is None else _STILL_CROWDED_SECONDS):
            self._crowded_at = time.monotonic()
            if sys.getswitchinterval() > 2 * _QUICK_SWITCH_SECONDS:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        elif time.monotonic() > self._crowded_at + _CALM_SECONDS:
            self.relax()

    def relax(self) -> None:
        if self._usual is not None:
            sys.setswitchinterval(self._usual)
            self._usual = None
