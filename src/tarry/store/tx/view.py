"""The view of the loaded rows that the rules read and change."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import astuple

from tarry.model.clock import END_OF_TIME
from tarry.model.commands import NewRun
from tarry.model.events import AnyEvent
from tarry.model.failure import Failure
from tarry.store.rows import Row, RunRow, Values
from tarry.store.tx.bulk import Bulk
from tarry.store.tx.differences import add_differences
from tarry.store.tx.loaded import NOT_LOADED, Loaded
from tarry.store.tx.operations import DUE, HOLDING, Write
from tarry.store.waking.notices import Notice

R = TypeVar("R", bound=Row)
# A worker's code gives the run to start, if any, for one that has just failed or stalled.
OnFailure = Callable[[RunRow, Failure], NewRun | None]


class Tx:
    """One pass of the rules over the loaded rows. What they change here becomes the writes.

    A row that is not loaded reads as absent, and is noted as wanted. The rule goes on, so a loop
    over a thousand such rows notes them all. The pass is then thrown away, and runs again once
    they are loaded. The number of passes therefore follows how deep a rule's look-ups go, and
    never how many rows it touches.
    """

    # For a store that decides with no lock held, and takes the locks as it writes.
    good_until = END_OF_TIME  # the decisions stand only if it has them before this
    waits_for_writers = False  # it must take them, even with nothing to write

    edition = 0  # of the charter
    on_failure: "OnFailure | None" = None

    def __init__(self, loaded: Loaded, bulk: Bulk, now: int, last_created: int) -> None:
        self.now = now
        self.bulk = bulk
        self.last_created = last_created  # the time of the newest run that this process made
        self.lost_rounds: set[object] = set()  # see `Round` in rules/sending.py
        # For after the commit.
        self.notices: list[Notice] = []
        self.notify = self.notices.append
        self.logged: list[tuple[str, str, list[AnyEvent]]] = []
        self.warnings: list[tuple[str, dict[str, Any]]] = []
        self._loaded = loaded
        self.rows: dict[type[Row], dict[Any, Any]] = defaultdict(dict)
        self._assumed: list[tuple[type[Row], Any, Values]] = []
        self._erased: dict[tuple[type[Row], tuple[str, ...]], list[Values]] = {}
        self._unseen: list[Write] = []  # of rows that no later rule may look for
        self._indexes: dict[type[Row], dict[str, _Index]] = {}

    def get(self, table: type[R], key: Any) -> R | None:
        rows = self.rows[table]
        row: R | None = rows.get(key, NOT_LOADED)
        if row is NOT_LOADED:
            values = self._loaded.rows[table].get(key) or self._loaded.want(table, key)
            row = rows[key] = None if values is None else table(*values)
        if self._indexes:
            self._may_change(table, key)
        return row

    def get_all(self, table: type[R], keys: Iterable[Any]) -> list[R]:
        """Those that exist."""
        return [row for key in keys if (row := self.get(table, key)) is not None]

    def as_loaded(self, table: type[R], key: Any) -> R | None:
        """A copy of the row as it was before this transaction."""
        return self._loaded.peek(table, key)

    def find(self, table: type[R], column: str, value: Any) -> list[R]:
        """The rows that have this value now, with this pass's changes."""
        self.get_all(table, self._loaded.want_found(table, column, value))
        indexes = self._indexes.setdefault(table, {})
        if column not in indexes:
            indexes[column] = _Index(self.rows[table], column)
        return self.get_all(table, indexes[column].keys_with(value))

    def due_runs(self, workflows: tuple[str, ...], limit: int) -> list[RunRow]:
        """Runs that were due when this transaction searched."""
        return self.get_all(RunRow, self._loaded.want_found(RunRow, DUE, (workflows, limit)))

    def holding(self, table: type[R], owner: str, data: bytes) -> list[R]:
        """Some of a run's or a token's rows whose events hold these bytes. It reads them all."""
        self.get_all(table, self._loaded.want_found(table, HOLDING, (owner, data)))
        rows = (row for key, row in self.rows[table].items() if row and key[0] == owner)
        return [row for row in rows if data in astuple(row)[-1]]

    def has_added(self, table: type[Row], key: Any) -> bool:
        return self.rows[table].get(key) is not None

    @property
    def will_run_again(self) -> bool:
        return bool(self._loaded.wanted)

    @property
    def erases(self) -> bool:
        return bool(self._erased)

    def add(self, key: Any, row: R) -> R:
        """Adds or replaces a row that was looked for, or adds one whose key is known to be new."""
        self.rows[type(row)][key] = row
        if self._indexes:
            self._may_change(type(row), key)
        return row

    def delete(self, table: type[Row], key: Any) -> None:
        self.rows[table][key] = None

    def delete_known(self, row: Row) -> None:
        """Deletes a row that is known to exist, and that a later rule may add again."""
        table, values = type(row), astuple(row)
        key = row.key_of(values)
        if key not in self.rows[table]:
            self._assumed.append((table, key, values))
        self.delete(table, key)

    def erase(self, table: type[Row], **matching: Any) -> None:
        """Deletes rows without loading them."""
        self._erased.setdefault((table, (*matching,)), []).append((*matching.values(),))

    def write_again(self, table: type[Row], rows: list[Row]) -> None:
        """Their private columns, as they are. No other rule may change them meanwhile."""
        columns = (*table.__struct_fields__[: table.key_width], *table.private)
        self._unseen.append(Write("update", table, columns, [*map(attrgetter(*columns), rows)]))

    def insert(self, table: type[Row], rows: list[Values]) -> None:
        self._unseen.append(Write("insert", table, table.__struct_fields__, rows))

    def writes(self) -> list[Write]:
        """Ends the last pass. The loaded rows become what they will be once it is committed."""
        writes = self._unseen
        for (table, columns), erased in self._erased.items():
            writes.append(Write("delete", table, columns, erased))
        for table, key, values in self._assumed:
            self._loaded.rows[table].setdefault(key, values)
        for table, rows in self.rows.items():
            if rows:
                add_differences(writes, table, self._loaded.rows[table], rows)
        return writes

    def _may_change(self, table: type[Row], key: Any) -> None:
        if table in self._indexes:
            for index in self._indexes[table].values():
                index.look_again_at(key)


class _Index:
    """One table's rows in a pass, by one column, so that a search does not walk them all.

    Rules change rows in place, so each row that is handed out is filed anew at the next search.
    """

    def __init__(self, rows: dict[Any, Any], column: str) -> None:
        self._rows = rows
        self._column = column
        self._unfiled = list(rows)
        self._filed: dict[Any, dict[Any, None]] = defaultdict(dict)

    def look_again_at(self, key: Any) -> None:
        self._unfiled.append(key)

    def keys_with(self, value: Any) -> list[Any]:
        rows, column = self._rows, self._column
        for key in self._unfiled:
            self._filed[getattr(rows[key], column, None)][key] = None
        self._unfiled.clear()
        return [key for key in self._filed[value] if getattr(rows[key], column, None) == value]
