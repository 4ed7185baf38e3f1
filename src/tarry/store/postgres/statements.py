"""A transaction's loads and writes as PostgreSQL statements."""

import json
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, get_args, get_type_hints

from msgspec.structs import replace

from tarry.store import sql
from tarry.store.postgres.link import Connection
from tarry.store.rows import UNLOCKED, Row
from tarry.store.tx.snapshot import Values, Write
from tarry.store.tx.transaction import Load, Outcome, Transaction

_STATEMENT_BYTES = 2**28  # a message to the server holds at most 1 GiB
# A write without its rows, and whether there are several.
_Form = tuple[str, type[Row], tuple[str, ...], bool]


async def transact(connection: Connection, work: Transaction, now: Callable[[], int]) -> Outcome:
    attempt = work.attempt({})
    try:
        load = next(attempt)
        while True:
            load = attempt.send(await _load(connection, load, now))
    except StopIteration as finished:
        outcome: Outcome = finished.value
    # Two writers that add the same new rows must meet them in the same order.
    writes = sorted(
        outcome.writes, key=lambda w: (w.table.lock_rank, w.table.table, w.verb, w.columns)
    )
    for group in _in_statements(writes):
        forms = tuple((w.verb, w.table, w.columns, len(w.rows) > 1) for w in group)
        await connection.execute(_writing(forms), *(a for write in group for a in _arrays(write)))
    return outcome


def _in_statements(writes: list[Write]) -> list[list[Write]]:
    """All in one round trip, unless that would be too large."""
    if sum(_weight(write) for write in writes) < _STATEMENT_BYTES:
        return [writes] if writes else []
    return [[replace(write, rows=[row])] for write in writes for row in write.rows]


def _weight(write: Write) -> int:
    return sum(len(row[-1]) for row in write.rows if type(row[-1]) is bytes)


def _arrays(write: Write) -> Values:
    if len(write.rows) == 1:
        return write.rows[0]
    rows = write.rows
    if write.verb == "insert" and write.table.lock_rank != UNLOCKED:
        rows = sorted(rows, key=write.table.key_of)
    return tuple(zip(*rows, strict=True))


async def read(connection: Connection, query: str, parameters: dict[str, Any]) -> list[Values]:
    text, names = sql.queries("postgres")[query]
    return list(map(tuple, await connection.fetch(text, *(parameters[name] for name in names))))


async def _load(connection: Connection, load: Load, now: Callable[[], int]) -> list[Values]:
    table, column, keys, in_order = load
    if column == "due":
        ((workflows, limit),) = keys
        due = {"workflows": json.dumps(workflows), "limit": limit, "now": now()}
        return await read(connection, "due", due)
    columns = table.__struct_fields__[: table.key_width] if column is None else (column,)
    rows = keys if len(columns) > 1 else [(key,) for key in keys]
    text = loading(table, columns, len(rows) > 1, in_order)
    arguments = rows[0] if len(rows) == 1 else zip(*rows, strict=True)
    return list(map(tuple, await connection.fetch(text, *arguments)))


@cache
def _types(table: type[Row]) -> dict[str, str]:
    def sql_type(hint: Any) -> str:
        kinds = (hint, *get_args(hint))
        return "bigint" if int in kinds else "bytea" if bytes in kinds else "text"

    return {name: sql_type(hint) for name, hint in get_type_hints(table).items()}


def _given(table: type[Row], columns: tuple[str, ...], many: bool, first: int) -> str:
    """The parameters from number `first` on, as a table named v."""
    casts = ", ".join(
        f"${number}::{_types(table)[column]}{'[]' if many else ''}"
        for number, column in enumerate(columns, first)
    )
    return f"{'unnest(' if many else '(SELECT '}{casts}) AS v ({', '.join(columns)})"


def _match(columns: tuple[str, ...]) -> str:
    return " AND ".join(f"t.{column} = v.{column}" for column in columns)


@cache
def loading(table: type[Row], columns: tuple[str, ...], many: bool, in_order: bool) -> str:
    given = _given(table, columns, many, 1)
    text = f"SELECT t.* FROM {given}, tarry.{table.table} AS t WHERE {_match(columns)}"
    if table.lock_rank == UNLOCKED:
        return text
    key = ", ".join(f"t.{column}" for column in table.__struct_fields__[: table.key_width])
    return f"{text} ORDER BY {key} FOR UPDATE OF t{'' if in_order else ' NOWAIT'}"


@lru_cache(maxsize=256)
def _writing(forms: tuple[_Form, ...]) -> str:
    parts, first = [], 1
    for verb, table, columns, many in forms:
        name, given, width = (
            f"tarry.{table.table}",
            _given(table, columns, many, first),
            table.key_width,
        )
        first += len(columns)
        if verb == "insert":
            parts.append(f"INSERT INTO {name} SELECT * FROM {given}")
        elif verb == "delete":
            parts.append(f"DELETE FROM {name} AS t USING {given} WHERE {_match(columns)}")
        else:
            changes = ", ".join(f"{column} = v.{column}" for column in columns[width:])
            match = _match(columns[:width])
            parts.append(f"UPDATE {name} AS t SET {changes} FROM {given} WHERE {match}")
    earlier = ", ".join(f"w{place} AS ({part})" for place, part in enumerate(parts[:-1]))
    return f"WITH {earlier} {parts[-1]}" if earlier else parts[-1]
