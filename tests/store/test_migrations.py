import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from functools import partial
from typing import get_args, get_type_hints

import asyncpg
import pytest
from msgspec import msgpack

import tarry
from tarry.model.clock import SECOND, to_datetime, to_micros
from tarry.model.events import FORMAT
from tarry.operating import queues
from tarry.store import rows, sql
from tarry.store.sqlite.doorbell import FifoDoorbell
from tarry.testing.virtual_clock import VirtualClock
from tests.fixtures import format_1
from tests.store.support import start
from tests.support import postgres
from tests.support.commands import Tarry, process
from tests.support.composing import listed, on_clock
from tests.support.databases import TABLES, is_sqlite, path_of, query, run_script, spelt_for
from tests.support.older import make_format_1
from tests.support.waiting import until, until_logged

NEW_TABLES = ("stream_writes", "pieces", "counters", "withdrawals", "checkpoints", "work", "terms")
NEW_TABLES += ("workflows", "outboxes", "past_logs", "states", "signatures")


async def version(store):
    asking = "PRAGMA user_version" if is_sqlite(store) else "SELECT version FROM tarry.format"
    return (await query(store, asking, format=1))[0][0]


async def start_a_run(store):
    async with tarry.connect(store) as client:
        return await client.store.call(start())


async def contents(store, format):
    if is_sqlite(store):
        return path_of(store).read_bytes()
    rows = "SELECT xmin::text FROM tarry.{}"  # any write gives a row another
    tables = [await query(store, rows.format(name), format) for name in ("runs", "log", "workers")]
    return tables, await query(store, rows.format("format"), format=1)


@pytest.fixture
async def old_store(blank_store):
    await make_format_1(blank_store)
    return blank_store


@pytest.fixture
def cli(old_store, monkeypatch):
    return Tarry(old_store, monkeypatch)


@asynccontextmanager
async def old_worker_is_live(store):
    """The fixture's worker, with a lease. On SQLite a live process also has its pipe open."""
    ((worker_id,),) = await query(store, "SELECT id FROM tarry.workers", format=1)
    await query(store, f"UPDATE tarry.workers SET lease_until = {2**62}", format=1)
    if not is_sqlite(store):
        yield
        await query(store, "UPDATE tarry.workers SET lease_until = 0", format=1)
        return
    doorbell = FifoDoorbell(path_of(store))
    await doorbell.open(worker_id, lambda notice: None)
    yield
    doorbell._let_go()  # as by kill -9, so its lease is still there


async def test_the_format_is_the_number_of_migrations():
    assert sql.migration("sqlite", FORMAT - 1)
    assert sql.migration("sqlite", FORMAT, upto=FORMAT + 1) == []


async def test_a_client_is_told_how_to_migrate_and_changes_nothing(old_store, cli):
    before = await contents(old_store, 1)
    with pytest.raises(tarry.StoreError, match=r"has format 1.*`tarry migrate`"):
        await start_a_run(old_store)
    assert "`tarry migrate`" in await cli.refusal("runs")
    assert await contents(old_store, 1) == before


async def test_check_reads_an_old_store_and_changes_nothing(old_store, cli):
    async with old_worker_is_live(old_store):
        findings = await cli.json("check", cli.app(format_1.wf))
        assert (findings["checked"], findings["diverged"]) == (8, [])
    changed = tarry.Workflows()
    changed.workflow(name="interrupted")(format_1.finished.function)
    before = await contents(old_store, 1)
    assert "diverged at event 2" in (await cli("check", cli.app(changed), code=1)).stdout
    assert await contents(old_store, 1) == before


