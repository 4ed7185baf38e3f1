"""All that a transaction asks of a database."""

from collections.abc import Callable
from typing import Any, get_type_hints

from msgspec import Struct

from tarry.model import bounds
from tarry.store.rows import Row, Values
from tarry.store.sql import as_list

# Searches, which take the place of a column. Each has a query of its own.
DUE = "due"  # runs that are due, keyed by (workflows, limit)
HOLDING = "holding"  # a run's or a token's rows whose events hold some bytes, keyed by both
PAGE = "page"  # the rows that follow a key
LATEST = "latest"  # the row with the greatest key
SEARCHES = (DUE, HOLDING, PAGE, LATEST)


def first_key(table: type[Row]) -> Values:
    """One that comes before every row's."""
    hints, key = get_type_hints(table), table.__struct_fields__[: table.key_width]
    return tuple(-(2**63) if hints[column] is int else "" for column in key)


class Load(Struct, gc=False):
    """Reads rows by key or by one column, and locks them if their table has a lock rank."""

    table: type[Row]
    column: str | None
    keys: list[Any]
    in_order: bool = True  # if not, waiting for these locks could deadlock
    # With this, a row's last column is None if it is longer, and its length follows it.
    at_most_bytes: int | None = None

    def as_search(self, now: Callable[[], int]) -> tuple[str, list[dict[str, Any]]]:
        """The query, and its parameters for each key."""
        if self.column == DUE:
            ((workflows, limit),) = self.keys
            return DUE, [{"workflows": as_list(workflows), "limit": limit, "now": now()}]
        if self.column == LATEST:
            return f"last_of_{self.table.table}", [{}]
        if self.column == PAGE:
            names = [f"after_{column}" for column in self.table.__struct_fields__]
            most = {"limit": bounds.TABLE_PAGE_ROWS, "bytes": bounds.COPY_PAGE_BYTES}
            after = [dict(zip(names, key, strict=False)) | most for key in self.keys]
            return f"page_of_{self.table.table}", after
        each = [{"owner": owner, "bytes": data} for owner, data in self.keys]
        return f"{self.table.table}_{HOLDING}", each


class Write(Struct, gc=False):
    verb: str  # insert, update or delete
    table: type[Row]
    columns: tuple[str, ...]  # an update's start with the key
    rows: list[Values]


# The rest are for a transaction that holds no locks while it decides. See unlocked.py.

Version = int  # of a row. It changes whenever the row is written


class Look(Struct, gc=False):
    """Reads for several loads at one moment, with no lock. Each row is followed by its version."""

    loads: list[Load]
    worker: str  # whose runs are worth bringing the mail of


class Seen(Struct, gc=False):
    rows: list[list[Values]]  # for each load
    beside: dict[type[Row], list[Values]]  # others, which are likely to be wanted next


class CheckedWrite(Struct, gc=False):
    """Locks these rows, and writes only if each is as it was. It gives the new version, or None."""

    versions: dict[type[Row], dict[Any, Version | None]]  # None for a row that was not there
    good_until: int  # the store's time, by which it must have the locks
    writes: list[Write]
    waits_for_runs: bool = True  # if not, one that another writer has locked counts as changed
