"""How many due runs a worker with peers takes at first. No I/O."""

from collections import deque

_LATELY_SECONDS = 0.15
_LEAST = 2


class Appetite:
    """As many as it has lately got through.

    Slow runs are thus dealt out evenly, and quick ones stay in groups that share their commits.
    """

    def __init__(self) -> None:
        self._takes: deque[tuple[float, int]] = deque()

    def took(self, count: int, now: float) -> None:
        self._takes.append((now, count))
        self._forget(now)

    def first_take(self, busy: int, now: float) -> int:
        self._forget(now)
        return max(_LEAST, sum(count for _, count in self._takes) - busy)

    def _forget(self, now: float) -> None:
        while self._takes and self._takes[0][0] < now - _LATELY_SECONDS:
            self._takes.popleft()
