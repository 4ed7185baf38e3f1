import math
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tarry import UsageError
from tarry.model.clock import END_OF_TIME, SECOND, to_datetime
from tarry.model.durations import Rate, Span, length_in_seconds, parse, parse_rate

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
SPELLINGS = {
    "weeks": ["w", "wk", "week", "Weeks"],
    "days": ["d", "day", "days", "D"],
    "hours": ["h", "hr", "hour", "HOURS"],
    "minutes": ["m", "min", "minutes"],
    "seconds": ["s", "sec", "seconds"],
    "milliseconds": ["ms", "milliseconds"],
    "microseconds": ["us", "µs"],
}
PIECES = [*"0159.,-+e/_: \n\0hmsMy٣²\ud800", "ms", " and ", "per ", "days", "inf", "9" * 25]
near_misses = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text()


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        (2, 2),
        (0.0015, 0.0015),
        (timedelta(days=1, microseconds=1), 86400.000001),
        ("500ms", 0.5),
        ("1h30m", 5400),
        ("3 days", 259200),
        (" 1.5 H ", 5400),
        (".5s", 0.5),
        ("90", 90),
        ("1 hour, 2 minutes and 3 seconds", 3723),
        (-1, 0),
        (-math.inf, 0),
        (timedelta.min, 0),
    ],
)
def test_a_length_is_read_exactly(duration, seconds):
    assert parse(duration) == Span(round(seconds * SECOND))


def test_a_moment_is_the_same_deadline_whenever_it_is_read():
    moment = datetime(2030, 1, 1, 12, 0, 0, 7, timezone(timedelta(hours=2)))
    assert {to_datetime(parse(moment).deadline(now)) for now in (0, 10**15)} == {moment}
    with pytest.raises(UsageError, match="lease must be a length"):
        length_in_seconds("lease", moment)


@pytest.mark.parametrize(
    "duration", [math.inf, 10**400, timedelta.max, "9" * 20 + "w", datetime.max.replace(tzinfo=UTC)]
)
def test_an_endless_duration_has_a_deadline_that_can_be_stored_and_shown(duration):
    assert to_datetime(parse(duration).deadline(10**15)).year >= 9000


@pytest.mark.parametrize(
    ("duration", "cause"),
    [
        ("5 minuets", "unknown unit 'minuets'"),
        ("1M", "unknown unit 'M'"),
        ("1 month", "unknown unit"),
        ("1h 2h", "twice"),
        (datetime(2030, 1, 1), "needs a time zone"),
        *[(text, "is no duration") for text in ("", "h", "-1s", "1h30", "1,5h", "1:30", "nan")],
        *[(other, "is no duration") for other in (None, True, math.nan, b"1s", [1] * 1000)],
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_mistyped_duration_is_refused_with_its_cause(duration, cause):
    with pytest.raises(UsageError, match=cause) as refused:
        parse(duration)
    assert len(str(refused.value)) < 300


@seeded
@given(
    st.dictionaries(st.sampled_from(list(SPELLINGS)), st.integers(0, 5000), min_size=1), st.data()
)
def test_any_spelling_agrees_with_timedelta(counts, data):
    def one_of(*options):
        return data.draw(st.sampled_from(options))

    parts = [f"{n}{one_of('', ' ')}{one_of(*SPELLINGS[unit])}" for unit, n in counts.items()]
    assert parse(one_of("", " ", ", ", " and ").join(parts)) == parse(timedelta(**counts))


@seeded
@given(near_misses)
def test_any_text_is_a_duration_or_gets_one_printable_line(text):
    try:
        span = parse(text)
    except UsageError as error:
        assert str(error).isprintable()
    else:
        assert 0 <= span.micros <= END_OF_TIME
        assert not set(text) & set("-+/_:\0٣²")


@seeded
@given(st.sampled_from(["", "5/", "0/", "7 per "]), near_misses)
def test_any_text_is_a_positive_rate_or_gets_one_printable_line(count, period):
    try:
        assert min(parse_rate(count + period)) > 0
    except UsageError as error:
        assert str(error).isprintable()


def test_a_rate_is_a_count_and_a_period():
    assert parse_rate("100/m") == parse_rate("100 per minute") == Rate(100, 60 * SECOND)
    assert parse_rate("20/10s") == Rate(20, 10 * SECOND)
