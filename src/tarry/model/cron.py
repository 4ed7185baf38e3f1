"""When a schedule ticks: by a cron line in a time zone, or at an interval."""

from bisect import bisect_right
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from msgspec import Struct

from tarry.errors import UsageError
from tarry.model import durations
from tarry.model.clock import END_OF_TIME, SECOND, to_datetime, to_micros
from tarry.model.durations import Duration

_LONGEST_GAP = 9 * 366 * 86400 * SECOND  # 29 February skips a turn in 2100
_SHORTEST_INTERVAL = SECOND // 100
_FIELDS = 5
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Timing(Struct, frozen=True, array_like=True):
    cron: str | None
    timezone: str | None
    every: int | None = None  # its ticks are the multiples of this

    def next_after(self, now: int) -> int:
        """The first tick later than `now`."""
        if self.every is not None:
            return min((now // self.every + 1) * self.every, END_OF_TIME)
        return _next_by_cron(self.cron, self.timezone, now // SECOND)

    def latest(self, now: int, since: int = 0) -> int:
        """The last tick at or before `now`, or 0. It is quicker for a tick to search `since`."""
        if self.every is not None:
            return now // self.every * self.every
        if since and self.next_after(since) > now:
            return since
        # Searched forwards, so that both directions agree on the ticks around a DST change.
        low, high = max(0, now - _LONGEST_GAP, since - SECOND) // SECOND, now // SECOND
        later = bisect_right(range(high), now, low, key=lambda at: self.next_after(at * SECOND))
        return later * SECOND if later > low else 0


@lru_cache(maxsize=4096)
def _next_by_cron(line: str, timezone: str, second: int) -> int:
    from cronsim import CronSim

    for tick in CronSim(line, to_datetime(second * SECOND).astimezone(_zone(timezone))):
        # In the hour that repeats, the first match may name the pass that is already over.
        if to_micros(tick) > second * SECOND:
            return to_micros(tick)
    return END_OF_TIME


def _zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError):
        raise UsageError(
            f"{name!r:.80} is no known time zone. Use a name such as 'Europe/Paris'."
        ) from None


def by_cron(line: str, timezone: str | None) -> Timing:
    from cronsim import CronSim, CronSimError

    text = " ".join(str(line).split())
    text = _SHORTHANDS.get(text.lower(), text)
    if (count := len(text.split())) > _FIELDS:
        raise UsageError(
            f"{line!r:.80} is no cron line: it has {count} fields, and needs five: minute, hour, "
            "day, month and weekday. For seconds, use tarry.schedule(every=)."
        )
    try:
        CronSim(text, datetime(2000, 1, 1))
    except CronSimError as error:
        raise UsageError(f"{line!r:.80} is no cron line: {error}.") from None
    return Timing(text, _zone(str(timezone or "UTC")).key)


def by_interval(every: Duration) -> Timing:
    micros = round(durations.length_in_seconds("every", every) * SECOND)
    if not _SHORTEST_INTERVAL <= micros <= _LONGEST_GAP:
        raise UsageError(f"every must be at least 10 ms and at most 9 years, not {every!r:.80}.")
    return Timing(None, None, micros)
