"""A look and a checked write, each as one statement. A row's version is its `xmin`."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tarry.model import bounds
from tarry.model.clock import SECOND
from tarry.store import sql
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.postgres import sessions, statements
from tarry.store.postgres.clock import NOW, STARTED_AT, ServerClock, steady
from tarry.store.postgres.link import Connection
from tarry.store.postgres.statements import Form, as_columns, as_given, given, match_on, name_of
from tarry.store.postgres.uplink import Uplink
from tarry.store.rows import MailRow, Row, RunRow, TokenRow
from tarry.store.tx.operations import DUE, CheckedWrite, Load, Look, Seen, Version

# How far the server's clock may be from this one's once it has the locks, besides the way there.
_SLACK = SECOND // 10
_LoadForm = tuple[type[Row], str | None, bool]  # and whether it has a bound on bytes
_CheckForm = tuple[int, str, bool, bool, type[Row]]  # in the order of locks; are they there; many
_DUE = "due_unlocked"


async def look(connection: Connection, asked: Look, now: Callable[[], int]) -> Seen:
    loads = sorted(enumerate(asked.loads), key=lambda each: each[1].table.table)
    arguments: list[Any] = [asked.worker, bounds.MAIL_BESIDE_BYTES]
    for _, load in loads:
        arguments += _arguments(load, now)
    forms = tuple((each.table, each.column, each.at_most_bytes is not None) for _, each in loads)
    ((_, *found, runs, mail),) = await connection.fetch(looking(forms), *arguments)
    in_place = sorted(zip((place for place, _ in loads), found, strict=True))
    return Seen([rows for _, rows in in_place], {RunRow: runs, MailRow: mail})


def _arguments(load: Load, now: Callable[[], int]) -> list[Any]:
    if load.column == DUE:
        return [*map(load.as_search(now)[1][0].get, sql.queries("postgres")[_DUE].parameters)]
    is_wide = load.column is None and load.table.key_width > 1
    columns = zip(*load.keys, strict=True) if is_wide else [load.keys]
    arrays = as_columns(load.table, _matched(load.table, load.column), columns)
    return arrays if load.at_most_bytes is None else [*arrays, load.at_most_bytes]


@lru_cache(maxsize=256)
def looking(forms: tuple[_LoadForm, ...]) -> str:
    """Beside a token comes its live hook's run, and beside the worker's own run a small inbox."""
    parts, first = [], 3
    runs = mail = "SELECT WHERE false"
    for place, (table, column, is_bounded) in enumerate(forms):
        part, first = _due(first) if column == DUE else _loading(table, column, is_bounded, first)
        parts.append(f"l{place} AS ({part})")
        if (table, column) == (TokenRow, None):
            runs = (
                f"SELECT t.*, t.xmin FROM {name_of(RunRow)} AS t, "
                f"(SELECT DISTINCT run_id FROM l{place} WHERE live = 1) AS k WHERE t.id = k.run_id"
            )
        elif (table, column) == (RunRow, None):
            mail = (
                f"SELECT t.*, t.xmin FROM l{place} AS r, {name_of(MailRow)} AS t "
                "WHERE r.owner = $1 AND r.mail_bytes BETWEEN 1 AND $2 "
                "AND t.run_id = r.id AND t.seq >= r.mail_taken"
            )
    names = [*(f"l{place}" for place in range(len(forms))), "runs", "mail"]
    arrays = ", ".join(f"ARRAY(SELECT found FROM {name} AS found)" for name in names)
    return (
        f"WITH {', '.join(parts)}, runs AS ({runs}), mail AS ({mail}) "
        f"SELECT $1::text || $2::bigint, {arrays}"
    )


def _due(first: int) -> tuple[str, int]:
    text, names = sql.queries("postgres")[_DUE]
    shifted = re.sub(r"\$(\d+)", lambda number: f"${int(number[1]) + first - 1}", text)
    return shifted.rstrip(";"), first + len(names)


def _matched(table: type[Row], column: str | None) -> tuple[str, ...]:
    return table.__struct_fields__[: table.key_width] if column is None else (column,)


def _loading(table: type[Row], column: str | None, is_bounded: bool, first: int) -> tuple[str, int]:
    columns = _matched(table, column)
    fields, after = [f"t.{each}" for each in table.__struct_fields__], first + len(columns)
    if is_bounded:
        fields[-1] = f"CASE WHEN length({fields[-1]}) <= ${after}::bigint THEN {fields[-1]} END"
    source = f"{given(table, columns, True, first)}, {name_of(table)} AS t"
    return (
        f"SELECT {', '.join(fields)}, t.xmin FROM {source} WHERE {match_on(columns)}",
        after + is_bounded,
    )


async def write(
    connection: Connection, asked: CheckedWrite, clock: ServerClock, uplink: Uplink, *, pooled: bool
) -> Version | None:
    writes = sorted(asked.writes, key=statements.WRITING_ORDER)
    if (size := statements.size_of(writes)) >= statements.STATEMENT_BYTES:
        return None
    checks: list[tuple[_CheckForm, Any]] = []
    for table, versions in asked.versions.items():
        there, absent = [], []
        for key, version in versions.items():
            row = key if table.key_width > 1 else (key,)
            absent.append(row) if version is None else there.append((*row, version))
        for is_there, rows in (True, there), (False, absent):
            if rows:
                form = table.lock_rank, table.table, is_there, len(rows) > 1, table
                checks.append((form, as_given(table, _checked_columns(table, is_there), rows)))
    checks.sort(key=lambda each: each[0][:3])
    slack, now = _SLACK + 2 * clock.round_trip, clock.now()
    latest = now + slack + round(uplink.seconds_for(size) * SECOND)
    arguments = [now - slack, min(latest, asked.good_until - 1), clock.server_started_at]
    for _, values in checks:
        arguments += values
    forms = statements.forms_of(writes, arguments)
    statement = checking(tuple([form for form, _ in checks]), forms, pooled, asked.waits_for_runs)
    asked_at = steady()
    ((version, server, started_at),) = await uplink.write(connection, statement, arguments, size)
    clock.note(asked_at, server, started_at)
    return version  # type: ignore[no-any-return]


def _checked_columns(table: type[Row], is_there: bool) -> tuple[str, ...]:
    key = table.__struct_fields__[: table.key_width]
    return (*key, "version") if is_there else key


@lru_cache(maxsize=256)
def checking(
    checks: tuple[_CheckForm, ...], writes: tuple[Form, ...], pooled: bool, waits_for_runs: bool
) -> str:
    """A CASE takes the locks in order, and every write waits for its verdict.

    A row that is written while the statement waits for it has another version, so the statement
    never goes on with a view of the rows that is older than its locks.
    """
    failures, first = [f"{STARTED_AT} <> $3"], 4
    if pooled:  # it has no session of its own to keep a setting in
        failures.append(
            f"set_config('lock_timeout', '{round(PATIENCE_SECONDS * 1000)}', true) = ''"
        )
        failures.append(f"{sessions.DURABLY} = ''")
    for _, _, is_there, many, table in checks:
        key = table.__struct_fields__[: table.key_width]
        columns = _checked_columns(table, is_there)
        source = f"{given(table, columns, many, first)}, {name_of(table)} AS t"
        rows = f"SELECT FROM {source} WHERE {match_on(key)}"
        lock = f"FOR UPDATE OF t{' SKIP LOCKED' if table is RunRow and not waits_for_runs else ''}"
        if not is_there:
            failures.append(f"EXISTS ({rows})")
        elif many:
            order = ", ".join(f"t.{column}" for column in key)
            locked = f"{rows} AND t.xmin = v.version ORDER BY {order} {lock}"
            count = f"json_array_length(${first})"
            failures.append(f"(SELECT count(*) FROM ({locked}) AS same) < {count}")
        else:
            failures.append(f"NOT EXISTS ({rows} AND t.xmin = v.version {lock})")
        first += len(columns)
    failures.append(f"{NOW} NOT BETWEEN $1::bigint AND $2::bigint")
    verdict = "".join(f" WHEN {failure} THEN NULL" for failure in failures)
    parts = statements.write_parts(writes, first, "(SELECT version FROM checked) IS NOT NULL")
    return (
        "WITH checked AS MATERIALIZED "
        f"(SELECT CASE{verdict} ELSE txid_current() % {2**32} END AS version)"
        f"{''.join(f', w{place} AS ({part})' for place, part in enumerate(parts))} "
        f"SELECT version, {NOW}, {STARTED_AT} FROM checked"
    )
