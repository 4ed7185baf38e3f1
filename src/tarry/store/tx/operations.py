"""All that a transaction asks of a database."""

import json
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tarry.store.rows import Row, Values

# Searches, which take the place of a column. Each has a query of its own.
DUE = "due"  # runs that are due, keyed by (workflows, limit)
HOLDING = "holding"  # a run's or a token's rows whose events hold some bytes, keyed by both
SEARCHES = (DUE, HOLDING)


class Load(Struct, gc=False):
    """Reads rows by key or by one column, and locks them if their table has a lock rank."""

    table: type[Row]
    column: str | None
    keys: list[Any]
    in_order: bool = True  # if not, waiting for these locks could deadlock
    # With this, a row's last column is None if it is longer, and its length follows it.
    at_most_bytes: int | None = None

    def as_search(self, now: Callable[[], int]) -> tuple[str, dict[str, Any]]:
        """The query and its parameters."""
        ((first, second),) = self.keys
        if self.column == DUE:
            return DUE, {"workflows": json.dumps(first), "limit": second, "now": now()}
        return f"{self.table.table}_{HOLDING}", {"owner": first, "bytes": second}


class Write(Struct, gc=False):
    verb: str  # insert, update or delete
    table: type[Row]
    columns: tuple[str, ...]  # an update's start with the key
    rows: list[Values]
