"""Stored values and failures, in JSON's types, for a reader who lacks their classes."""

import json
import math
from collections.abc import Iterable, Iterator
from datetime import date, time
from typing import Any

from tarry.codec import decoding
from tarry.errors import SerializationError
from tarry.model.failure import Failure

BRIEF_CHARACTERS = 200
_MEMBERS = 10  # of a group, that its message names
_BRIEF_BYTES = 2**16  # a list does not decode anything larger


def display(data: bytes | None, *, brief: bool = False) -> Any:
    """The value. With `brief`, one that is long becomes the start of its text."""
    if data is None:
        return None
    if brief and len(data) > _BRIEF_BYTES:
        return f"<{len(data):,} bytes>"
    try:
        value = plain(decoding.decode_for_display(data))
    except SerializationError:
        return f"<{len(data):,} bytes that cannot be read>"
    if brief and len(text := as_text(value)) > BRIEF_CHARACTERS:
        return shorten(value if isinstance(value, str) else text)
    return value


def plain(value: Any) -> Any:
    """What JSON has no type for becomes a list or text."""
    match value:
        case None | bool() | str():
            return value
        case int():  # Python refuses to print one of thousands of digits
            return value if value.bit_length() < 10_000 else hex(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case dict() if all(isinstance(key, str) for key in value):
            return {key: plain(item) for key, item in value.items()}
        case dict():
            return _list(value.items())
        case list() | tuple():
            return _list(value)
        case set() | frozenset():
            return sorted(_list(value), key=as_text)
        case decoding.Unrestored():
            return {value.class_id: plain(value.data)}
        case date() | time():
            return value.isoformat()
        case _:
            return str(value).encode(errors="backslashreplace").decode()


def _list(items: Iterable[Any]) -> list[Any]:
    return [plain(item) for item in items]


def as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def shorten(text: str) -> str:
    return text if len(text) <= BRIEF_CHARACTERS else text[:BRIEF_CHARACTERS] + "…"


def display_failure(failure: Failure, *, brief: bool = False) -> dict[str, Any]:
    """Its `type` and `message`, and unless `brief` its `traceback` and a group's `members`."""
    members = [*_leaves(failure)] if failure.members else []
    named = "; ".join(f"{each.short_name}: {shorten(each.message)}" for each in members[:_MEMBERS])
    message = f"{failure.message}: {named}" if members else failure.message
    if brief:
        return {"type": failure.short_name, "message": shorten(message)}
    whole = {"type": failure.short_name, "message": message, "traceback": failure.traceback}
    return whole | {"members": [*map(display_failure, members)]} if members else whole


def _leaves(failure: Failure) -> Iterator[Failure]:
    if not failure.members:
        yield failure
    for member in failure.members:
        yield from _leaves(member)
