"""Fills a store with many runs and one very long run, and times what an operator asks of it.

python benchmarks/large_store.py STORE [--runs 1000000] [--events 100000] [--no-fill]

A few real runs are made first, and the rest are copies of their rows. The copies can be resumed
and replayed: `tarry check benchmarks/large_store.py:wf --store STORE`.
"""

import argparse
import asyncio
import logging
import random
import sqlite3
import statistics
import time
from collections import defaultdict
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial

import httpx
from click.testing import CliRunner
from msgspec.structs import astuple

import tarry
from tarry.cli import main as command_line
from tarry.codec import wire
from tarry.model import events, ids
from tarry.model.clock import SECOND
from tarry.store import reading, rows, sql
from tarry.web import ui

MARK = "#" * 26  # stands for a copy's own order number, and is as long as a run id
CHUNK = 20_000
APART = SECOND  # between two copies' creation times
TARGET_MS = 100
# Workflow, how it ends, its team, and its share of the copies.
MIX = [
    ("order", "completed", "red", 500),
    ("order", "waiting", "red", 150),
    ("order", "failed", "blue", 10),
    ("refund", "completed", "blue", 230),
    ("refund", "waiting", "blue", 100),
    ("refund", "cancelled", "red", 7),
    ("refund", "completed", "green", 3),
]

wf = tarry.Workflows()


@dataclass
class Decision(tarry.BaseHook):
    approved: bool


@wf.step
async def record(number: int) -> int:
    return number


async def decide(number: str) -> None:
    await record(1)
    async with Decision.wait(token=f"order:{number}") as hook, asyncio.timeout(365 * 86400):
        if not (await hook).approved:
            raise ValueError("declined")


wf.workflow(name="order")(decide)
wf.workflow(name="refund")(decide)


@wf.workflow
async def marathon(steps: int) -> None:
    for number in range(steps):
        await record(number)
    await tarry.sleep("365d")


class Sqlite:
    def __init__(self, connection):
        self.connection = connection

    async def execute(self, statement):
        with self.connection:
            return self.connection.execute(sql.in_dialect(statement, "sqlite")).fetchall()

    async def insert(self, table, records):
        marks = ",".join("?" * len(table.__struct_fields__))
        with self.connection:
            self.connection.executemany(
                f"INSERT INTO {sql.table_name(table.table)} VALUES ({marks})", records
            )


class Postgres:
    def __init__(self, connection):
        self.connection = connection

    async def execute(self, statement):
        return [
            tuple(row) for row in await self.connection.fetch(sql.in_dialect(statement, "postgres"))
        ]

    async def insert(self, table, records):
        await self.connection.copy_records_to_table(
            sql.table_name(table.table), schema_name="tarry", records=records
        )


@asynccontextmanager
async def database(store):
    if store.startswith("postgres"):
        import asyncpg

        connection = await asyncpg.connect(store)
        try:
            yield Postgres(connection)
            await connection.execute("VACUUM ANALYZE")  # as autovacuum would have, along the way
        finally:
            await connection.close()
    else:
        with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as connection:
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -500000")
            yield Sqlite(connection)


async def make_original(store, db, workflow, ending, team):
    """A real run's id and its rows by table, which are then taken out of the store."""
    async with tarry.Worker(wf, store):
        labels = {"order": MARK, "team": team}
        flow = wf.workflows[workflow].with_options(key=MARK, attributes=labels)
        run = await tarry.start(flow, MARK)
        hook = await tarry.get_hook_by_token(f"order:{MARK}", wait=60)
        if ending == "cancelled":
            await run.cancel()
        elif ending != "waiting":
            await Decision(ending == "completed").resume(hook)
        if ending != "waiting":
            with suppress(tarry.WorkflowRunFailedError, tarry.RunCancelledError):
                await run.return_value()
        log = await run.events()
    found = {}
    for table in rows.Row.__subclasses__():
        column = "id" if table is rows.RunRow else "run_id"
        if column in table.__struct_fields__:
            where = f"FROM tarry.{table.table} WHERE {column} = '{run.run_id}'"
            found[table] = await db.execute(f"SELECT * {where}")
            await db.execute(f"DELETE {where}")
    found[rows.LogRow] = [(run.run_id, 0, len(log), wire.pack(log))]
    return run.run_id, found


