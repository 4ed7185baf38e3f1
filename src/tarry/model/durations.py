"""Durations and rates, as people write them."""

import math
import re
from datetime import datetime, timedelta
from typing import NamedTuple

from tarry.errors import UsageError
from tarry.model.clock import END_OF_TIME, MICROSECOND, SECOND, to_micros

Duration = float | timedelta | str | datetime
POST_TTL = "7 days"  # unless its sender gives one

_UNITS = {
    spelling: micros
    for spellings, micros in [
        ("us µs microsecond microseconds", 1),
        ("ms msec msecs millisecond milliseconds", 1000),
        ("s sec secs second seconds", SECOND),
        ("m min mins minute minutes", 60 * SECOND),
        ("h hr hrs hour hours", 3600 * SECOND),
        ("d day days", 86400 * SECOND),
        ("w wk wks week weeks", 7 * 86400 * SECOND),
    ]
    for spelling in spellings.split()
}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_PART = re.compile(rf"({_NUMBER})\s*([^\W\d_]+)(?:,?\s+and\s+|,\s*|\s*)")


class Span(NamedTuple):
    """A parsed duration: a length of time, or else a moment."""

    micros: int
    is_moment: bool = False

    def deadline(self, now: int) -> int:
        return min(self.micros if self.is_moment else now + self.micros, END_OF_TIME)

    def seconds(self, now: int) -> float:
        return max(self.deadline(now) - now, 0) / SECOND


def parse(duration: Duration) -> Span:
    match duration:
        case int() | float() if not isinstance(duration, bool) and not _is_nan(duration):
            micros: float = duration * SECOND
        case datetime() if duration.utcoffset() is None:
            raise UsageError(f"The datetime {duration} needs a time zone to be a duration.")
        case datetime():
            return Span(to_micros(duration), is_moment=True)
        case timedelta():
            micros = duration // MICROSECOND
        case str():
            micros = _parse_text(duration)
        case _:
            raise UsageError(
                f"{duration!r:.80} is no duration. Give seconds, a timedelta, "
                "a string such as '1h30m', or an aware datetime."
            )
    # What is left until a deadline that has passed is negative, and means now.
    return Span(round(max(0, min(micros, END_OF_TIME))))


def length_in_seconds(what: str, duration: Duration) -> float:
    """For settings that are used again and again, where a moment makes no sense."""
    try:
        span = parse(duration)
    except UsageError as error:
        raise UsageError(f"{what}: {error}") from None
    if span.is_moment:
        raise UsageError(f"{what} must be a length of time, not a datetime.")
    return span.micros / SECOND


def _is_nan(number: float) -> bool:
    return isinstance(number, float) and math.isnan(number)


def _parse_text(text: str) -> float:
    rest = text.strip()
    if re.fullmatch(_NUMBER, rest):
        return float(rest) * SECOND
    parts: dict[int, float] = {}
    while found := _PART.match(rest):
        number, spelling = found.groups()
        unit = _UNITS.get(spelling.lower())
        if unit is None or spelling == "M":  # M is minutes to some and months to others
            raise UsageError(
                f"The duration {text!r:.80} has the unknown unit {spelling!r:.40}. "
                "Use ms, s, m, h, d or w."
            )
        if unit in parts:
            raise UsageError(f"The duration {text!r:.80} gives the unit {spelling!r} twice.")
        parts[unit] = float(number) * unit
        rest = rest[found.end() :]
    if rest or not parts:
        raise UsageError(f"{text!r:.80} is no duration. Write it as '500ms', '1h30m' or '3 days'.")
    return sum(parts.values())


class Rate(NamedTuple):
    starts: int
    period: int


def parse_rate(text: str) -> Rate:
    problem = f"{text!r:.80} is no rate. Write it as '100/m', '5/s' or '20/10s'."
    found = isinstance(text, str) and re.fullmatch(r"\s*([0-9]{1,12})\s*(?:/|per\s)(.+)", text)
    if not found:
        raise UsageError(problem)
    per = found[2].strip()
    try:
        rate = Rate(int(found[1]), parse(f"1{per}" if per.isalpha() else per).micros)
    except UsageError as error:
        raise UsageError(f"{problem} {error}") from None
    if not all(rate):
        raise UsageError(f"The rate {text!r} needs a count and a period above zero.")
    return rate
