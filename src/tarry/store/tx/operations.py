"""All that a transaction asks of a database."""

from typing import Any

from msgspec import Struct

from tarry.store.rows import Row, Values

DUE = "due"  # in place of a column: the search for runs that are due, keyed by (workflows, limit)


class Load(Struct, gc=False):
    """Reads rows by key or by one column, and locks them if their table has a lock rank."""

    table: type[Row]
    column: str | None
    keys: list[Any]
    in_order: bool = True  # if not, waiting for these locks could deadlock
    # With this, a row's last column is None if it is longer, and its length follows it.
    at_most_bytes: int | None = None


class Write(Struct, gc=False):
    verb: str  # insert, update or delete
    table: type[Row]
    columns: tuple[str, ...]  # an update's start with the key
    rows: list[Values]
