"""The stored form of a value: MessagePack, with an extension for each thing that it would lose.

The numbers and the order of the fields here are in stored data.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from decimal import Decimal
from itertools import repeat
from typing import Any

from msgspec import Struct, msgpack

from tarry.errors import LimitError
from tarry.model import limits

pack = msgpack.Encoder().encode

# Extensions that hold further values. Those in `texts` hold text.
TUPLE, SET, FROZENSET, PAIRS, CUSTOM = range(1, 6)
ROW = 6  # [a `Heading`, then the value of each field], for an instance that has no other state
RECORD = 9  # a `Table` of one row, for any other
COLLECTION = 7  # [kind, setting, contents]
TWOFOLD = 8  # [what a payload's class would accept as input, the payload itself]
# A list whose items are alike, held column by column so that no Python code runs for each.
RECORDS = 40  # a `Table`
TEXTS = 41  # [the extension of each, their texts]
DICTS = 42  # [their keys, a column for each]
LISTS = 43  # [their lengths, all their items]
MIXED = 44  # [for each item its group, the groups]

PLAIN = 45  # a list or dict with no extension in it, wrapped so that it is quick to skip
VEILED = 46  # a value that holds a secret in a place that is not known

COLLECTIONS: dict[type, str] = {
    deque: "deque",
    defaultdict: "defaultdict",
    OrderedDict: "OrderedDict",
    Counter: "Counter",
    type(iter([])): "iterator",
}
FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (list, dict, set, frozenset, tuple, bool, int, float, str, bytes, bytearray)
}
FACTORIES |= {kind.__name__: kind for kind in (Decimal, deque, Counter, OrderedDict)}

# What a record is to a reader without its class: a dict, its one value, or that value kept secret.
FIELDS, VALUE, SECRET = range(3)


class Heading(Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    """The class of some records, as their writer had it. A name only picks among known classes."""

    style: int
    name: str
    fields: tuple[str, ...]
    types: int  # a checksum of the fields' annotations
    setup: int  # a checksum of what the class's own code sets
    # Of a ROW, as in a `Table`.
    variant: tuple[str, ...] = ()
    defaulted: tuple[str, ...] = ()

    @property
    def class_name(self) -> str:
        """Without what told it from its namesakes."""
        return self.name.rstrip("'").rpartition(".")[2]


class Table(Struct, array_like=True, omit_defaults=True, gc=False):
    """Instances of one class."""

    heading: bytes
    columns: list[Any]
    # For each row, its place in `variants`: the names by which its set fields differ from all.
    rows: list[int]
    variants: list[list[str]] = []
    defaulted: list[str] = []  # fields that have their constant default in every row
    extras: list[dict[str, Any]] = []
    hidden: list[dict[str, Any]] = []  # attributes that are not fields
    remade: bool = False  # some of those could not be stored, and the class makes them anew


def wrap(code: int, data: bytes) -> bytes:
    return check_size(pack(msgpack.Ext(code, data)))


def as_table(heading: Heading, values: list[Any]) -> Table:
    variants = [[*heading.variant]] if heading.variant else []
    return Table(b"", [[each] for each in values], [0], variants, [*heading.defaulted])


def as_dicts(keys: Sequence[str], columns: list[Any], count: int) -> list[dict[str, Any]]:
    """The rows of these columns. Copying a dict and filling it in is faster than making one."""
    rows = [*map(dict.copy, repeat(dict.fromkeys(keys), count))]
    for key, column in zip(keys, columns, strict=True):
        for row, value in zip(rows, column, strict=True):
            row[key] = value
    return rows


def too_large(size: int) -> LimitError:
    return LimitError(
        f"The value takes {size:,} bytes; the limit is {limits.VALUE_BYTES // 2**20} MiB "
        f"({limits.VALUE_BYTES:,} bytes). Store it elsewhere, and pass a reference."
    )


def check_size(data: bytes) -> bytes:
    if len(data) > limits.VALUE_BYTES:
        raise too_large(len(data))
    return data