async def test_the_command_migrates_once_and_keeps_every_row(old_store, cli):
    async def rows(table, format):
        whole = await query(old_store, f"SELECT * FROM tarry.{table.table}", format)
        found = [row[: table.key_width] for row in whole]
        if (table.table, format) == ("limits", 1):
            found = [(f"#step/{step}",) for (step,) in found]
        return sorted(row for row in found if table.table != "chunks" or row[2] >= 0)

    kept = [table for table in TABLES if table.table not in NEW_TABLES]
    before = [await rows(table, 1) for table in kept]
    assert "from format 1 to format 2" in (await cli("migrate")).stdout
    assert [await rows(table, FORMAT) for table in kept] == before
    assert (await cli.json("migrate"))["was"] == await version(old_store) == FORMAT
    assert await query(old_store, "SELECT seq FROM tarry.chunks WHERE seq < 0") == []
    for run_id, last_step in await query(old_store, "SELECT run_id, last_step FROM tarry.streams"):
        assert last_step.rpartition(".")[0] == f"{run_id}.0"
        assert last_step.rpartition(".")[2].isdecimal()


async def test_a_rates_recent_starts_and_a_cron_lines_last_tick_carry_over(old_store, wf):
    noon, minute = to_micros(datetime(2100, 1, 1, 12, tzinfo=UTC)), 60 * SECOND
    usage = msgpack.encode({"held": {"gone": 1}, "queue": [], "grants": [(noon + 50 * minute, 1)]})
    usage = f"x'{usage.hex()}'" if is_sqlite(old_store) else f"'\\x{usage.hex()}'"
    await query(old_store, f"INSERT INTO tarry.limits VALUES ('call', {usage})", 1)
    await query(old_store, f"INSERT INTO tarry.schedules VALUES ('job 0 * * * * UTC', {noon})", 1)

    @wf.step(rate="1/h")
    async def call() -> None: ...

    @wf.workflow(cron="0 * * * *")
    async def job() -> None:
        await call()

    clock = VirtualClock(noon + 70 * minute)
    async with on_clock(clock, partial(tarry.Worker, wf, old_store)) as worker:
        (missed,) = await until(lambda: listed(workflow=job))
        await until_logged(tarry.get_run(missed.run_id), "step_queued")
        (limit,) = await queues.limits(worker.store)
        assert (limit.running, limit.waiting) == (0, 1)
        with pytest.raises(tarry.EntityConflictError, match="pruned"):
            await tarry.get_schedule("job").backfill(to_datetime(noon), to_datetime(clock.now()))


async def test_the_command_refuses_beside_an_older_worker(old_store, cli):
    async with old_worker_is_live(old_store):
        assert "are live: process 1 on host" in await cli.refusal("migrate")
        assert await version(old_store) == 1
    await cli("migrate")


async def test_a_worker_says_why_it_waits_and_migrates_when_the_older_has_gone(old_store, caplog):
    worker = tarry.Worker([], old_store)
    async with old_worker_is_live(old_store):
        opening = asyncio.create_task(worker.__aenter__())
        await until(lambda: "waiting_to_migrate" in caplog.text)
        assert "process 1 on host" in caplog.text
        assert (opening.done(), await version(old_store)) == (False, 1)
    await opening
    assert (await worker.health()).healthy
    await worker.__aexit__()
    assert await version(old_store) == FORMAT


async def test_a_worker_that_waits_to_migrate_stops_at_a_signal(old_store, tmp_path):
    (tmp_path / "app.py").write_text("import tarry\nwf = tarry.Workflows()\n")
    async with (
        old_worker_is_live(old_store),
        process("worker", "app:wf", "--store", old_store, cwd=tmp_path) as child,
    ):
        assert b"waiting_to_migrate" in await child.stderr.readline()
        child.terminate()
        assert await asyncio.wait_for(child.wait(), 20) == 0
    assert await version(old_store) == 1


async def test_every_statement_of_an_older_client_that_is_still_open_fails(old_store, cli):
    names = [table.table for table in TABLES if table.table not in NEW_TABLES]
    statements = [spelt_for(old_store, f"DELETE FROM tarry.{n} WHERE 1 = 0", 1) for n in names]
    if is_sqlite(old_store):
        with closing(sqlite3.connect(path_of(old_store), isolation_level=None)) as older:
            for statement in statements:
                older.execute(statement)
            await cli("migrate")
            for statement in statements:
                with pytest.raises(sqlite3.OperationalError, match="no such table"):
                    older.execute(statement)
        return
    older = await asyncpg.connect(old_store)
    prepared = [await older.prepare(statement) for statement in statements]
    for statement in prepared:
        await statement.fetch()
    await cli("migrate")
    for statement in prepared:
        with pytest.raises(asyncpg.UndefinedTableError):
            await statement.fetch()
    await older.close()


