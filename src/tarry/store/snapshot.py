"""The rows that a transaction has loaded, and the view of them that the rules change."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from operator import ne
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import astuple

from tarry.events import AnyEvent
from tarry.store.rows import Row

R = TypeVar("R", bound=Row)
Values = tuple[Any, ...]
# A table, and how its rows are looked up: by key (None), by one column, or by the query "due".
Lookup = tuple[type[Row], str | None]
_NOT_LOADED: Any = object()


class Missing(Exception):
    """A rule needs rows that are not loaded. They will be, and the rules will run again."""


class Loaded:
    """Rows as the backend gave them. Asking for one that is not here notes that it is wanted."""

    def __init__(self) -> None:
        self.rows: dict[type[Row], dict[Any, Values | None]] = defaultdict(dict)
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


class Write(NamedTuple):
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
        self._erased: dict[tuple[type[Row], str], list[Values]] = defaultdict(list)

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
        self._erased[table, column].append((value,))

    def ring(self, channel: str, detail: str = "", value: Any = None) -> None:
        """After the commit, wakes a channel. Only listeners in this process get the value."""
        self.rings.append((channel, detail, value))

    def writes(self) -> list[Write]:
        writes = [
            Write("delete", table, (column,), values)
            for (table, column), values in self._erased.items()
        ]
        for table, rows in self._rows.items():
            writes += _differences(table, self._loaded.rows[table], rows)
        return writes


def _differences(
    table: type[Row], before: dict[Any, Values | None], after: dict[Any, Row | None]
) -> list[Write]:
    names, width = table.__struct_fields__, table.key_width
    inserted, deleted, changed = [], [], []
    for key, row in after.items():
        old = before.get(key, _NOT_LOADED)
        if row is None:
            if old is not None:
                deleted.append(key if width > 1 else (key,))
        elif old is None:
            inserted.append(astuple(row))
        elif (new := astuple(row)) != old:
            changed.append((old, new))
    writes = []
    if deleted:
        writes.append(Write("delete", table, names[:width], deleted))
    if inserted:
        writes.append(Write("insert", table, names, inserted))
    # Only the columns that changed, since writing one rewrites its indexes too.
    groups: dict[tuple[bool, ...], list[Values]] = defaultdict(list)
    for old, new in changed:
        mask = (True,) * width + tuple(map(ne, old, new))[width:]
        groups[mask].append(tuple(compress(new, mask)))
    for mask, rows in groups.items():
        writes.append(Write("update", table, tuple(compress(names, mask)), rows))
    return writes
