"""Whether two stored values are the same one, though different code wrote them.

Only contents count. Classes' names, the order of dicts and sets, and the choice of stored form do
not, so a value that format 1 stored has the digest that it has today.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b, sha256
from typing import Any

from msgspec import msgpack
from msgspec.msgpack import Ext

from tarry.codec import texts, wire
from tarry.codec.decoding import Reader, decode_without_classes, unreadable
from tarry.errors import SerializationError

_UNORDERED = (wire.SET, wire.FROZENSET, wire.PAIRS)


class _Bundle:
    """A container that MessagePack has no type for."""

    __slots__ = ("code", "items")

    def __init__(self, code: int, items: list[Any]) -> None:
        self.code = code
        self.items = sorted(items, key=_canonical) if code in _UNORDERED else items


_canonical: Callable[[Any], bytes] = msgpack.Encoder(
    order="sorted", enc_hook=lambda bundle: Ext(bundle.code, _canonical(bundle.items))
).encode


class _Outliner(Reader):
    """Reads contents without running any class's code."""

    def __init__(self, *, drops_defaults: bool = False) -> None:
        self._drops_defaults = drops_defaults
        self.defaulted: dict[int, tuple[Any, Sequence[str]]] = {}  # by the id of a record's dict

    def _text(self, text: texts.Text, written: str) -> Any:
        return Ext(text.code, text.identity(written).encode(errors="surrogateescape"))

    def _texts(self, text: texts.Text, written: list[str]) -> list[Any]:
        return [self._text(text, text.write(each)) for each in text.read_all(written)]

    def _container(self, code: int, items: list[Any]) -> Any:
        return items[2] if code == wire.COLLECTION else _Bundle(code, items)

    def _noted(self, row: dict[str, Any], defaulted: Sequence[str]) -> dict[str, Any]:
        self.defaulted[id(row)] = row, defaulted
        for name in defaulted if self._drops_defaults else ():
            del row[name]
        return row

    def compare(self, one: bytes, other: bytes) -> bool:
        return self.are_same(self.read(one), self.read(other))

    def are_same(self, one: Any, other: Any) -> bool:
        kind = type(one)
        if kind is not type(other):
            return False
        if kind is _Bundle:
            return one.code == other.code and self.are_same(one.items, other.items)
        if kind is list:
            return len(one) == len(other) and all(map(self.are_same, one, other))
        if kind is not dict:
            return _canonical(one) == _canonical(other)
        return (
            self._only_defaults(one, one.keys() - other.keys())
            and self._only_defaults(other, other.keys() - one.keys())
            and all(self.are_same(one[key], other[key]) for key in one.keys() & other.keys())
        )

    def _only_defaults(self, row: dict[str, Any], names: set[str]) -> bool:
        return not names or names.issubset(self.defaulted.get(id(row), (row, ()))[1])


class _Unconverted(_Outliner):
    def are_same(self, one: Any, other: Any) -> bool:
        if super().are_same(one, other):
            return True
        if isinstance(one, dict | list) or isinstance(other, dict | list):
            return False
        with suppress(SerializationError):
            first, second = (decode_without_classes(_canonical(each)) for each in (one, other))
            return bool(first == second)
        return False


def digest(data: bytes, *, without_defaults: bool = False) -> bytes:
    outline = _Outliner(drops_defaults=without_defaults).read(data)
    try:
        return blake2b(_canonical(outline), digest_size=16).digest()
    except Exception as error:
        raise unreadable(error) from error


def quick_digest(data: bytes) -> bytes:
    """For where the same value is sure to have the same bytes."""
    return sha256(data).digest()[:16]


def same(one: bytes, other: bytes) -> bool:
    """A field that only one of them has is no difference, if it is at its constant default."""
    return one == other or _Outliner().compare(one, other)


def same_as_unconverted(stored: bytes, today: bytes) -> bool:
    """For what format 1 stored. It left an equal value unconverted, such as 3 for a Decimal."""
    return _Unconverted().compare(stored, today)


def same_payload(stored: bytes, sent: bytes) -> bool:
    is_bare = isinstance(msgpack.decode(stored), dict) and isinstance(msgpack.decode(sent), Ext)
    return same_as_unconverted(stored, sent) if is_bare else same(stored, sent)
