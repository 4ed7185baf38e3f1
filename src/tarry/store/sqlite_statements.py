"""A transaction's loads and writes as SQLite statements."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any

from tarry.store import sql
from tarry.store.rows import Row
from tarry.store.snapshot import Values
from tarry.store.transaction import Load, Outcome, Transaction

_MOST_ROWS = 128


def transact(connection: sqlite3.Connection, work: Transaction, now: Callable[[], int]) -> Outcome:
    connection.execute("BEGIN IMMEDIATE")
    try:
        attempt = work.attempt()
        try:
            load = next(attempt)
            while True:
                load = attempt.send(_load(connection, load, now))
        except StopIteration as finished:
            outcome: Outcome = finished.value
        for verb, table, columns, rows in outcome.writes:
            for count, values in _in_groups(rows):
                connection.execute(_statement(verb, table, columns, count), values)
        connection.execute("COMMIT")
    except BaseException:
        connection.rollback()
        raise
    return outcome


def read(connection: sqlite3.Connection, query: str, parameters: dict[str, Any]) -> list[Values]:
    text, names = sql.queries("sqlite")[query]
    return connection.execute(text, [parameters[name] for name in names]).fetchall()


def _load(connection: sqlite3.Connection, load: Load, now: Callable[[], int]) -> list[Values]:
    table, column, keys, _ = load
    if column == "due":
        ((workflows, limit),) = keys
        due = {"workflows": json.dumps(workflows), "limit": limit, "now": now()}
        return read(connection, "due", due)
    columns = table.__struct_fields__[: table.key_width] if column is None else (column,)
    rows: list[Values] = []
    for count, values in _in_groups(keys if len(columns) > 1 else [(key,) for key in keys]):
        rows += connection.execute(_statement("select", table, columns, count), values)
    return rows


def _in_groups(rows: list[Values]) -> Iterator[tuple[int, Values]]:
    """Many rows to a statement, since each statement gives up the GIL and must win it back.

    The counts are powers of two, so that few statements need preparing.
    """
    first = 0
    while left := len(rows) - first:
        count = min(1 << (left.bit_length() - 1), _MOST_ROWS)
        yield count, rows[first] if count == 1 else tuple(chain(*rows[first : first + count]))
        first += count


@cache
def _statement(verb: str, table: type[Row], columns: tuple[str, ...], count: int) -> str:
    name = table.table
    values = "VALUES " + ",".join([f"({','.join('?' * len(columns))})"] * count)
    if verb == "insert":
        return f"INSERT INTO {name} {values}"
    source = "?{}" if count == 1 else "v.column{}"
    pairs = [f"{column} = {source.format(place)}" for place, column in enumerate(columns, 1)]
    width = table.key_width if verb == "update" else len(columns)
    match = " AND ".join(f"{name}.{pair}" for pair in pairs[:width])
    joined = name if count == 1 else f"({values}) AS v CROSS JOIN {name}"
    if verb == "select":
        return f"SELECT {name}.* FROM {joined} WHERE {match}"
    if verb == "update":
        given = "" if count == 1 else f"FROM ({values}) AS v"
        return f"UPDATE {name} SET {', '.join(pairs[width:])} {given} WHERE {match}"
    if count > 1:
        listed = ", ".join(f"column{place}" for place in range(1, width + 1))
        match = f"({', '.join(columns)}) IN (SELECT {listed} FROM ({values}))"
    return f"DELETE FROM {name} WHERE {match}"
