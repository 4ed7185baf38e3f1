"""The rows that a process has last written for its own runs. They are only ever a guess."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from tarry.model import bounds
from tarry.store.rows import Row, RunRow, StreamRow, TokenRow, Values, WorkerRow
from tarry.store.tx.operations import Version

# The column that says whose a row is: a worker's id, or else that of a run. Runs come first.
_OWNED_BY: dict[type[Row], str] = {
    RunRow: "owner",
    WorkerRow: "id",
    TokenRow: "run_id",
    StreamRow: "run_id",
}
_PLACES = {table: table.__struct_fields__.index(column) for table, column in _OWNED_BY.items()}


class OwnRows:
    """Others seldom write these, so a commit can be decided from them and checked as it is made."""

    tables: Iterable[type[Row]] = _OWNED_BY

    def __init__(self, worker: str) -> None:
        self.worker = worker
        self.rows: dict[type[Row], dict[Any, tuple[Values, Version]]] = defaultdict(dict)

    def keep(
        self,
        table: type[Row],
        rows: Mapping[Any, Values | None],
        versions: Mapping[Any, Version | None],
    ) -> None:
        """Those of these that are its own. It forgets the others."""
        kept, place, owners = self.rows[table], _PLACES[table], self._owners_of(table)
        for key, version in versions.items():
            if version is not None and (values := rows.get(key)) and values[place] in owners:
                kept[key] = values, version
            else:
                kept.pop(key, None)
        if len(kept) > bounds.CACHED_ROWS:
            newest = (each for each in reversed(kept.items()) if each[1][0][place] in owners)
            self.rows[table] = dict([*islice(newest, bounds.CACHED_ROWS * 3 // 4)][::-1])

    def _owners_of(self, table: type[Row]) -> Any:
        return self.rows[RunRow] if _OWNED_BY[table] == "run_id" else (self.worker,)

    def forget(self, table: type[Row], keys: Iterable[Any]) -> None:
        kept = self.rows[table]
        for key in keys if kept else ():
            kept.pop(key, None)

    def forget_all(self) -> None:
        self.rows.clear()
