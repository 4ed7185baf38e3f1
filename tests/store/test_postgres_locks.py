"""Races between PostgreSQL's writers, forced by a rival that holds locks or by a held-up load."""

import asyncio

import asyncpg
import pytest

from tarry.model.durations import Span
from tarry.store import reading
from tarry.store.postgres import statements as postgres_statements
from tarry.store.rows import RunRow, TokenRow
from tarry.store.sql import table_name
from tests.store.support import (
    HOUR,
    Apply,
    create,
    flush,
    owned_run,
    renewal,
    send,
    start,
    take,
    together,
)
from tests.support.databases import query
from tests.support.waiting import until


@pytest.fixture
def store(postgres_store):
    return postgres_store


class Rival:
    def __init__(self, connection):
        self.connection = connection

    async def lock(self, table, column, key):
        """Takes a row's lock if it is free. One that waited could deadlock with the store."""
        statement = (
            f"SELECT FROM tarry.{table_name(table)} WHERE {column} = $1 FOR UPDATE SKIP LOCKED"
        )
        return await self.connection.execute(statement, key) == "SELECT 1"

    async def until_waited_for(self):
        waits = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        await until(lambda: self.connection.fetchval(waits))

    async def add_token(self, token):
        await self.connection.execute(
            f"INSERT INTO tarry.{table_name('tokens')} (token, live, created_at, shape, "
            "held_first, held_end, held_bytes) VALUES ($1, 0, 0, '', 0, 0, 0)",
            token,
        )

    async def commit(self):
        await self.connection.execute("COMMIT")


@pytest.fixture
async def rival(store, one):
    connection = await asyncpg.connect(store)
    await connection.execute("BEGIN; SET LOCAL lock_timeout = 100")
    yield Rival(connection)
    await connection.close()


async def test_rows_of_one_table_are_locked_in_key_order(one, rival):
    for token in "bca":
        await owned_run(one, token=token)
    assert await rival.lock("tokens", "token", "b")
    batch = asyncio.ensure_future(together(one, *(send(token, "id") for token in "cba")))
    await rival.until_waited_for()
    assert not await rival.lock("tokens", "token", "a")
    assert await rival.lock("tokens", "token", "c")
    await rival.commit()
    assert [hook.token for hook in await batch] == list("cba")


async def test_token_is_locked_before_its_run_by_senders_and_by_flushes(one, rival):
    run = await owned_run(one, token="t")
    assert await rival.lock("tokens", "token", "t")
    batch = asyncio.ensure_future(together(one, flush(run, create("t", "second")), send("t", "id")))
    await rival.until_waited_for()
    assert await rival.lock("runs", "id", run.id)
    await rival.commit()
    flushed, hook = await batch
    assert (flushed.events[0].type, hook.run_id) == ("hook_conflict", run.id)


async def test_lock_needed_out_of_order_is_not_waited_for_with_later_ones_held(one, rival):
    run = await owned_run(one, token="t")
    assert await rival.lock("tokens", "token", "t")
    backwards = Apply(lambda tx: (tx.get(RunRow, run.id).id, tx.get(TokenRow, "t").run_id))
    answer = asyncio.ensure_future(one.call(backwards))
    await rival.until_waited_for()
    assert await rival.lock("runs", "id", run.id)
    await rival.commit()
    assert await answer == (run.id, run.id)


async def test_new_rows_are_added_in_key_order_and_a_lost_race_is_decided_again(one, rival):
    run = await owned_run(one)
    await rival.add_token("a")
    claims = asyncio.ensure_future(one.call(flush(run, create("b", "1"), create("a", "2"))))
    await rival.until_waited_for()
    await rival.add_token("b")
    await rival.commit()
    assert [event.type for event in (await claims).events] == ["hook_created"] * 2
    assert (await reading.run(one, run.id)).length == 3


async def test_due_run_that_is_locked_is_skipped(one, rival):
    locked, free = await together(one, start(), start())
    await one.call(renewal("w"))
    assert await rival.lock("runs", "id", locked)
    assert [each.run.id for each in await one.call(take("w"))] == [free]


async def test_writer_that_waits_holds_up_no_writer_of_other_rows(one, other, rival):
    await owned_run(one, token="stuck")
    assert await rival.lock("tokens", "token", "stuck")
    stuck = asyncio.ensure_future(one.call(send("stuck", "id")))
    await rival.until_waited_for()
    await owned_run(other, "another", token="free")
    await other.call(send("free", "id"))
    assert not stuck.done()
    await rival.commit()
    await stuck


@pytest.fixture
def after_missing_the_token(monkeypatch):
    """Runs something between a transaction's finding no token row, and its next load."""
    load = postgres_statements._load

    def arrange(meanwhile):
        async def held_up(connection, wanted, now):
            rows = await load(connection, wanted, now)
            if wanted.table is TokenRow and not rows:
                monkeypatch.setattr(postgres_statements, "_load", load)
                await meanwhile()
            return rows

        monkeypatch.setattr(postgres_statements, "_load", held_up)

    return arrange


async def test_same_post_to_a_new_token_from_two_processes_starts_one_run(
    store, one, other, after_missing_the_token
):
    def post():
        return send("t", "id", keep=Span(HOUR), start=start())

    after_missing_the_token(lambda: other.call(post()))
    owner = await one.call(post())
    assert await query(store, "SELECT id FROM tarry.runs") == [(owner.run_id,)]
