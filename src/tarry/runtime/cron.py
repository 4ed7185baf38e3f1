"""The ticks of a cron line in a time zone."""

from bisect import bisect_right
from datetime import datetime
from zoneinfo import ZoneInfo

from tarry.errors import UsageError
from tarry.model.clock import END_OF_TIME, SECOND, to_datetime, to_micros

_LONGEST_GAP = 9 * 366 * 86400 * SECOND  # 29 February skips a turn in 2100
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Schedule:
    def __init__(self, line: str, timezone: str) -> None:
        from cronsim import CronSim, CronSimError

        self._ticks = CronSim
        self.line = " ".join(str(line).split())
        self.line = _SHORTHANDS.get(self.line.lower(), self.line)
        try:
            self.zone = ZoneInfo(timezone)
        except (KeyError, ValueError, OSError, TypeError):
            raise UsageError(
                f"{timezone!r} is no known time zone. Use a name such as 'Europe/Paris'."
            ) from None
        try:
            CronSim(self.line, datetime(2000, 1, 1))
        except CronSimError as error:
            raise UsageError(f"{line!r} is no cron line: {error}.") from None

    def next_after(self, now: int) -> int:
        """The first tick later than `now`."""
        for tick in self._ticks(self.line, to_datetime(now).astimezone(self.zone)):
            # In the hour that repeats, the first match may name the pass that is already over.
            if to_micros(tick) > now:
                return to_micros(tick)
        return END_OF_TIME

    def latest(self, now: int) -> int:
        """The last tick at or before `now`, or 0."""
        # Searched forwards, so that both directions agree on the ticks around a DST change.
        low, high = max(0, now - _LONGEST_GAP) // SECOND, now // SECOND
        later = bisect_right(range(high), now, low, key=lambda at: self.next_after(at * SECOND))
        return later * SECOND if later > low else 0
