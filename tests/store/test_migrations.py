from typing import get_args, get_type_hints

import pytest

import tarry
from tarry.store import reading, sql
from tarry.store.rows import TABLES
from tests.store.support import start
from tests.support import postgres
from tests.support.databases import is_sqlite, path_of, query

KNOWN = len(sql.migrations("sqlite"))


def add_migration(monkeypatch, *statements):
    known = sql.migrations
    monkeypatch.setattr(
        sql,
        "migrations",
        lambda dialect: [*known(dialect), [sql._in_dialect(text, dialect) for text in statements]],
    )


async def version(store):
    asking = "PRAGMA user_version" if is_sqlite(store) else "SELECT version FROM tarry.format"
    return (await query(store, asking))[0][0]


async def start_a_run(store):
    async with tarry.connect(store) as client:
        return await client.store.call(start())


async def test_later_migration_is_applied_once_and_keeps_the_data(blank_store, monkeypatch):
    run_id = await start_a_run(blank_store)
    add_migration(
        monkeypatch,
        "CREATE TABLE tarry.later (id TEXT)",
        "INSERT INTO tarry.later SELECT id FROM tarry.runs",
    )
    for _ in range(2):
        async with tarry.connect(blank_store) as client:
            assert (await reading.run(client.store, run_id)).status == "pending"
    assert await query(blank_store, "SELECT * FROM tarry.later") == [(run_id,)]
    assert await version(blank_store) == KNOWN + 1


async def test_migration_that_fails_leaves_the_store_as_it_was(blank_store, monkeypatch):
    run_id = await start_a_run(blank_store)
    with monkeypatch.context() as patch, pytest.raises(tarry.StoreError, match="missing"):
        add_migration(patch, "DELETE FROM tarry.runs", "DROP TABLE tarry.missing")
        await start_a_run(blank_store)
    assert await version(blank_store) == KNOWN
    async with tarry.connect(blank_store) as client:
        assert (await reading.run(client.store, run_id)).id == run_id


async def test_store_from_a_newer_release_is_refused_untouched(blank_store, monkeypatch, wf):
    async def contents():
        if is_sqlite(blank_store):
            return path_of(blank_store).read_bytes()
        rows = "SELECT xmin::text FROM tarry.{}"  # any write gives a row another
        return [await query(blank_store, rows.format(t)) for t in ("format", "runs", "workers")]

    with monkeypatch.context() as patch:
        add_migration(patch, "CREATE TABLE tarry.later (id TEXT)")
        await start_a_run(blank_store)
    before = await contents()
    with pytest.raises(tarry.StoreError, match=f"format {KNOWN + 1}, from a newer release"):
        await tarry.Worker(wf, blank_store).__aenter__()
    assert await contents() == before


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
    WHERE table_schema = 'tarry' AND table_name <> 'format'
    ORDER BY c.table_name, c.ordinal_position
"""


async def test_row_classes_match_the_migrated_schema(one, store):
    expected = []
    for table in sorted(TABLES, key=lambda table: table.table):
        hints = get_type_hints(table)
        for place, name in enumerate(table.__struct_fields__, 1):
            kinds = (hints[name], *get_args(hints[name]))
            sql_type = "bigint" if int in kinds else "bytea" if bytes in kinds else "text"
            in_key = place if place <= table.key_width else 0
            expected.append((table.table, name, sql_type, type(None) in kinds, in_key))
    assert await query(store, SQLITE_COLUMNS if is_sqlite(store) else POSTGRES_COLUMNS) == expected
