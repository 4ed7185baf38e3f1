"""The stored form of a value: MessagePack, with an extension for each type that it would lose."""

import dataclasses
import enum
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import msgpack
from msgspec.msgpack import Ext

from tarry.codec import custom
from tarry.errors import LimitError, SerializationError, TarryError
from tarry.model import limits

pack = msgpack.Encoder().encode
_pack_sorted = msgpack.Encoder(order="sorted").encode

# These codes are in stored data. The first five hold further values; the rest hold text.
_TUPLE, _SET, _FROZENSET, _PAIRS, _CUSTOM = range(1, 6)


def _datetime_text(moment: datetime) -> str:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    return f"{moment.isoformat()} {zone}" if zone else moment.isoformat()


def _read_datetime(text: str) -> datetime:
    stamp, _, zone = text.partition(" ")
    moment = datetime.fromisoformat(stamp)
    if zone:
        with suppress(KeyError, OverflowError):  # this machine may lack the zone; the offset holds
            for fold in (0, 1):
                zoned = moment.replace(tzinfo=ZoneInfo(zone), fold=fold)
                if zoned.utcoffset() == moment.utcoffset():
                    return zoned
    return moment


def _time_text(clock: time) -> str:
    if clock.tzinfo is not None and clock.utcoffset() is None:
        raise ValueError("a time's zone must be a fixed offset")
    return clock.isoformat()


