"""The timeline's scale. Long waits are folded, so that brief steps beside them stay visible."""

from bisect import bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

from tarry.model.clock import SECOND
from tarry.web.ui.timeline import Bar, Lane

_MOST_FOLDS = 3
_FOLD_FROM = 10 * SECOND
_FOLD_RATIO = 4  # a wait is folded if it is this much longer than all that is left unfolded
_FOLD_PERCENT = 18
_MOST_TICKS = 5
_TICK_LENGTHS = [
    *(digit * 10**power for power in range(3, 7) for digit in (1, 2, 5)),
    *(count * unit * SECOND for unit in (1, 60) for count in (10, 15, 30, 60, 120, 300)),
    *(hours * 3600 * SECOND for hours in (12, 24, 48, 24 * 7, 24 * 30, 24 * 100, 24 * 365)),
]


class Stretch(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


class Axis:
    def __init__(self, lanes: list[Lane], start: int, end: int) -> None:
        self.start, self.end = start, max(end, start + 1)
        self.folds = _folds(lanes, self.start, self.end)
        self._times = sorted({self.start, self.end}.union(*self.folds))
        unfolded = self.end - self.start - sum(fold.length for fold in self.folds)
        scale = (100 - _FOLD_PERCENT * len(self.folds)) / unfolded
        widths = [
            _FOLD_PERCENT if (a, b) in self.folds else (b - a) * scale
            for a, b in pairwise(self._times)
        ]
        self._percents = [0.0, *accumulate(widths)]

    def time_in(self, lane: Lane) -> int:
        """Without the gaps, in which the run waited to be retried or rewound."""
        return sum(self.extent(bar).length for bar in lane.bars)

    def percent(self, time: int) -> float:
        time = min(max(time, self.start), self.end)
        place = min(bisect_right(self._times, time), len(self._times) - 1)
        (a, b), (left, right) = (
            each[place - 1 : place + 1] for each in (self._times, self._percents)
        )
        return round(left + (right - left) * (time - a) / (b - a), 3)

    def ticks(self) -> list[int]:
        """Round times since the start. A folded axis is labelled by its folds instead."""
        length = self.end - self.start
        step = min((n for n in _TICK_LENGTHS if n * _MOST_TICKS >= length), default=length)
        return [] if self.folds else list(range(0, length * 19 // 20 + 1, step))

    def extent(self, bar: Bar) -> Stretch:
        """A bar that has no end yet reaches the edge, or the time that it is due."""
        return Stretch(
            bar.start, min(self.end, bar.due or self.end) if bar.end is None else bar.end
        )


def _folds(lanes: list[Lane], start: int, end: int) -> list[Stretch]:
    bars = [bar for lane in lanes for bar in lane.bars]
    times = {start, end, *(mark.time for lane in lanes for mark in lane.marks)}
    times.update(time for bar in bars for time in (bar.start, bar.end or end))
    attempts = [
        Stretch(bar.start, bar.end or end)
        for lane in lanes
        for bar in lane.bars
        if lane.kind == "step" and bar.tone != "backoff"
    ]
    gaps = [Stretch(*pair) for pair in pairwise(sorted(t for t in times if start <= t <= end))]
    idle = [
        gap
        for gap in gaps
        if gap.length >= _FOLD_FROM
        and not any(busy.start < gap.end and gap.start < busy.end for busy in attempts)
    ]
    longest = sorted(idle, key=lambda gap: gap.length, reverse=True)[:_MOST_FOLDS]
    while longest:
        rest = end - start - sum(gap.length for gap in longest)
        if 0 < rest * _FOLD_RATIO <= longest[-1].length:
            break
        longest.pop()
    return sorted(longest)