def copies(original, table, row, made):
    """`row` again for each (run id, creation time) in `made`."""
    original_id, tables = original
    created_at = rows.RunRow(*tables[rows.RunRow][0]).created_at
    columns = []
    for name, value in zip(table.__struct_fields__, row, strict=True):
        if name in ("created_at", "ended_at") and value is not None:
            columns.append([value - created_at + at for _, at in made])
        elif isinstance(value, str):
            parts = value.replace(original_id, MARK).split(MARK)
            columns.append([run_id.join(parts) for run_id, _ in made])
        elif isinstance(value, bytes):
            parts = value.replace(original_id.encode(), MARK.encode()).split(MARK.encode())
            columns.append([run_id.encode().join(parts) for run_id, _ in made])
        else:
            columns.append([value] * len(made))
    return zip(*columns, strict=True)


async def add_long_run(store, db, length):
    """As if its steps had run one after another, with a commit for each."""
    steps = max(1, (length - 2) // 2)
    async with tarry.connect(store) as client:
        started = await tarry.start(marathon, steps)
        run = await reading.run(client.store, started.run_id)
    now, log = run.created_at, []
    run.wake_at = now + 365 * 86400 * SECOND
    fact = events.RunStarted(1, now)
    for op in range(steps + 1):
        seq = fact.seq + 1
        start = events.StepStarted(seq, now, op, "record", 1, wire.pack({"number": op}))
        if op == steps:
            start = events.WaitCreated(seq, now, op, run.wake_at)
        log.append((run.id, 0, seq + 1, wire.pack([fact, start])))
        fact = events.StepCompleted(seq + 1, now, op, "record", wire.pack(op))
    run.status, run.length, run.applied = "running", fact.seq, fact.seq
    run.size += sum(len(row[-1]) for row in log)
    await db.execute(f"DELETE FROM tarry.runs WHERE id = '{run.id}'")
    await db.insert(rows.RunRow, [astuple(run)])
    await db.insert(rows.LogRow, log)


async def fill(store, runs=1_000_000, long_run_events=100_000, mix=MIX):
    """Adds the runs to a store that nothing else is using."""
    async with tarry.connect(store):
        pass
    draw = random.Random(1)
    async with database(store) as db:
        originals = [await make_original(store, db, *kind[:3]) for kind in mix]
        await add_long_run(store, db, long_run_events)
        first_at = time.time_ns() // 1000 - (runs + 60) * APART
        for first in range(0, runs, CHUNK):
            kinds = draw.choices(range(len(mix)), [k[3] for k in mix], k=min(CHUNK, runs - first))
            made, records = defaultdict(list), defaultdict(list)
            for number, kind in enumerate(kinds, first):
                at = first_at + number * APART
                made[kind].append((ids.new_id(at), at))
            for kind, some in made.items():
                for table, found in originals[kind][1].items():
                    for row in found:
                        records[table] += copies(originals[kind], table, row, some)
            for table, some in records.items():
                await db.insert(table, sorted(some))


async def timed(name, work, repeats=5):
    """The first go pays for imports and cold caches, as start-up does, and is given apart."""
    took = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        await work()
        took.append((time.perf_counter() - began) * 1000)
    median = statistics.median(took[1:])
    verdict = "" if median < TARGET_MS else f"  over {TARGET_MS} ms"
    print(f"{name:<64} {median:8.1f} ms  (first {took[0]:.0f}){verdict}", flush=True)


async def listed(**filters):
    return [info async for info in tarry.list_runs(**{"limit": 50} | filters)]


async def measure(store):
    async with tarry.connect(store):
        (long,) = await listed(workflow="marathon", limit=1)
        deep = (await listed(status="failed", limit=5000))[-1]
        names = {long.run_id: "LONG", deep.run_id: "RUN"}

        def title(text):
            for run_id, name in names.items():
                text = text.replace(run_id, name)
            return text

        await _time_listing(deep.run_id, title)
        await _time_commands(store, long.run_id, deep.run_id, title)
        await _time_pages(long.run_id, deep.run_id, title)


async def _time_listing(run_id, title):
    for filters in [
        {},
        {"status": "running"},
        {"status": "pending"},
        {"workflow": "refund"},
        {"workflow": "refund", "status": "cancelled"},
        {"key": run_id},
        {"attributes": {"order": run_id}},
        {"attributes": {"team": "red"}},
        {"attributes": {"team": "red", "order": run_id}},
        {"attributes": {"team": "green"}, "status": "completed"},
        {"attributes": {"team": "green"}, "status": "running"},
        {"attributes": {"team": "red"}, "status": "cancelled"},
        {"attributes": {"team": "red"}, "status": "failed"},
        {"attributes": {"team": "red"}, "workflow": "refund"},
        {"after": run_id},
    ]:
        await timed(title(f"list_runs {filters}"), partial(listed, **filters))


async def _time_commands(store, long_id, run_id, title):
    """Each opens and closes the store, and prints its tables."""

    def invoke(words):
        ran = CliRunner().invoke(command_line, [*words, "--store", store], catch_exceptions=False)
        if not ran.stdout:
            raise SystemExit(f"tarry {words} printed nothing: {ran.output}")

    for line in [
        "runs",
        "runs --status failed --attr team=blue",
        "hooks",
        f"hooks --prefix order:{run_id[:5]}",
        f"hooks order:{run_id}",
        "health",
        f"show {run_id}",
        f"show {long_id}",
        f"show {long_id} --from 0 --json",
    ]:
        await timed(title(f"tarry {line}"), partial(asyncio.to_thread, invoke, line.split()))


async def _time_pages(long_id, run_id, title):
    transport = httpx.ASGITransport(ui.app())
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:

        async def get(path):
            (await http.get(path)).raise_for_status()

        for path in [
            "/",
            "/?period=7d",
            "/runs",
            "/runs?status=failed",
            f"/runs?status=failed&after={run_id}",
            "/runs?attr=team&value=red&status=failed",
            "/runs?attr=team&value=red&workflow=refund",
            "/runs?attr=team&value=red&workflow=refund&status=completed",
            f"/runs?parent={run_id}",
            f"/runs?id={run_id[:6]}",
            "/act?verb=retry&status=failed",
            "/act?verb=cancel&workflow=order",
            f"/runs/{run_id}",
            f"/runs/{long_id}",
            "/hooks",
            "/queues",
            "/schedules",
            "/outbox",
            "/start?workflow=order",
        ]:
            await timed(title(f"GET {path}"), partial(get, path))

        async def look_up():
            form, origin = (
                {"token": f"order:{run_id}", "id": "an id"},
                {"Origin": "http://localhost"},
            )
            (await http.post("/token", data=form, headers=origin)).raise_for_status()

        await timed("POST /token", look_up)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", help="a path or a URL; runs are added to it")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--events", type=int, default=100_000, help="of the long run")
    parser.add_argument(
        "--no-fill", action="store_true", help="time a store that was filled before"
    )
    given = parser.parse_args()
    logging.getLogger("tarry").setLevel(logging.CRITICAL)
    if not given.no_fill:
        began = time.perf_counter()
        await fill(given.store, given.runs, given.events)
        print(f"Filled with {given.runs:,} runs in {time.perf_counter() - began:.0f} s", flush=True)
    await measure(given.store)


if __name__ == "__main__":
    asyncio.run(main())
