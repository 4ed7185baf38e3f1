"""The writes that turn a table's loaded rows into the rows that the rules left."""

from collections.abc import Callable
from functools import cache
from operator import itemgetter, ne
from typing import Any

from msgspec.structs import astuple

from tarry.store.rows import Row, Values
from tarry.store.tx.loaded import NOT_LOADED
from tarry.store.tx.operations import Write


def add_differences(
    writes: list[Write],
    table: type[Row],
    before: dict[Any, Values | None],
    after: dict[Any, Row | None],
) -> None:
    """Also brings `before` up to date. A row that it lacks is new, or is deleted unseen."""
    if not before and all(after.values()):  # as for a log, which only grows
        rows = [*map(astuple, after.values())]  # type: ignore[arg-type]
        before.update(zip(after, rows))  # noqa: B905
        return writes.append(Write("insert", table, table.__struct_fields__, rows))
    inserted, deleted = [], []
    # Grouped by the columns that changed, since writing a column rewrites its indexes too.
    updated: dict[bytes, list[Values]] = {}
    for key, row in after.items():
        old = before.get(key, NOT_LOADED)
        new = before[key] = None if row is None else astuple(row)
        if new == old:
            continue
        if new is None:
            deleted.append(key if table.key_width > 1 else (key,))
        elif old is None or old is NOT_LOADED:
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