async def test_migration_that_fails_leaves_the_store_as_it_was(old_store, cli):
    in_the_way = spelt_for(old_store, "tarry.stream_writes")
    await run_script(old_store, f"CREATE TABLE {in_the_way} (n BIGINT)")
    with pytest.raises(tarry.StoreError, match=r"could not be migrated.*already exists"):
        await tarry.Worker([], old_store).__aenter__()
    assert await version(old_store) == 1
    assert len(await query(old_store, "SELECT id FROM tarry.runs", format=1)) == 9
    await run_script(old_store, f"DROP TABLE {in_the_way}")
    await cli("migrate")


async def test_store_from_a_newer_release_is_refused_untouched(blank_store, wf):
    await start_a_run(blank_store)
    mark = (
        "PRAGMA user_version =" if is_sqlite(blank_store) else "UPDATE tarry.format SET version ="
    )
    await run_script(blank_store, f"{mark} {FORMAT + 1}")
    before = await contents(blank_store, FORMAT)
    with pytest.raises(tarry.StoreError, match=f"format {FORMAT + 1}, from a newer release"):
        await tarry.Worker(wf, blank_store).__aenter__()
    assert await contents(blank_store, FORMAT) == before


async def test_someone_elses_schema_of_that_name_is_left_alone(blank_postgres):
    postgres.execute(blank_postgres, "CREATE SCHEMA tarry; CREATE TABLE tarry.orders (id INT)")
    with pytest.raises(tarry.StoreError, match="not a tarry store"):
        await start_a_run(blank_postgres)
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'tarry'"
    assert await query(blank_postgres, tables) == [("orders",)]


async def test_role_that_owns_just_an_empty_schema_can_make_the_store(blank_postgres):
    role = f"owner_{blank_postgres.rpartition('/')[2]}"
    postgres.execute(
        blank_postgres, f"CREATE ROLE {role} LOGIN; CREATE SCHEMA tarry AUTHORIZATION {role}"
    )
    run_id = await start_a_run(blank_postgres.replace("//postgres@", f"//{role}@"))
    assert await query(blank_postgres, "SELECT id FROM tarry.runs") == [(run_id,)]


async def test_client_that_must_not_create_a_store_does_not(blank_store, tmp_path):
    for _ in range(2):
        with pytest.raises(tarry.StoreError, match="There is no store"):
            await tarry.Client(blank_store, create=False).__aenter__()
    assert list(tmp_path.iterdir()) == []


# Of each column in order: its table, name and type, whether it may be null, its place in the key.
SQLITE_COLUMNS = """
    SELECT t.name, c.name, lower(replace(c.type, 'BLOB', 'bytea')), NOT (c."notnull" OR c.pk), c.pk
    FROM sqlite_master AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table'
    ORDER BY t.name, c.cid
"""
POSTGRES_COLUMNS = """
    SELECT c.table_name, c.column_name, c.data_type, c.is_nullable = 'YES',
           coalesce(k.ordinal_position, 0)
    FROM information_schema.columns AS c LEFT JOIN information_schema.key_column_usage AS k
        USING (table_schema, table_name, column_name)
    WHERE table_schema = 'tarry' AND table_name LIKE '%\\_v%'
    ORDER BY c.table_name, c.ordinal_position
"""


async def test_row_classes_match_the_migrated_schema(one, store):
    expected = []
    for table in sorted(rows.TABLES, key=lambda table: sql.table_name(table.table)):
        hints = get_type_hints(table)
        for place, name in enumerate(table.__struct_fields__, 1):
            kinds = (hints[name], *get_args(hints[name]))
            sql_type = "bigint" if int in kinds else "bytea" if bytes in kinds else "text"
            in_key = place if place <= table.key_width else 0
            expected.append(
                (sql.table_name(table.table), name, sql_type, type(None) in kinds, in_key)
            )
    assert await query(store, SQLITE_COLUMNS if is_sqlite(store) else POSTGRES_COLUMNS) == expected
