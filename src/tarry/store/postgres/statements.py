"""A transaction's loads and writes as PostgreSQL statements."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from operator import attrgetter, call, itemgetter
from typing import Any, get_args, get_type_hints

import asyncpg
from msgspec import json
from msgspec.structs import replace

from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.postgres.link import Connection
from tarry.store.postgres.uplink import Uplink
from tarry.store.rows import UNLOCKED, Row, Values
from tarry.store.tx.operations import SEARCHES, Load, Write
from tarry.store.tx.transaction import Outcome, Transaction

STATEMENT_BYTES = 2**28  # a message to the server holds at most 1 GiB
_ROW_BYTES = 64  # of the other columns, roughly
# Classes of SQLSTATE: the connection, a read-only or aborted transaction, login, a missing
# database, a rollback, a lock, a shutdown or cancel, and the server's own faults.
_NOT_REFUSALS = ("08", "25", "28", "3D", "40", "55P03", "57", "58")
# Two writers that add the same new rows must meet them in the same order.
WRITING_ORDER = attrgetter("table.lock_rank", "table.table", "verb", "columns")
# A write without its rows, and whether there are several.
Form = tuple[str, type[Row], tuple[str, ...], bool]


async def transact(connection: Connection, work: Transaction, uplink: Uplink) -> Outcome:
    attempt = work.attempt({})
    try:
        asked = next(attempt)
        while True:
            if isinstance(asked, Load):
                asked = attempt.send(await _load(connection, asked, work.now))
            else:
                await _write(connection, asked, uplink)
                asked = next(attempt)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def is_refusal(error: asyncpg.PostgresError) -> bool:
    """Whether the error is about what was sent, and not about the session or the server."""
    return not str(getattr(error, "sqlstate", "")).startswith(_NOT_REFUSALS)


async def _write(connection: Connection, writes: list[Write], uplink: Uplink) -> None:
    for group, size in _in_statements(sorted(writes, key=WRITING_ORDER)):
        arguments: list[Any] = []
        await uplink.write(connection, _writing(forms_of(group, arguments)), arguments, size)


def forms_of(writes: list[Write], arguments: list[Any]) -> tuple[Form, ...]:
    """Also adds their arguments."""
    forms = []
    for write in writes:
        table, rows = write.table, write.rows
        forms.append((write.verb, table, write.columns, is_many := len(rows) > 1))
        if is_many and write.verb == "insert" and table.lock_rank != UNLOCKED:
            rows = sorted(rows, key=itemgetter(*range(table.key_width)))
        arguments += as_given(table, write.columns, rows)
    return tuple(forms)


def _in_statements(writes: list[Write]) -> list[tuple[list[Write], int]]:
    """With their sizes. All go in one round trip, unless that would be too large."""
    if (size := size_of(writes)) < STATEMENT_BYTES:
        return [(writes, size)] if writes else []
    singles = [[replace(write, rows=[row])] for write in writes for row in write.rows]
    return [(single, size_of(single)) for single in singles]


def size_of(writes: list[Write]) -> int:
    places = [write.table.large_column if write.verb == "insert" else -1 for write in writes]
    values = [row[place] for write, place in zip(writes, places, strict=True) for row in write.rows]
    return sum([len(value) for value in values if type(value) is bytes]) + _ROW_BYTES * len(values)


async def read(
    connection: Connection, query: str, parameters: dict[str, Any], format: int = FORMAT
) -> list[Values]:
    text, names = sql.queries("postgres", format)[query]
    return list(map(tuple, await connection.fetch(text, *(parameters[name] for name in names))))


async def read_each(
    connection: Connection, query: str, each: list[dict[str, Any]], format: int
) -> list[list[Values]]:
    """In one round trip."""
    if len(each) == 1:
        return [await read(connection, query, each[0], format)]
    text, names = sql.queries("postgres", format)[query]
    numbered = f"SELECT q.*, ${len(names) + 1}::int FROM ({text.rstrip(';')}) AS q"
    given = [[*map(one.__getitem__, names), number] for number, one in enumerate(each)]
    found: list[list[Values]] = [[] for _ in each]
    for row in await connection.fetchmany(numbered, given):
        found[row[-1]].append(row[:-1])
    return found


async def _load(connection: Connection, load: Load, now: Callable[[], int]) -> list[Values]:
    table, column, keys = load.table, load.column, load.keys
    if column in SEARCHES:
        found = await read_each(connection, *load.as_search(now), FORMAT)
        return [row for rows in found for row in rows]
    columns = table.__struct_fields__[: table.key_width] if column is None else (column,)
    rows = keys if len(columns) > 1 else [(key,) for key in keys]
    arguments = as_given(table, columns, rows)
    if load.at_most_bytes is None:
        text = loading(table, columns, len(rows) > 1, load.in_order)
    else:
        text, arguments = measuring(table, len(rows) > 1), (*arguments, load.at_most_bytes)
    return list(map(tuple, await connection.fetch(text, *arguments)))


@cache
def _types(table: type[Row]) -> dict[str, str]:
    def sql_type(hint: Any) -> str:
        kinds = (hint, *get_args(hint))
        return "bigint" if int in kinds else "bytea" if bytes in kinds else "text"

    types = {name: sql_type(hint) for name, hint in get_type_hints(table).items()}
    return types | {"version": "xid"}


def given(table: type[Row], columns: tuple[str, ...], many: bool, first: int) -> str:
    """The parameters from number `first` on, as a table named v."""
    kinds = enumerate(map(_types(table).__getitem__, columns), first)
    if many:
        source = f"ROWS FROM ({', '.join(_COLUMNS[kind][0].format(n) for n, kind in kinds)})"
    else:
        source = f"(SELECT {', '.join(f'${n}::{kind}' for n, kind in kinds)})"
    return f"{source} AS v ({', '.join(columns)})"


def as_given(table: type[Row], columns: tuple[str, ...], rows: Sequence[Values]) -> Sequence[Any]:
    """The arguments for `given`."""
    return rows[0] if len(rows) == 1 else as_columns(table, columns, zip(*rows, strict=True))


def as_columns(table: type[Row], names: tuple[str, ...], columns: Iterable[Any]) -> list[Any]:
    return [*map(call, _packers(table, names), columns)]


@cache
def _packers(table: type[Row], columns: tuple[str, ...]) -> list[Callable[[Values], Any]]:
    return [_COLUMNS[_types(table)[column]][1] for column in columns]


def _as_json(values: Values) -> str:
    try:
        return json.encode(values).decode()
    except UnicodeError as error:
        raise asyncpg.DataError(f"invalid text: {error}") from None


def _as_numbers(values: Values) -> str:
    return f"{{{_as_json(values)[1:-1]}}}"


# How a column of many rows is sent. asyncpg spends more on an array's item than the server on text.
_COLUMNS: dict[str, tuple[str, Callable[[Values], Any]]] = {
    "bigint": ("unnest(${}::text::bigint[])", _as_numbers),
    "xid": ("unnest(${}::text::xid[])", _as_numbers),
    "text": ("json_array_elements_text(${}::json)", _as_json),
    "bytea": ("unnest(${}::bytea[])", tuple),
}


def match_on(columns: tuple[str, ...]) -> str:
    return " AND ".join(f"t.{column} = v.{column}" for column in columns)


def name_of(table: type[Row]) -> str:
    return f"tarry.{sql.table_name(table.table)}"


def _matching(table: type[Row], columns: tuple[str, ...], many: bool) -> str:
    return f"FROM {given(table, columns, many, 1)}, {name_of(table)} AS t WHERE {match_on(columns)}"


@cache
def measuring(table: type[Row], many: bool) -> str:
    """Loads by key. The last parameter is the most bytes to return of the last column."""
    *others, last = (f"t.{column}" for column in table.__struct_fields__)
    size, key = f"length({last})", table.__struct_fields__[: table.key_width]
    measured = f"CASE WHEN {size} <= ${len(key) + 1}::bigint THEN {last} END, {size}"
    return f"SELECT {', '.join(others)}, {measured} {_matching(table, key, many)}"


@cache
def loading(table: type[Row], columns: tuple[str, ...], many: bool, in_order: bool) -> str:
    fields = ", ".join(f"t.{column}" for column in table.__struct_fields__)
    text = f"SELECT {fields} {_matching(table, columns, many)}"
    if table.lock_rank == UNLOCKED:
        return text
    key = ", ".join(f"t.{column}" for column in table.__struct_fields__[: table.key_width])
    return f"{text} ORDER BY {key} FOR UPDATE OF t{'' if in_order else ' NOWAIT'}"


@lru_cache(maxsize=256)
def _writing(forms: tuple[Form, ...]) -> str:
    parts = write_parts(forms, 1)
    earlier = ", ".join(f"w{place} AS ({part})" for place, part in enumerate(parts[:-1]))
    return f"WITH {earlier} {parts[-1]}" if earlier else parts[-1]


def write_parts(forms: tuple[Form, ...], first: int, provided: str = "true") -> list[str]:
    parts = []
    for verb, table, columns, many in forms:
        name, rows, width = name_of(table), given(table, columns, many, first), table.key_width
        first += len(columns)
        if verb == "insert":
            parts.append(f"INSERT INTO {name} SELECT * FROM {rows} WHERE {provided}")
        elif verb == "delete":
            match = f"{provided} AND {match_on(columns)}"
            parts.append(f"DELETE FROM {name} AS t USING {rows} WHERE {match}")
        else:
            changes = ", ".join(f"{column} = v.{column}" for column in columns[width:])
            match = f"{provided} AND {match_on(columns[:width])}"
            parts.append(f"UPDATE {name} AS t SET {changes} FROM {rows} WHERE {match}")
    return parts
