"""Lets a rule move any amount of events between tables, in bounded memory.

Ending a run moves its whole inbox into its log, in one transaction, and an inbox may hold a
gigabyte. But no rule looks inside a value. So once a transaction has loaded its share of events,
each further large value is swapped for a short stand-in as it is read. Rules pass the stand-ins
around like any value, and they are swapped back, a page at a time, as the rows are written.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from tarry.model import bounds
from tarry.store import envelope
from tarry.store.rows import Row, Values
from tarry.store.tx.operations import Load, Write

T = TypeVar("T")
Exchange = Generator[Load | list[Write], list[Values], T]  # with the database; gives a T at its end
_MARK_BYTES = 16
_NUMBER_BYTES = 4


class _Original(NamedTuple):
    table: type[Row]
    key: Any
    place: int  # among the large values of that row
    extra_bytes: int  # beyond those of its stand-in


class Bulk:
    """One transaction's large values: those that it has left in the store, and those it seals."""

    __slots__ = ("_mark", "_originals", "_prefix", "_room", "has_stand_ins", "sealer")

    def __init__(self, secret: bytes) -> None:
        self._room = bounds.LOADED_EVENT_BYTES
        self._originals: list[_Original] = []
        self._mark = self._prefix = b""
        self.has_stand_ins = False
        self.sealer = envelope.Sealer(secret)

    def is_whole(self, events: bytes) -> bool:
        """Whether packed events hold no stand-in. Only those may leave the transaction."""
        return not self.has_stand_ins or self._prefix not in events

    def size_of(self, events: bytes) -> int:
        """The size that packed events have in the store."""
        if not self.has_stand_ins:
            return len(events)
        return len(events) + sum(each.extra_bytes for each in self._originals_in(events))

    def load(self, table: type[Row], keys: list[Any]) -> Exchange[list[Values]]:
        share = max(self._room, 0) // len(keys)
        rows, sizes = [], {}
        for measured in (yield Load(table, None, keys, at_most_bytes=share)):
            if measured[-2] is None:
                sizes[table.key_of(measured)] = measured[-1]
            else:
                rows.append(measured[:-1])
                self._room -= measured[-1]
        # In the order asked for, so that the front of an inbox is what stays whole.
        for page in _pages((key, sizes[key]) for key in keys if key in sizes):
            found = {table.key_of(row): row for row in (yield Load(table, None, page))}
            for key in filter(found.__contains__, page):
                row = found.pop(key)
                rows.append(row if self._room > 0 else self._with_stand_ins(table, row))
                self._room -= sizes[key]
        return rows

    def write(self, writes: list[Write]) -> Exchange[None]:
        """Rows with stand-ins go first, as the other writes may delete their originals."""
        rest = []
        for write in writes:
            if write.table.holds_events and write.verb != "delete":
                yield from self._write_restored(write)
                write = replace(write, rows=[row for row in write.rows if self._is_plain(row)])
            if write.rows:
                rest.append(write)
        yield rest

    def _is_plain(self, row: Values) -> bool:
        return type(row[-1]) is not bytes or self.is_whole(row[-1])

    def _with_stand_ins(self, table: type[Row], row: Values) -> Values:
        if not self.has_stand_ins:
            self.has_stand_ins = True
            # Random, so that no real value passes for a stand-in, but never like an envelope.
            self._mark = b"\0" + os.urandom(_MARK_BYTES - 1)
            self._prefix = msgpack.encode(self._mark + bytes(_NUMBER_BYTES))[:-_NUMBER_BYTES]
        key, first = table.key_of(row), len(self._originals)

        def stand_in_for(value: bytes) -> bytes:
            number = len(self._originals)
            extra = len(msgpack.encode(value)) - len(self._prefix) - _NUMBER_BYTES
            self._originals.append(_Original(table, key, number - first, extra))
            return self._mark + number.to_bytes(_NUMBER_BYTES)

        return (*row[:-1], msgpack.encode(_swap_large(msgpack.decode(row[-1]), stand_in_for)))

    def _originals_in(self, events: bytes) -> list[_Original]:
        numbers = (part[:_NUMBER_BYTES] for part in events.split(self._prefix)[1:])
        return [self._originals[int.from_bytes(number)] for number in numbers]

    def _write_restored(self, write: Write) -> Exchange[None]:
        sized = ((row, self.size_of(row[-1])) for row in write.rows if not self._is_plain(row))
        for page in _pages(sized):
            sources: dict[type[Row], dict[Any, list[bytes]]] = defaultdict(dict)
            for original in (each for row in page for each in self._originals_in(row[-1])):
                sources[original.table][original.key] = []
            for table, values_of in sources.items():
                for row in (yield Load(table, None, list(values_of))):
                    _swap_large(msgpack.decode(row[-1]), values_of[table.key_of(row)].append)
            restored = [(*row[:-1], self._restored(row[-1], sources)) for row in page]
            yield [replace(write, rows=restored)]

    def _restored(self, events: bytes, sources: dict[type[Row], dict[Any, list[bytes]]]) -> bytes:
        start, *rest = events.split(self._prefix)
        parts = [start]
        for (table, key, place, _), after in zip(self._originals_in(events), rest, strict=True):
            parts += msgpack.encode(sources[table][key][place]), after[_NUMBER_BYTES:]
        return b"".join(parts)


def _swap_large(node: Any, swap: Callable[[bytes], Any]) -> Any:
    if type(node) is list:
        return [_swap_large(each, swap) for each in node]
    if type(node) is dict:
        return {name: _swap_large(each, swap) for name, each in node.items()}
    is_large = type(node) is bytes and len(node) >= bounds.LARGE_VALUE_BYTES
    return swap(node) if is_large and not node.startswith(envelope.MARK) else node


def _pages(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    page, total = [], 0
    for item, size in sized:
        page.append(item)
        if (total := total + size) >= bounds.COPY_PAGE_BYTES:
            yield page
            page, total = [], 0
    if page:
        yield page
