"""No statement reads more of a table as the table grows."""

import json
import re
import sqlite3
from contextlib import closing
from itertools import product

import asyncpg

import tarry
from tarry.store import rows, sql
from tarry.store.postgres import checked, sessions
from tarry.store.postgres import statements as postgres_statements
from tarry.store.sqlite import statements as sqlite_statements
from tests.support.databases import TABLES, path_of

READS_A_SMALL_TABLE = {"workers", "leased_workers", "signatures"}
# Where the rules find or erase rows by a column that is not the whole key.
BY_COLUMN = [
    (rows.RunRow, "owner"),
    (rows.RunRow, "parent"),
    *((table, "run_id") for table in (rows.TokenRow, rows.LogRow, rows.PastHookRow)),
    *((table, "run_id") for table in (rows.RunResumeRow, rows.WatcherRow)),
    *((table, "run_id") for table in (rows.StreamRow, rows.StreamWriteRow, rows.ChunkRow)),
    *((table, "run_id") for table in (rows.PieceRow, rows.PastLogRow)),
    (rows.WatcherRow, "waiter"),
    *((rows.WorkRow, column) for column in ("run_id", "line", "worker")),
    (rows.LimitRow, "name"),
]
INDEX_OF = {
    "due": "runs_due",
    "due_unlocked": "runs_due",
    "next_due": "runs_due",
    **dict.fromkeys(("ends_of_runs", "hops_of_runs"), "runs_in_line"),
    **dict.fromkeys(("ends_of_work", "hops_of_work", "routes_with_work"), "work_in_line"),
    **dict.fromkeys(("limits_ready", "next_ready"), "limits_ready"),
    **dict.fromkeys(("schedules_due", "next_ticks"), "schedules_due"),
    "alerted": "runs_owned",
    "owned": "runs_owned",
    "expired_held": "held_expiry",
    **dict.fromkeys(("runs_listed", "runs_listed_with_attribute", "listed_floor"), "runs_listed"),
    **dict.fromkeys(("last_to_fail", "count_failed_since"), "runs_failed"),
    "backlog_in_manner": "work_by_manner",
    "workflows_with_status": "runs_listed",
}


def generated_forms():
    """Each (verb, table, columns, the columns that pick the rows)."""
    for table in TABLES:
        fields = table.__struct_fields__
        key = fields[: table.key_width]
        yield from [("select", table, key, key), ("delete", table, key, key)]
        if table.holds_events:
            yield "measure", table, key, key
        if fields != key:
            yield "update", table, fields, key
    for table, column in BY_COLUMN:
        yield from [(verb, table, (column,), (column,)) for verb in ("select", "delete")]


def statements(dialect):
    """Each (name, text, what the index's use must mention)."""
    for name, query in sql.queries(dialect).items():
        if name not in READS_A_SMALL_TABLE and not name.startswith("last_of_"):  # one row
            yield name, query.text, [INDEX_OF[name]] if name in INDEX_OF else []
    for verb, table, columns, picking in generated_forms():
        for count in (1, 2, 128) if dialect == "sqlite" else (1, 2):
            if dialect == "sqlite":
                text = sqlite_statements._statement(verb, table, columns, count)
            elif verb == "measure":
                text = postgres_statements.measuring(table, count > 1)
            elif verb == "select":
                text = postgres_statements.loading(table, columns, count > 1, True)
            else:
                text = postgres_statements._writing(((verb, table, columns, count > 1),))
            yield f"{verb} {count} of {table.table} by {picking}", text, picking
    for table in TABLES if dialect == "postgres" else ():
        key = table.__struct_fields__[: table.key_width]
        yield f"look at {table.table}", checked.looking(((table, None, table.holds_events),)), key
        for is_there, many in product((False, True), repeat=2):
            text = checked.checking(((0, "", is_there, many, table),), (), False, True)
            yield f"check of {table.table} {is_there} {many}", text, key


def sqlite_plan(connection, text):
    numbered = [int(number) for number in re.findall(r"\?(\d+)", text)]
    parameters = [None] * (max(numbered, default=0) + text.count("?") - len(numbered))
    steps = [row[3] for row in connection.execute(f"EXPLAIN QUERY PLAN {text}", parameters)]
    made = {step.split()[1] for step in steps if step.startswith(("CO-ROUTINE", "MATERIALIZE"))}
    searches, scans = [], []
    for step in steps:
        if not step.startswith(("SCAN", "SEARCH")) or step.split()[1] in made:
            continue
        if not re.search("VIRTUAL TABLE|CONSTANT ROW|VALUES CLAUSE", step):
            is_bounded = step.startswith("SEARCH") and "AUTOMATIC" not in step
            (searches if is_bounded else scans).append(step)
    return searches, scans


async def postgres_plan(connection, text):
    count = max(map(int, re.findall(r"\$(\d+)", text)), default=0)
    arguments = f"({', '.join(['NULL'] * count)})" if count else ""
    await connection.execute(f"PREPARE planned AS {text}")
    plan = await connection.fetchval(f"EXPLAIN (FORMAT JSON) EXECUTE planned{arguments}")
    await connection.execute("DEALLOCATE planned")
    nodes, searches, scans = [json.loads(plan)[0]["Plan"]], [], []
    for node in nodes:
        nodes += node.get("Plans", [])
        if "Scan" in node["Node Type"] and "Relation Name" in node:
            index, condition = node.get("Index Name", ""), node.get("Index Cond", "")
            leading = await connection.fetchval(
                "SELECT pg_get_indexdef(to_regclass('tarry.' || $1), 1, true)", index or "none"
            )
            is_bounded = leading and re.search(rf"\({leading}[ ,]", condition)
            (searches if is_bounded else scans).append(f"{node['Node Type']} {index} {condition}")
    return searches, scans


def is_indexed(plan, mentions):
    searches, scans = plan
    return not scans and any(all(word in search for word in mentions) for search in searches)


UNINDEXED = f"SELECT * FROM tarry.{sql.table_name('runs')} WHERE created_at = 1"


async def test_sqlite_uses_an_index_for_every_statement(sqlite_store):
    async with tarry.connect(sqlite_store):
        pass
    with closing(sqlite3.connect(path_of(sqlite_store))) as connection:
        assert not is_indexed(sqlite_plan(connection, UNINDEXED.replace("tarry.", "")), [])
        slow = {
            name: plan
            for name, text, mentions in statements("sqlite")
            if not is_indexed(plan := sqlite_plan(connection, text), mentions)
        }
    assert slow == {}


async def test_postgres_uses_an_index_for_every_statement(blank_postgres):
    async with tarry.connect(blank_postgres):
        pass
    connection = await asyncpg.connect(blank_postgres, statement_cache_size=0)
    try:
        await connection.execute(sessions.FOR_THE_SESSION)
        assert not is_indexed(await postgres_plan(connection, UNINDEXED), [])
        slow = {
            name: plan
            for name, text, mentions in statements("postgres")
            if not is_indexed(plan := await postgres_plan(connection, text), mentions)
        }
    finally:
        await connection.close()
    assert slow == {}