_Text = tuple[int, Callable[[Any], str], Callable[[str], Any]]
_AS_TEXT: dict[type, _Text] = {
    int: (10, hex, lambda text: int(text, 16)),
    datetime: (11, _datetime_text, _read_datetime),
    date: (12, date.isoformat, date.fromisoformat),
    time: (13, _time_text, time.fromisoformat),
    timedelta: (
        14,
        lambda span: str(span // timedelta.resolution),
        lambda text: timedelta.resolution * int(text),
    ),
    Decimal: (15, str, Decimal),
    UUID: (16, str, UUID),
    PosixPath: (17, str, Path),
    PurePosixPath: (18, str, PurePosixPath),
    PureWindowsPath: (19, str, PureWindowsPath),
    bytearray: (20, bytearray.hex, bytearray.fromhex),
}
_FROM_TEXT = {code: read for code, _, read in _AS_TEXT.values()}
_NATIVE = frozenset({type(None), bool, float, bytes})
_USUALLY_NATIVE = _NATIVE | {int, str}
_JUST_STR = frozenset({str})


class _Unstorable(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path = ""


class _Flattener:
    """Turns a value into what MessagePack holds, and notes the classes that this leaves out."""

    __slots__ = ("_native", "erased", "nodes")

    def __init__(self, native: frozenset[type]) -> None:
        self._native = native  # the types that need no look
        self.erased: list[Any] = []
        self.nodes = 0

    def flatten(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if kind is str:
            return _checked_text(value)
        if kind in _NATIVE or (kind is int and -(2**63) <= value < 2**64):
            return value
        if text := _AS_TEXT.get(kind):
            try:
                return Ext(text[0], text[1](value).encode(errors="surrogateescape"))
            except ValueError as error:
                raise _Unstorable(f"cannot be stored: {error}") from None
        if depth >= limits.VALUE_DEPTH:
            raise LimitError(
                f"The value is nested more than {limits.VALUE_DEPTH} deep, or holds itself; "
                f"the limit is {limits.VALUE_DEPTH}."
            )
        if kind is dict:
            return self._mapping(value, depth + 1)
        if kind is list:
            return self._items(value, depth + 1)
        if kind is tuple:
            return Ext(_TUPLE, pack(self._items(value, depth + 1)))
        if kind is set or kind is frozenset:
            members = sorted(self._items(value, depth + 1), key=pack)
            return Ext(_SET if kind is set else _FROZENSET, pack(members))
        if known := custom.for_class(kind):
            data = self.flatten(known.serialize(value), depth + 1)
            return Ext(_CUSTOM, pack([known.class_id, data]))
        self.erased.append(kind)
        if (declared := _declared_fields(kind)) is None:
            return self._erase(value, depth)
        return self._model(value, declared, depth)

    def _model(self, model: Any, declared: tuple[str, ...], depth: int) -> Any:
        if declared == ("root",) and model.__pydantic_root_model__:
            return self.flatten(model.root, depth + 1)
        if model.__pydantic_private__:
            self.erased.append(model.__pydantic_private__)
        fields = model.__dict__
        if len(fields) != len(declared):  # cached properties live there too
            fields = {name: fields[name] for name in declared if name in fields}
        if model.__pydantic_extra__:
            return self._mapping(fields | model.__pydantic_extra__, depth + 1)
        return self._fields(fields, depth + 1)

    def _erase(self, value: Any, depth: int) -> Any:
        """The contents of a value whose class only an annotation can bring back."""
        kind: type = type(value)
        if hasattr(kind, "__dataclass_fields__"):
            fields = {name: getattr(value, name) for name in _field_names(kind)}
            return self._fields(fields, depth + 1)
        if isinstance(value, enum.Enum):
            return self.flatten(value.value, depth + 1)
        for base, plain in ((dict, dict), (tuple, tuple), (deque, list)):
            if isinstance(value, base):
                return self.flatten(plain(value), depth)
        if type(value).__module__.startswith("pydantic"):  # secrets, URLs and their like
            reveal = getattr(value, "get_secret_value", value.__str__)
            return self.flatten(reveal(), depth + 1)
        raise _Unstorable(
            f"is of type {type(value).__qualname__}, which cannot be stored. "
            "Convert it, or teach tarry the class with register_serializable()"
        )

    def _items(self, items: Any, depth: int) -> list[Any]:
        flat = list(items)
        return self._flatten_each(flat, enumerate(flat), depth, "[{}]")  # type: ignore[no-any-return]

    def _fields(self, fields: dict[str, Any], depth: int) -> Any:
        if self._native.issuperset(map(type, fields.values())):
            return fields
        return self._flatten_each(fields.copy(), fields.items(), depth, ".{}")

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> Any:
        flat = self._flatten_each(mapping.copy(), mapping.items(), depth, "[{!r:.40}]")
        if _JUST_STR.issuperset(map(type, flat)):
            _checked_text("".join(flat))
            return flat
        return Ext(_PAIRS, pack(list(zip(self._items(flat, depth), flat.values(), strict=True))))

    def _flatten_each(self, flat: Any, items: Iterable[Any], depth: int, step: str) -> Any:
        # Shared references can spell a value far larger than the memory that it takes.
        self.nodes += len(flat)
        if self.nodes > limits.VALUE_BYTES:
            raise _too_large(self.nodes)
        native = self._native
        for place, item in items:
            if type(item) not in native:
                try:
                    flat[place] = self.flatten(item, depth)
                except _Unstorable as error:
                    error.path = step.format(place) + error.path
                    raise
        return flat


@lru_cache(maxsize=1024)
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


@lru_cache(maxsize=1024)
def _declared_fields(kind: Any) -> tuple[str, ...] | None:
    """Of a pydantic model."""
    return tuple(kind.__pydantic_fields__) if hasattr(kind, "__pydantic_root_model__") else None


def _checked_text(text: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise _Unstorable("holds a lone surrogate, which is not valid text") from None
    return text


def _too_large(size: int) -> LimitError:
    return LimitError(
        f"The value takes {size:,} bytes; the limit is {limits.VALUE_BYTES // 2**20} MiB "
        f"({limits.VALUE_BYTES:,} bytes). Store it elsewhere, and pass a reference."
    )


def check_size(data: bytes) -> bytes:
    if len(data) > limits.VALUE_BYTES:
        raise _too_large(len(data))
    return data


def encode(value: Any, what: str = "value") -> tuple[bytes, list[Any]]:
    """The value's bytes, and the classes in it that those bytes do not name."""
    try:
        try:
            flattener = _Flattener(_USUALLY_NATIVE)
            data = pack(flattener.flatten(value, 0))
        except (OverflowError, UnicodeError):  # huge integers and bad text are worth a second walk
            flattener = _Flattener(_NATIVE)
            data = pack(flattener.flatten(value, 0))
        return check_size(data), flattener.erased
    except _Unstorable as error:
        raise SerializationError(f"{what}{error.path} {error.problem}.") from None


def _set_or_list(kind: Callable[[Iterable[Any]], Any], members: list[Any]) -> Any:
    try:
        return kind(members)
    except TypeError:  # frozen dataclasses are dicts until an annotation restores them
        return members


def _reader(restore: Callable[[str, Any], Any]) -> Callable[[bytes], Any]:
    def read_extension(code: int, data: memoryview) -> Any:
        if code > _CUSTOM:
            return _FROM_TEXT[code](str(data, errors="surrogateescape"))
        items = unpack(data)
        if code == _TUPLE:
            return tuple(items)
        if code == _PAIRS:
            return dict(items)
        if code == _CUSTOM:
            return restore(*items)
        return _set_or_list({_SET: set, _FROZENSET: frozenset}[code], items)

    unpack = msgpack.Decoder(ext_hook=read_extension).decode

    def read(data: bytes) -> Any:
        try:
            return unpack(data)
        except TarryError:
            raise
        except Exception as error:
            raise _unreadable(error) from error

    return read


def _unreadable(error: Exception) -> SerializationError:
    return SerializationError(f"The stored value cannot be read ({type(error).__name__}).")


def _restore(class_id: str, data: Any) -> Any:
    if class_id not in custom.BY_ID:
        raise SerializationError(
            f"The stored value holds a {class_id!r}, which this process has not registered. "
            "Import the module that makes it serializable."
        )
    return custom.BY_ID[class_id].deserialize(data)


@dataclasses.dataclass(frozen=True, eq=False)
class Unrestored:
    """A serializable class's instance, as a reader without the class sees it."""

    class_id: str
    data: Any

    def __repr__(self) -> str:
        return f"{self.class_id}({self.data!r})"


decode = _reader(_restore)
decode_for_display = _reader(Unrestored)
# For what must not fail after its commit, merely because this process lacks a class.
decode_leniently = _reader(
    lambda class_id, data: (_restore if class_id in custom.BY_ID else Unrestored)(class_id, data)
)


def _canonical_extension(code: int, data: memoryview) -> Ext:
    if code > _CUSTOM:
        return Ext(code, bytes(data))
    items = _unpack_canonical(data)
    if code in (_PAIRS, _SET, _FROZENSET):
        items.sort(key=_pack_sorted)
    return Ext(code, _pack_sorted(items))


_unpack_canonical = msgpack.Decoder(ext_hook=_canonical_extension).decode


def digest(data: bytes) -> bytes:
    """The same for values that differ only in the order of their dicts and sets."""
    try:
        return blake2b(_pack_sorted(_unpack_canonical(data)), digest_size=16).digest()
    except Exception as error:
        raise _unreadable(error) from error
