"""The templates, and the ways in which they word times and values."""

import json
from datetime import datetime, timedelta
from functools import cache
from itertools import pairwise
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tarry.model.clock import MICROSECOND, SECOND, to_datetime, to_micros
from tarry.operating import outboxes
from tarry.operating.values import as_text
from tarry.web.ui.visit import Page

VALUE_CHARACTERS = 200_000
_LEFT_OUT_OF_GIST = ("error", "resume_id", "attributes", "retry_at")
_UNITS = [("d", 86400 * SECOND), ("h", 3600 * SECOND), ("min", 60 * SECOND), ("s", SECOND)]


def length(span: int | timedelta) -> str:
    """A length of time, to about two figures."""
    micros = max(0, span if isinstance(span, int) else span // MICROSECOND)
    for (unit, size), (smaller, small_size) in pairwise(_UNITS):
        if micros >= size:
            count, rest = micros // size, micros % size // small_size
            return f"{count:,} {unit}" + (f" {rest} {smaller}" if rest and count < 10 else "")
    if micros >= 10 * SECOND:
        return f"{micros // SECOND} s"
    if micros >= SECOND:
        return f"{micros // 100_000 / 10:g} s"
    return f"{micros // 1000} ms" if micros >= 1000 or not micros else "<1 ms"


def relative(moment: datetime, now: int) -> str:
    ahead = to_micros(moment) - now
    if abs(ahead) < SECOND:
        return "just now"
    grain = SECOND if abs(ahead) < 60 * SECOND else 60 * SECOND
    rounded = length(abs(ahead) // grain * grain)
    return f"in {rounded}" if ahead > 0 else f"{rounded} ago"


def stamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def gist(details: dict[str, Any]) -> str:
    """An event's details on one line, with an error first."""
    parts = ["{type}: {message}".format_map(details["error"])] if "error" in details else []
    for name, value in details.items():
        if name in _LEFT_OUT_OF_GIST or value is None or (name, value) == ("attempt", 1):
            continue
        if name in ("arguments", "result", "payload", "value", "problems"):
            parts.append(as_text(value))
        else:
            parts.append(name if value is True else f"{name} {as_text(value)}")
    return " · ".join(parts)


def in_full(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=2)
    if len(text) <= VALUE_CHARACTERS:
        return text
    left_out = len(text) - VALUE_CHARACTERS
    return f"{text[:VALUE_CHARACTERS]}\n… and {left_out:,} more characters"


def count(number: int, limit: int | None = None) -> str:
    """`limit` is where the counting stopped."""
    return f"{number:,}" + ("+" if limit is not None and number >= limit else "")


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("tarry.web.ui"),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        duration=length,
        relative=relative,
        stamp=stamp,
        gist=gist,
        in_full=in_full,
        entry_value=outboxes.brief,
        figure=count,
        as_text=as_text,
        datetime=to_datetime,
    )
    return templates


def render(page: Page, **shared: Any) -> str:
    return _templates().get_template(page.template).render(**page.shown, **shared)
