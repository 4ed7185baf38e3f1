"""A store and logs that the first release wrote."""

import shutil

import asyncpg
import pytest

import tarry
import tarry.testing
from tarry.store import sql
from tests.fixtures import format_1
from tests.fixtures.format_1 import Note
from tests.support.databases import is_sqlite, path_of, query
from tests.support.waiting import result


@pytest.fixture
async def old_store(blank_store, sqlite_store, monkeypatch):
    shutil.copy(format_1.DATABASE, path_of(sqlite_store))
    if is_sqlite(blank_store):
        return blank_store
    # Both stores hold the same rows, so the file's go into a PostgreSQL of the first format.
    first = sql.migrations("postgres")[:1]
    with monkeypatch.context() as patch:
        patch.setattr(sql, "migrations", lambda dialect: first)
        async with tarry.connect(blank_store):
            pass
    connection = await asyncpg.connect(blank_store)
    for (table,) in await query(sqlite_store, "SELECT name FROM sqlite_master WHERE type='table'"):
        rows = await query(sqlite_store, f"SELECT * FROM {table}")
        await connection.copy_records_to_table(table, schema_name="tarry", records=rows)
    await connection.close()
    return blank_store


async def test_exported_logs_replay():
    assert format_1.LOGS.read_text().count("\n") == 9
    await tarry.testing.replay(format_1.wf, format_1.LOGS)


async def test_stored_runs_replay_and_finish(old_store):
    async with tarry.connect(old_store):
        runs = {
            each.key: tarry.get_run(each.run_id) async for each in tarry.list_runs() if each.key
        }
    async with tarry.Worker(format_1.wf, old_store):
        await tarry.deliver(format_1.DATABASE.with_suffix(".message").read_bytes())
        await Note("sent while down").resume("unread", resume_id="unread")  # a true repeat
        await Note("from the child").resume("child")
        await Note("go").resume((await runs["seeded"].attributes())["token"])
        assert await Note("first").ask("continued", resume_id="first") == 0
        assert await Note("second").ask("continued") == 1

        assert {key: await result(run) for key, run in runs.items()} == {
            "finished": format_1.VALUES,
            "unread": "sent while down",
            "carried": "carried",
            "held": "posted early",
            "seeded": True,
            "parent": "from the child, completed",
            "continued": ["first", "second"],
            "interrupted": 2,
        }
        assert await tarry.start(format_1.finished.with_options(key="finished")) == runs["finished"]
        assert [chunk async for chunk in runs["finished"].readable()] == ["echoed"]
        assert [info.key async for info in tarry.list_runs(attributes={"stage": "done"})] == [
            "finished"
        ]
