"""Reads the stored form: as its bare contents, for display, or with its classes restored."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec import msgpack

from tarry.codec import custom, texts, wire
from tarry.codec.encoding import NO_CLASSES
from tarry.codec.forms import Form
from tarry.codec.roster import Roster
from tarry.errors import SerializationError, TarryError

MASK = "**********"


@dataclasses.dataclass(frozen=True)
class Unrestored:
    """A serializable class's instance, as a reader without the class sees it."""

    class_id: str
    data: Any

    def __repr__(self) -> str:
        return f"{self.class_id}({self.data!r})"


class Reader:
    """Reads one value's contents: a model or dataclass as a dict, and an enum as its value."""

    _roster = NO_CLASSES

    def read(self, data: bytes) -> Any:
        try:
            return msgpack.decode(data, ext_hook=self._extension)
        except Exception as error:
            raise unreadable(error)  # noqa: B904 (it sets the cause)

    def _extension(self, code: int, data: memoryview) -> Any:
        if code == wire.ROW:
            return self._row(data)
        if text := texts.BY_CODE.get(code):
            return self._text(text, str(data, errors="surrogateescape"))
        if code == wire.RECORD:
            (record,) = self._records(data)
            return record
        if code == wire.RECORDS:
            return self._records(data)
        if code == wire.TWOFOLD:
            return self._twofold(*msgpack.decode(data, type=tuple[bytes, bytes]))
        items = msgpack.decode(data, ext_hook=self._extension)
        if code == wire.PLAIN:
            return items
        if code == wire.VEILED:
            return self._veiled(items)
        if code <= wire.COLLECTION:
            return self._container(code, items)
        first, second = items
        if code == wire.TEXTS:
            return self._texts(texts.BY_CODE[first], second)
        if code == wire.DICTS:
            return wire.as_dicts(first, second, len(second[0]))
        if code == wire.LISTS:
            rest = iter(second)
            return [[*islice(rest, length)] for length in first]
        if code == wire.MIXED:
            groups = [*map(iter, second)]
            return [next(groups[place]) for place in first]
        raise ValueError(f"no extension has the number {code}")

    def _text(self, text: texts.Text, written: str) -> Any:
        return text.read(written)

    def _texts(self, text: texts.Text, written: list[str]) -> list[Any]:
        return text.read_all(written)

    def _container(self, code: int, items: list[Any]) -> Any:
        if code == wire.TUPLE:
            return tuple(items)
        if code == wire.CUSTOM:
            return self._custom(*items)
        if code == wire.COLLECTION:
            return _collection(*items)
        kind = {wire.SET: set, wire.FROZENSET: frozenset, wire.PAIRS: dict}[code]
        try:
            return kind(items)
        except TypeError:  # frozen dataclasses are dicts until an annotation restores them
            return self._unhashable(kind, items)

    def _unhashable(self, kind: type, items: list[Any]) -> Any:
        return items

    def _custom(self, class_id: str, data: Any) -> Any:
        if class_id not in custom.BY_ID:
            raise SerializationError(
                f"The stored value holds a {class_id!r}, which this process has not registered. "
                "Import the module that makes it serializable."
            )
        return custom.BY_ID[class_id].deserialize(data)

    def _twofold(self, as_input: bytes, itself: bytes) -> Any:
        return self.read(as_input)

    def _veiled(self, value: Any) -> Any:
        return value

    def _row(self, data: memoryview) -> Any:
        packed, *values = msgpack.decode(data, ext_hook=self._extension)
        heading, _ = self._roster.look_up(packed)
        if heading.style == wire.FIELDS:
            return self._noted(dict(zip(heading.fields, values, strict=True)), heading.defaulted)
        return self._contents(heading, wire.as_table(heading, values))[0]

    def _noted(self, row: dict[str, Any], defaulted: Sequence[str]) -> dict[str, Any]:
        return row

    def _table(self, data: memoryview) -> tuple[wire.Heading, Form | None, wire.Table]:
        table = wire.Table(*msgpack.decode(data, ext_hook=self._extension))
        return *self._roster.look_up(table.heading), table

    def _records(self, data: memoryview) -> list[Any]:
        heading, _, table = self._table(data)
        return self._contents(heading, table)

    def _contents(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        if heading.style != wire.FIELDS:
            return table.columns[0]  # type: ignore[no-any-return]
        rows = wire.as_dicts(heading.fields, table.columns, len(table.rows))
        for row, extras in zip(rows, table.extras, strict=False):
            row.update(extras)
        return [self._noted(row, table.defaulted) for row in rows] if table.defaulted else rows


def _collection(kind: str, setting: Any, contents: Any) -> Any:
    if kind == "deque":
        return deque(contents, setting)
    if kind == "iterator":
        return iter(contents)
    if not isinstance(contents, dict):  # its keys need their class
        return contents
    if kind == "defaultdict":
        return defaultdict(wire.FACTORIES[setting], contents)
    return {"OrderedDict": OrderedDict, "Counter": Counter}[kind](contents)


def unreadable(error: Exception) -> TarryError:
    if isinstance(error, TarryError):
        return error
    refusal = SerializationError(f"The stored value cannot be read ({type(error).__name__}).")
    refusal.__cause__ = error
    return refusal


class _Key(dict[Any, Any]):
    """The contents of a dict's key, on their way to validation."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class BareRow(NamedTuple):
    """What the contents of a model or dataclass leave unsaid."""

    row: dict[str, Any]  # held, so that its id stays its own
    heading: wire.Heading
    unset: Sequence[str]
    defaulted: Sequence[str]


class Restorer(Reader):
    """Gives each record its class, if the roster has one that takes it as it is.

    The others stay bare contents, as does all that holds them, for validation to convert.
    """

    bare = 0  # records and tables that found no class
    has_filled_in = False  # a class has gained a field

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.bare_rows: dict[int, BareRow] = {}  # by the id of each

    def _row(self, data: memoryview) -> Any:
        bare = self.bare
        packed, *values = msgpack.decode(data, ext_hook=self._extension)
        heading, form = self._roster.look_up(packed)
        if form is not None and self.bare == bare:
            self.has_filled_in |= heading.fields != form.fields
            try:
                return form.from_row(heading, values)
            except SerializationError:
                raise
            except Exception:  # such as a member that an enum has lost; validation will say so
                pass
        return self._bare(heading, wire.as_table(heading, values), bare)[0]

    def _records(self, data: memoryview) -> list[Any]:
        bare = self.bare
        heading, form, table = self._table(data)
        if form is not None and self.bare == bare:
            self.has_filled_in |= heading.fields != form.fields
            try:
                return form.put_together(heading, table)
            except SerializationError:
                raise
            except Exception:
                pass
        return self._bare(heading, table, bare)

    def _bare(self, heading: wire.Heading, table: wire.Table, bare_before: int) -> list[Any]:
        self.bare += 1
        rows = self._contents(heading, table)
        if heading.style == wire.FIELDS:
            variants = table.variants or [[]]
            unset = [[name for name in each if name in heading.fields] for each in variants]
            for row, place in zip(rows, table.rows, strict=True):
                self.bare_rows[id(row)] = BareRow(row, heading, unset[place], table.defaulted)
        return rows

    def _twofold(self, as_input: bytes, itself: bytes) -> Any:
        bare = self.bare
        restored = self.read(itself)
        return restored if self.bare == bare else self.read(as_input)

    def _unhashable(self, kind: type, items: list[Any]) -> Any:
        if kind is dict:
            return {_Key(key) if type(key) is dict else key: item for key, item in items}
        return items


class _Lenient(Reader):
    def _custom(self, class_id: str, data: Any) -> Any:
        is_known = class_id in custom.BY_ID
        return super()._custom(class_id, data) if is_known else Unrestored(class_id, data)


class _Classless(Reader):
    def _custom(self, class_id: str, data: Any) -> Any:
        return Unrestored(class_id, data)


class _WithoutDefaults(_Classless):
    def _noted(self, row: dict[str, Any], defaulted: Sequence[str]) -> dict[str, Any]:
        return {name: each for name, each in row.items() if name not in defaulted}


class _Display(_Classless):
    def _twofold(self, as_input: bytes, itself: bytes) -> Any:
        return self.read(itself)  # a serializer may have revealed a secret in the other

    def _veiled(self, value: Any) -> Any:
        return MASK

    def _contents(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        if heading.style == wire.SECRET:
            return [MASK] * len(table.rows)
        return super()._contents(heading, table)

    def _container(self, code: int, items: list[Any]) -> Any:
        return items[2] if code == wire.COLLECTION else super()._container(code, items)


def _reusable(reader: Reader) -> Callable[[bytes], Any]:
    """For a reader that keeps no notes."""
    unpack = msgpack.Decoder(ext_hook=reader._extension).decode

    def read(data: bytes) -> Any:
        try:
            return unpack(data)
        except Exception as error:
            raise unreadable(error)  # noqa: B904 (it sets the cause)

    return read


decode = _reusable(Reader())
# For what must not fail after its commit, merely because this process lacks a class.
decode_leniently = _Lenient().read
decode_without_classes = _Classless().read
decode_without_defaults = _WithoutDefaults().read
decode_for_display = _Display().read
