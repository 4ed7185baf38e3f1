"""A time, as an operator types it."""

from contextlib import suppress
from datetime import UTC, datetime

from tarry.errors import UsageError
from tarry.model import durations
from tarry.model.clock import Clock, to_micros


def parse(text: str) -> int:
    """A time, or a length of time before now."""
    with suppress(ValueError):
        when = datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
        return to_micros(when if when.tzinfo else when.replace(tzinfo=UTC))
    with suppress(UsageError):
        if any(each.isalpha() for each in text):
            return Clock().now() - durations.parse(text.strip().removesuffix("ago")).micros
    raise UsageError(
        f"{text!r:.80} is no time. Write it as '2027-01-31 09:00', in UTC, or as '2h'."
    )
