"""The rows that a transaction has loaded, and the view of them that the rules change."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from operator import itemgetter, ne
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from tarry.model.events import AnyEvent
from tarry.store.rows import Row

R = TypeVar("R", bound=Row)
Values = tuple[Any, ...]
# A table, and how its rows are looked up: by key (None), by one column, or by the query "due".
Lookup = tuple[type[Row], str | None]
Known = dict[type[Row], dict[Any, Values | None]]  # by table and key; None for no such row
_NOT_LOADED: Any = object()


class Missing(Exception):
    """A rule needs rows that are not loaded. They will be, and the rules will run again."""


class Loaded:
    """Rows as the backend gave them. Asking for one that is not here notes that it is wanted."""

    __slots__ = ("found", "misses", "rows", "wanted")

    def __init__(self, known: Known) -> None:
        self.rows = defaultdict(dict, known)
        self.found: dict[tuple[Lookup, Any], list[Any]] = {}
        self.wanted: dict[Lookup, dict[Any, None]] = defaultdict(dict)
        self.misses = 0

    def want(self, table: type[Row], key: Any) -> Values | None:
        values: Values | None = self.rows[table].get(key, _NOT_LOADED)
        if values is _NOT_LOADED:
            self.wanted[table, None][key] = None
            self.misses += 1
            return None
        return values

    def peek(self, table: type[R], key: Any) -> R | None:
        values = self.want(table, key)
        return None if values is None else table(*values)

    def want_found(self, table: type[Row], column: str, value: Any) -> list[Any] | None:
        keys = self.found.get(((table, column), value))
        if keys is None:
            self.wanted[table, column][value] = None
            self.misses += 1
        return keys

    def add(self, lookup: Lookup, asked: Iterable[Any], rows: Iterable[Values]) -> None:
        table, column = lookup
        known = self.rows[table]
        if column is None:
            known.update(dict.fromkeys(asked))
            known.update((table.key_of(values), values) for values in rows)
            return
        groups: dict[Any, list[Any]] = {value: [] for value in asked}
        place = None if column == "due" else table.__struct_fields__.index(column)
        for values in rows:
            known[table.key_of(values)] = values
            value = next(iter(groups)) if place is None else values[place]
            groups[value].append(table.key_of(values))
        self.found.update(((lookup, value), keys) for value, keys in groups.items())


class Write(Struct, gc=False):
    verb: str  # insert, update or delete
    table: type[Row]
    columns: tuple[str, ...]  # an update's start with the key
    rows: list[Values]


class Tx:
    """One pass of the rules over the loaded rows. What they change here becomes the writes."""

    def __init__(self, loaded: Loaded, now: int, last_created: int) -> None:
        self.now = now
        self.rings: list[tuple[str, str, Any]] = []
        self.logged: list[tuple[str, str, list[AnyEvent]]] = []
        self.warnings: list[tuple[str, dict[str, Any]]] = []
        self.last_created = last_created  # the time of the newest run that this process made
        self._loaded = loaded
        self._rows: dict[type[Row], dict[Any, Any]] = defaultdict(dict)
        self._erased: dict[tuple[type[Row], str], list[Any]] = {}

    def get(self, table: type[R], key: Any) -> R | None:
        rows = self._rows[table]
        row: R | None = rows.get(key, _NOT_LOADED)
        if row is _NOT_LOADED:
            values: Any = self._loaded.rows[table].get(key, _NOT_LOADED)
            if values is _NOT_LOADED:
                self._loaded.want(table, key)
                raise Missing
            row = rows[key] = None if values is None else table(*values)
        return row

    def get_all(self, table: type[R], keys: Iterable[Any]) -> list[R]:
        """Those that exist, loaded in one go."""
        found, missing = [], False
        for key in keys:
            try:
                if (row := self.get(table, key)) is not None:
                    found.append(row)
            except Missing:
                missing = True
        if missing:
            raise Missing
        return found

    def find(self, table: type[R], column: str, value: Any) -> list[R]:
        keys = self._loaded.want_found(table, column, value)
        if keys is None:
            raise Missing
        if column == "due":
            return self.get_all(table, keys)
        self.get_all(table, keys)
        return [row for row in self._rows[table].values() if row and getattr(row, column) == value]

    def add(self, key: Any, row: R) -> R:
        """Adds a row that was looked for and not found, or whose key is known to be new."""
        self._rows[type(row)][key] = row
        self._loaded.rows[type(row)].setdefault(key, None)
        return row

    def delete(self, table: type[Row], key: Any) -> None:
        self._rows[table][key] = None

    def delete_known(self, row: Row) -> None:
        """Deletes a row that is known to exist, and that a later rule may add again."""
        values = astuple(row)
        self._loaded.rows[type(row)].setdefault(row.key_of(values), values)
        self.delete(type(row), row.key_of(values))

    def erase(self, table: type[Row], column: str, value: Any) -> None:
        """Deletes rows without loading them."""
        self._erased.setdefault((table, column), []).append(value)

    def ring(self, channel: str, detail: str = "", value: Any = None) -> None:
        """After the commit, wakes a channel. Only listeners in this process get the value."""
        self.rings.append((channel, detail, value))

    def writes(self) -> list[Write]:
        """Ends the pass. The loaded rows become what they will be once these are committed."""
        writes = [
            Write("delete", table, (column,), [(value,) for value in values])
            for (table, column), values in self._erased.items()
        ]
        for table, rows in self._rows.items():
            _add_differences(writes, table, self._loaded.rows[table], rows)
        return writes


def _add_differences(
    writes: list[Write], table: type[Row], before: dict[Any, Any], after: dict[Any, Row | None]
) -> None:
    inserted, deleted = [], []
    # Grouped by the columns that changed, since writing a column rewrites its indexes too.
    updated: dict[bytes, list[Values]] = {}
    for key, row in after.items():
        old = before.get(key, _NOT_LOADED)
        new = before[key] = None if row is None else astuple(row)
        if new == old:
            continue
        if new is None:
            deleted.append(key if table.key_width > 1 else (key,))
        elif old is None:
            inserted.append(new)
        else:
            updated.setdefault(bytes(map(ne, old, new)), []).append(new)
    if deleted:
        writes.append(Write("delete", table, table.__struct_fields__[: table.key_width], deleted))
    if inserted:
        writes.append(Write("insert", table, table.__struct_fields__, inserted))
    for changed, rows in updated.items():
        columns, pick = _key_and_changed(table, changed)
        writes.append(Write("update", table, columns, list(map(pick, rows))))


@cache
def _key_and_changed(table: type[Row], changed: bytes) -> tuple[Any, Callable[[Values], Any]]:
    pick = itemgetter(*(i for i, differs in enumerate(changed) if differs or i < table.key_width))
    return pick(table.__struct_fields__), pick
