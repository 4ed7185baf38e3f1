"""Turns a value into its stored form, with all of its state, or says what stands in the way."""

import copy
import gc
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec.msgpack import Ext

from tarry.codec import custom, texts, wire
from tarry.codec.forms import Form, form_of
from tarry.codec.roster import Roster
from tarry.codec.wire import pack
from tarry.errors import LimitError, SerializationError
from tarry.model import limits

_NATIVE = frozenset({type(None), bool, float, bytes})
_USUALLY_NATIVE = _NATIVE | {int, str}
_JUST_STR = frozenset({str})
_CONTAINERS = frozenset({list, dict})
_FACTORY_NAMES = {factory: name for name, factory in wire.FACTORIES.items()}
_WORTH_COLUMNS = 8  # items
_SUSPECT_WIDTH = 250_000  # items at one depth, past which the value may be repeating itself
NO_CLASSES = Roster()


class UnstorableError(Exception):
    def __init__(self, part: Any, problem: str) -> None:
        self.part = part
        self.problem = problem

    def refusal(self, value: Any, what: str) -> SerializationError:
        return SerializationError(f"{what}{path_to(self.part, value)} {self.problem}.")


class Encoder:
    """Encodes one value, and notes what in it a reader may be unable to restore."""

    __slots__ = ("_in_columns", "_native", "_nodes", "_roster", "has_custom", "strangers")

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._native = _USUALLY_NATIVE  # the types that need no look
        self._nodes = 0
        self._in_columns = True
        self.strangers: list[Any] = []  # instances of classes that are not on the roster
        self.has_custom = False

    def encode(self, value: Any) -> bytes:
        try:
            data = pack(self._one(value, 0))
        except (OverflowError, UnicodeError):  # huge integers and bad text are worth a second walk
            self._native, self._nodes = _NATIVE, 0
            data = pack(self._one(value, 0))
        return data if len(data) <= limits.VALUE_BYTES else wire.check_size(data)

    def _one(self, value: Any, depth: int) -> Any:
        kind: type = type(value)
        if kind is str:
            return _checked_text(value)
        if kind in _NATIVE or (kind is int and -(2**63) <= value < 2**64):
            return value
        if (text := texts.BY_TYPE.get(kind)) and kind not in custom.BY_CLASS:
            try:
                return Ext(text.code, text.write(value).encode(errors="surrogateescape"))
            except ValueError as error:
                raise UnstorableError(value, f"cannot be stored: {error}") from None
        depth = _deeper(depth)
        if kind is dict:
            return self._mapping(value, depth)
        if kind is list:
            return self._many(value, depth)
        if kind is tuple:
            return Ext(wire.TUPLE, pack(self._many([*value], depth)))
        if kind is set or kind is frozenset:
            members = sorted(self._each([*value], depth), key=pack)
            return Ext(wire.SET if kind is set else wire.FROZENSET, pack(members))
        if known := custom.for_class(kind):
            self.has_custom = True
            return Ext(
                wire.CUSTOM, pack([known.class_id, self._one(known.serialize(value), depth)])
            )
        if form := form_of(kind):
            return self._instance(form, value, depth)
        if kind in wire.COLLECTIONS:
            return Ext(wire.COLLECTION, pack(self._collection(value, depth)))
        raise UnstorableError(value, _why_not(value))

    def _each(self, values: list[Any], depth: int) -> list[Any]:
        self._count(len(values))
        native = self._native
        return [each if type(each) in native else self._one(each, depth) for each in values]

    def _count(self, nodes: int) -> None:
        # Shared references can spell a value far larger than the memory that it takes.
        self._nodes += nodes
        if self._nodes > limits.VALUE_BYTES:
            raise wire.too_large(self._nodes)

    def _mapping(self, mapping: dict[Any, Any], depth: int) -> Any:
        if not _JUST_STR.issuperset(map(type, mapping)):
            keys, items = self._each([*mapping], depth), self._each([*mapping.values()], depth)
            return Ext(wire.PAIRS, pack([*zip(keys, items, strict=True)]))
        if self._native is _NATIVE:
            _checked_text("".join(mapping), mapping)
        elif self._native.issuperset(map(type, mapping.values())):
            self._count(len(mapping))
            return mapping
        elif len(mapping) >= _WORTH_COLUMNS and self._are_plain([*mapping.values()], depth):
            return Ext(wire.PLAIN, pack(mapping))
        return dict(zip(mapping, self._each([*mapping.values()], depth), strict=True))

    def _collection(self, value: Any, depth: int) -> list[Any]:
        kind, setting = type(value), None
        if kind is defaultdict:
            factory = value.default_factory
            if not isinstance(factory, type | None) or factory not in _FACTORY_NAMES:
                problem = "is a defaultdict whose factory cannot be stored. Use a built-in type"
                raise UnstorableError(value, f"{problem}, such as list or int, or pass a dict")
            setting = _FACTORY_NAMES[factory]
        if isinstance(value, dict):
            return [wire.COLLECTIONS[kind], setting, self._mapping(dict(value), depth)]
        items = self._many([*(value if kind is deque else copy.copy(value))], depth)
        return [wire.COLLECTIONS[kind], getattr(value, "maxlen", None), items]

    # Lists, whose items are at `depth`.

    def _many(self, values: list[Any], depth: int) -> Any:
        kinds = _kinds_of(values)
        if kinds <= self._native:
            self._count(len(values))
            return values
        if len(values) < _WORTH_COLUMNS or self._native is _NATIVE:
            return self._each(values, depth)
        if self._are_plain(values, depth, kinds):
            return Ext(wire.PLAIN, pack(values))
        return self._columns(values, kinds, depth) or self._each(values, depth)

    def _are_plain(self, values: list[Any], depth: int, kinds: set[type] | None = None) -> bool:
        """Whether MessagePack holds all that is in them. It looks at a whole level at a time."""
        kinds = kinds or _kinds_of(values)
        if kinds <= self._native:
            return True
        if not kinds - self._native <= _CONTAINERS or depth >= limits.VALUE_DEPTH:
            return False
        if not kinds <= _CONTAINERS:
            values = [each for each in values if type(each) in _CONTAINERS]
        count = sum(map(len, values))
        if not self._may_spread(values, count):
            return False
        inside = gc.get_referents(*values)  # the items; and the keys, of a dict with any but text
        if len(inside) != count:
            return False
        width = count // len(values)
        if not 1 < width <= len(values):
            return self._are_plain(inside, depth + 1)
        return all(self._are_plain(inside[place::width], depth + 1) for place in range(width))

    def _may_spread(self, values: list[Any], count: int) -> bool:
        """Going by levels, a value that holds itself would fill the memory before the limit."""
        if count > _SUSPECT_WIDTH and len({*map(id, values)}) < len(values):
            self._in_columns = False
        return self._in_columns

    def _columns(self, values: list[Any], kinds: set[type], depth: int) -> Ext | None:
        if not self._may_spread(values, len(values)):
            return None
        if len(kinds) > 1:
            places = {kind: place for place, kind in enumerate(dict.fromkeys(map(type, values)))}
            groups = [[each for each in values if type(each) is kind] for kind in places]
            which = [*map(places.__getitem__, map(type, values))]
            return Ext(wire.MIXED, pack([which, [self._many(each, depth) for each in groups]]))
        (kind,) = kinds
        if custom.for_class(kind):
            return None
        if text := texts.BY_TYPE.get(kind):
            self._count(len(values))
            try:
                return Ext(wire.TEXTS, pack([text.code, text.write_all(values)]))
            except ValueError:  # one by one, each is either stored or named
                return None
        if kind is dict:
            return self._dict_columns(values, depth)
        if kind is list and self._may_spread(values, sum(lengths := [*map(len, values)])):
            items = self._many([*chain.from_iterable(values)], _deeper(depth))
            return Ext(wire.LISTS, pack([lengths, items]))
        if form := form_of(kind):
            table = self._taken_apart(form, values, depth)
            return Ext(wire.RECORDS, self._packed(form, values, table, _deeper(depth)))
        return None

    def _dict_columns(self, values: list[Any], depth: int) -> Ext | None:
        """If they all have the same keys, in the same order."""
        keys = [*values[0]]
        count = len(keys) * len(values)
        if not keys or sum(map(len, values)) != count or not self._may_spread(values, count):
            return None
        all_keys = [*chain.from_iterable(values)]
        if _kinds_of(all_keys) != {str} or all_keys != keys * len(values):
            return None
        items = [*chain.from_iterable(map(dict.values, values))]
        depth, width = _deeper(depth), len(keys)
        columns = [self._many(items[place::width], depth) for place in range(width)]
        return Ext(wire.DICTS, pack([keys, columns]))

    # Instances.

    def _instance(self, form: Form, value: Any, depth: int) -> Ext:
        row = form.as_row(value)
        if row is None:
            table = self._taken_apart(form, [value], depth)
            if table.hidden or table.extras:
                return Ext(wire.RECORD, self._packed(form, [value], table, depth))
            variant = frozenset(chain(*table.variants))
            row = (variant, (*table.defaulted,)), [column[0] for column in table.columns]
        if form.cls not in self._roster.names:
            form = self._stand_in(form, value)
        marks, values = row
        if not self._native.issuperset(map(type, values)):
            values = self._each(values, depth)
        return Ext(wire.ROW, pack([self._roster.heading_of(form, marks), *values]))

    def _stand_in(self, form: Form, value: Any) -> Form:
        """For a class that is not on the roster. To pydantic, a `Page[int]` is a `Page`."""
        origin = getattr(form.cls, "__pydantic_generic_metadata__", {}).get("origin")
        if origin in self._roster.names:
            return form_of(origin) or form
        self.strangers.append(value)
        return form

    def _taken_apart(self, form: Form, rows: list[Any], depth: int) -> wire.Table:
        try:
            return form.take_apart(rows)
        except (AttributeError, KeyError, ValueError) as error:
            if len(rows) > 1:  # to find the one at fault
                self._each(rows, depth)
            cause = f"it has no value for {error}" if isinstance(error, KeyError) else error
            raise UnstorableError(rows[0], f"cannot be stored: {cause}") from None

    def _packed(self, form: Form, rows: list[Any], table: wire.Table, depth: int) -> bytes:
        if form.cls not in self._roster.names:
            form = self._stand_in(form, rows[0])
        table.heading = self._roster.heading_of(form)
        table.columns = [self._many(column, depth) for column in table.columns]
        if table.extras:
            table.extras = self._each(table.extras, depth - 1)
        if table.hidden:
            pairs = zip(rows, table.hidden, strict=True)
            table.hidden = [self._hidden(form, *pair, table, depth) for pair in pairs]
        return pack(table)

    def _hidden(
        self, form: Form, row: Any, attributes: dict[str, Any], table: wire.Table, depth: int
    ) -> dict[str, Any]:
        stored = {}
        for name, value in sorted(attributes.items()):
            known = len(self.strangers)
            try:
                stored[name] = self._one(value, depth)
            except UnstorableError as error:
                if not form.makes_anew(row, name):
                    problem = f"has an attribute {name} with a part that {error.problem}"
                    raise UnstorableError(row, problem) from None
            else:
                if len(self.strangers) == known or not form.makes_anew(row, name):
                    continue
                del stored[name]
            del self.strangers[known:]
            table.remade = True
        return stored


