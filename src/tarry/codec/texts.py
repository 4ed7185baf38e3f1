"""The types that are stored as text, each under an extension of its own."""

import ipaddress
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from operator import attrgetter
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import to_builtins

Moment = TypeVar("Moment", datetime, time)
_PLAIN_ZONES = {id(None), id(UTC)}


class Text(NamedTuple):
    code: int
    write: Callable[[Any], str]
    read: Callable[[str], Any]

    def write_all(self, values: list[Any]) -> list[str]:
        if self.write is not _datetime_text:
            return [*map(self.write, values)]
        if _are_plain_moments(values):
            return to_builtins(values)  # type: ignore[no-any-return]
        written = map(self.write, values)  # and spelt as msgspec does
        return [
            text[:-6] + "Z" if text.endswith("+00:00") and " " not in text else text
            for text in written
        ]

    def read_all(self, texts: list[str]) -> list[Any]:
        if self.read is _read_datetime and " " not in "".join(texts):
            return [*map(datetime.fromisoformat, texts)]
        return [*map(self.read, texts)]

    def identity(self, text: str) -> str:
        """Without the details that do not make it another value."""
        return text.partition(_DETAILS)[0] if self.read in (_read_datetime, _read_time) else text


def _are_plain_moments(moments: list[datetime]) -> bool:
    zones = map(attrgetter("tzinfo"), moments)
    return _PLAIN_ZONES.issuperset(map(id, zones)) and not any(map(attrgetter("fold"), moments))


_DETAILS = " ;"  # then the fold, and the name of a fixed offset


def _details(moment: datetime | time) -> str:
    name = ""
    if moment.tzinfo not in (None, UTC) or moment.tzname() not in (None, "UTC"):
        offset = moment.utcoffset()
        if offset is not None and not getattr(moment.tzinfo, "key", None):
            name = moment.tzname() or ""
            name = "" if name == timezone(offset).tzname(None) else name
    return f"{_DETAILS}{moment.fold}{name}" if moment.fold or name else ""


def _with_details(moment: Moment, details: str) -> Moment:
    if not details:
        return moment
    if details[1:] and (offset := moment.utcoffset()) is not None:
        moment = moment.replace(tzinfo=timezone(offset, details[1:]))
    return moment.replace(fold=int(details[0]))


def _datetime_text(moment: datetime) -> str:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return (f"{moment.isoformat()} {zone}" if zone else moment.isoformat()) + _details(moment)


def _read_datetime(text: str) -> datetime:
    if " " not in text:
        return datetime.fromisoformat(text)
    text, _, details = text.partition(_DETAILS)
    stamp, _, zone = text.partition(" ")
    moment = _with_details(datetime.fromisoformat(stamp), details)
    if zone:
        with suppress(KeyError, OverflowError):  # this machine may lack the zone; the offset holds
            for fold in (moment.fold, 1 - moment.fold):
                zoned = moment.replace(tzinfo=ZoneInfo(zone), fold=fold)
                if zoned.utcoffset() == moment.utcoffset():
                    return zoned
    return moment


def _time_text(clock: time) -> str:
    if clock.tzinfo is not None and clock.utcoffset() is None:
        raise ValueError("a time's zone must be a fixed offset")
    return clock.isoformat() + _details(clock)


def _read_time(text: str) -> time:
    text, _, details = text.partition(_DETAILS)
    return _with_details(time.fromisoformat(text), details)


BY_TYPE: dict[type, Text] = {
    int: Text(10, hex, lambda text: int(text, 16)),  # one that MessagePack has no room for
    datetime: Text(11, _datetime_text, _read_datetime),
    date: Text(12, date.isoformat, date.fromisoformat),
    time: Text(13, _time_text, _read_time),
    timedelta: Text(
        14,
        lambda span: str(span // timedelta.resolution),
        lambda text: timedelta.resolution * int(text),
    ),
    Decimal: Text(15, str, Decimal),
    UUID: Text(16, str, UUID),
    PosixPath: Text(17, str, Path),
    PurePosixPath: Text(18, str, PurePosixPath),
    PureWindowsPath: Text(19, str, PureWindowsPath),
    bytearray: Text(20, bytearray.hex, bytearray.fromhex),
    ipaddress.IPv4Address: Text(21, str, ipaddress.IPv4Address),
    ipaddress.IPv6Address: Text(22, str, ipaddress.IPv6Address),
    ipaddress.IPv4Network: Text(23, str, ipaddress.IPv4Network),
    ipaddress.IPv6Network: Text(24, str, ipaddress.IPv6Network),
    ipaddress.IPv4Interface: Text(25, str, ipaddress.IPv4Interface),
    ipaddress.IPv6Interface: Text(26, str, ipaddress.IPv6Interface),
}
BY_CODE = {text.code: text for text in BY_TYPE.values()}
