"""The rows that a transaction has loaded, and those that it has found it needs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from tarry.store.rows import Row, Values
from tarry.store.tx.operations import DUE, HOLDING, SEARCHES

R = TypeVar("R", bound=Row)
# A table, and how its rows are looked up: by key (None), by one column, or by a search.
Lookup = tuple[type[Row], str | None]
Known = dict[type[Row], dict[Any, Values | None]]  # by table and key; None for no such row
NOT_LOADED: Any = object()


class Loaded:
    """Rows as the database gave them. Asking for one that is not here notes that it is wanted."""

    __slots__ = ("_found", "misses", "rows", "wanted")

    def __init__(self, known: Known) -> None:
        self.rows = defaultdict(dict, known)
        self._found: dict[tuple[Lookup, Any], list[Any]] = {}
        self.wanted: dict[Lookup, dict[Any, None]] = defaultdict(dict)
        self.misses = 0

    def want(self, table: type[Row], key: Any) -> Values | None:
        values: Values | None = self.rows[table].get(key, NOT_LOADED)
        if values is NOT_LOADED:
            self.wanted[table, None][key] = None
            self.misses += 1
            return None
        return values

    def expect_new(self, table: type[Row], key: Any) -> None:
        """Wants a row that is most likely not there."""
        self.want(table, key)

    def peek(self, table: type[R], key: Any) -> R | None:
        values = self.rows[table].get(key) or self.want(table, key)
        return None if values is None else table(*values)

    def want_found(self, table: type[Row], column: str, value: Any) -> list[Any]:
        """The keys of the rows with that value. There are none until the search is made."""
        keys = self._found.get(((table, column), value))
        if keys is None:
            self.wanted[table, column][value] = None
            self.misses += 1
        return keys or []

    def add(self, lookup: Lookup, asked: Iterable[Any], rows: Iterable[Values]) -> None:
        table, column = lookup
        known = self.rows[table]
        if column is None:
            known.update(dict.fromkeys(asked))
            known.update((table.key_of(values), values) for values in rows)
            return
        groups: dict[Any, list[Any]] = defaultdict(list)
        place = 0 if column in SEARCHES else table.__struct_fields__.index(column)
        for values in rows:
            known[table.key_of(values)] = values
            groups[None if column == DUE else values[place]].append(table.key_of(values))
        for value in asked:
            group = None if column == DUE else value[0] if column == HOLDING else value
            self._found[lookup, value] = groups[group]