def _kinds_of(values: list[Any]) -> set[type]:
    if len(values) < _WORTH_COLUMNS:
        return {*map(type, values)}
    kinds = [*map(type, values)]
    # Counting is faster than hashing, and most columns have one type.
    return {kinds[0]} if kinds.count(kinds[0]) == len(kinds) else {*kinds}


def _deeper(depth: int) -> int:
    if depth >= limits.VALUE_DEPTH:
        raise LimitError(
            f"The value is nested more than {limits.VALUE_DEPTH} deep, or holds itself; "
            f"the limit is {limits.VALUE_DEPTH}."
        )
    return depth + 1


def _checked_text(text: str, part: Any = None) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            problem = "holds a lone surrogate, which is not valid text"
            raise UnstorableError(part or text, problem) from None
    return text


def _why_not(value: Any) -> str:
    if isinstance(value, Iterator):
        return "is an iterator, which cannot be stored. Pass a list"
    return (
        f"is of type {type(value).__qualname__}, which cannot be stored. "
        "Convert it, or teach tarry the class with register_serializable()"
    )


def path_to(part: Any, value: Any) -> str:
    """Where a part is within a value, as in `.lines[0]['sku']`."""
    pending, seen = deque([(value, "")]), set()
    while pending:
        value, path = pending.popleft()
        if value is part:
            return path
        if id(value) not in seen:
            seen.add(id(value))
            pending += ((each, path + step) for step, each in _children(value))
    return ""


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield " (a key)", key
            yield f"[{key!r:.40}]", item
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif form := form_of(type(value)):
        fields = {name: getattr(value, name, None) for name in form.fields}
        for name, item in (fields | (getattr(value, "__pydantic_extra__", None) or {})).items():
            yield f".{name}", item


def encode(value: Any, what: str = "value") -> bytes:
    """For a reader whose annotation is not known here. Without one, a class comes back bare."""
    try:
        return Encoder(NO_CLASSES).encode(value)
    except UnstorableError as error:
        raise error.refusal(value, what) from None
