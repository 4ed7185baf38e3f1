"""Races between PostgreSQL's writers, forced by a rival that holds locks or by a held-up load."""

import asyncio

import pytest

from tarry.model.durations import Span
from tarry.store import reading
from tarry.store.postgres import checked
from tarry.store.postgres import statements as postgres_statements
from tarry.store.rows import RunRow, TokenRow
from tests.store.rival import rival_on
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


@pytest.fixture
def store(postgres_store):
    return postgres_store


@pytest.fixture
async def rival(store, one):
    async with rival_on(store) as rival:
        yield rival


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


@pytest.fixture(params=["checked", "locked"])
def after_missing_the_token(request, monkeypatch, one):
    """Runs something between a transaction's finding no token row, and its next statement."""
    look, load, pending = checked.look, postgres_statements._load, []

    async def held_up_look(connection, asked, now):
        seen = await look(connection, asked, now)
        if pending and any(each.table is TokenRow for each in asked.loads):
            await pending.pop()()
        return seen

    async def held_up_load(connection, wanted, now):
        rows = await load(connection, wanted, now)
        if pending and wanted.table is TokenRow:
            await pending.pop()()
        return rows

    if request.param == "checked":
        monkeypatch.setattr(checked, "look", held_up_look)
    else:
        monkeypatch.setattr(postgres_statements, "_load", held_up_load)
        one._main.locked_batches = 1
    yield pending.append
    assert not pending


async def test_same_post_to_a_new_token_from_two_processes_starts_one_run(
    store, one, other, after_missing_the_token
):
    def post():
        return send("t", "id", keep=Span(HOUR), start=start())

    after_missing_the_token(lambda: other.call(post()))
    owner = await one.call(post())
    assert await query(store, "SELECT id FROM tarry.runs") == [(owner.run_id,)]
