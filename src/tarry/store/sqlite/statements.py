"""A transaction's loads and writes as SQLite statements."""

import sqlite3
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import iadd
from typing import Any, get_type_hints

from tarry.model import bounds
from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.rows import CharterRow, Row, RunRow, TokenRow, Values, WorkerRow
from tarry.store.tx.loaded import Known
from tarry.store.tx.operations import SEARCHES, Load, Write
from tarry.store.tx.transaction import Outcome, Transaction

# sqlite3 looks for an adapter for each value of these types, and is slow to find that it has none.
# These leave the value as it is.
sqlite3.adapters.setdefault((bytes, sqlite3.PrepareProtocol), bytes.__bytes__)
sqlite3.adapters.setdefault((type(None), sqlite3.PrepareProtocol), {None: None}.get)
_CACHED = (RunRow, TokenRow, WorkerRow, CharterRow)


class RowCache:
    """The hot rows as one connection last left them, good until another connection commits."""

    def __init__(self) -> None:
        self._known: Known = {table: {} for table in _CACHED}
        self._as_of: object = None

    def current(self, as_of: object) -> Known:
        known = self._known
        if as_of != self._as_of or len(known[RunRow]) + len(known[TokenRow]) > bounds.CACHED_ROWS:
            self._as_of, self._known = as_of, {table: {} for table in _CACHED}
        return self._known

    def forget(self) -> None:
        self._as_of = None


def transact(
    connection: sqlite3.Connection,
    work: Transaction,
    now: Callable[[], int],
    cached: RowCache,
) -> Outcome:
    execute = connection.cursor().execute  # one cursor for all, as each costs a little to make
    execute("BEGIN IMMEDIATE")
    try:
        attempt = work.attempt(cached.current((connection, *execute("PRAGMA data_version"))))
        try:
            asked = next(attempt)
            while True:
                if isinstance(asked, Load):
                    asked = attempt.send(_load(connection, asked, now))
                else:
                    _write(execute, asked)
                    asked = next(attempt)
        except StopIteration as finished:
            outcome: Outcome = finished.value
        execute("COMMIT")
    except BaseException:
        cached.forget()
        connection.rollback()
        raise
    return outcome


def read(
    connection: sqlite3.Connection, query: str, parameters: dict[str, Any], format: int = FORMAT
) -> list[Values]:
    text, names = sql.queries("sqlite", format)[query]
    return connection.execute(text, [parameters[name] for name in names]).fetchall()


def _load(connection: sqlite3.Connection, load: Load, now: Callable[[], int]) -> list[Values]:
    table, column, keys = load.table, load.column, load.keys
    if column in SEARCHES:
        query, each = load.as_search(now)
        return [row for parameters in each for row in read(connection, query, parameters)]
    columns = table.__struct_fields__[: table.key_width] if column is None else (column,)
    verb, more = (
        ("select", ()) if load.at_most_bytes is None else ("measure", (load.at_most_bytes,))
    )
    rows: list[Values] = []
    for count, values in _in_groups(keys if len(columns) > 1 else [(key,) for key in keys]):
        rows += connection.execute(_statement(verb, table, columns, count), (*more, *values))
    return rows


def _write(execute: Callable[..., object], writes: list[Write]) -> None:
    for write in writes:
        if len(write.rows) == 1:
            execute(_statement(write.verb, write.table, write.columns, 1), *write.rows)
            continue
        for count, values in _in_groups(write.rows):
            execute(_statement(write.verb, write.table, write.columns, count), values)


def _in_groups(rows: list[Values]) -> list[tuple[int, Sequence[Any]]]:
    """Many rows to a statement, since each statement gives up the GIL and must win it back.

    The counts are powers of two, so that few statements need preparing.
    """
    groups: list[tuple[int, Sequence[Any]]] = []
    first = 0
    while left := len(rows) - first:
        count = min(1 << (left.bit_length() - 1), bounds.STATEMENT_ROWS)
        groups.append((count, reduce(iadd, rows[first : first + count], [])))
        first += count
    return groups


@cache
def _statement(verb: str, table: type[Row], columns: tuple[str, ...], count: int) -> str:
    name = sql.table_name(table.table)
    values = "VALUES " + ",".join([f"({','.join('?' * len(columns))})"] * count)
    # OR ROLLBACK spares SQLite a journal for undoing just the one statement.
    if verb == "insert":
        return f"INSERT OR ROLLBACK INTO {name} {values}"
    # To measure, the first parameter is the most bytes to return.
    source, first = ("?{}", 1 + (verb == "measure")) if count == 1 else ("v.column{}", 1)
    pairs = [f"{column} = {source.format(place)}" for place, column in enumerate(columns, first)]
    width = table.key_width if verb == "update" else len(columns)
    match = " AND ".join(f"{name}.{pair}" for pair in pairs[:width])
    joined = name if count == 1 else f"({values}) AS v CROSS JOIN {name}"
    if verb == "select":
        return f"SELECT {', '.join(table.__struct_fields__)} FROM {joined} WHERE {match}"
    if verb == "measure":
        *others, last = table.__struct_fields__
        measured = f"CASE WHEN length({last}) <= ?1 THEN {last} END, length({last})"
        return f"SELECT {', '.join(others)}, {measured} FROM {joined} WHERE {match}"
    if verb == "update":
        given = "" if count == 1 else f"FROM ({values}) AS v"
        return f"UPDATE OR ROLLBACK {name} SET {', '.join(pairs[width:])} {given} WHERE {match}"
    if count > 1:
        # Without a cast on each, older SQLite uses the index only up to the first integer column.
        hints = get_type_hints(table)
        listed = ", ".join(
            f"CAST(column{place} AS {'BIGINT' if hints[column] is int else 'TEXT'})"
            for place, column in enumerate(columns, 1)
        )
        match = f"({', '.join(columns)}) IN (SELECT {listed} FROM ({values}))"
    return f"DELETE FROM {name} WHERE {match}"
