"""A store moves whole, and at most one end of the move can be used at any time."""

import pytest

import tarry
from tarry.model import bounds
from tarry.store import copying
from tarry.store.rules.rewriting import Insert
from tarry.store.secrecy.keys import new_key
from tarry.store.store import Store
from tests.application import shop
from tests.application.drivers import sql, transaction
from tests.application.shop import Paid, bill, collect
from tests.application.test_encryption import check_goes_on, fill
from tests.support.commands import Tarry
from tests.support.databases import is_sqlite, query
from tests.support.older import make_format_1
from tests.support.waiting import result, until_logged


@pytest.fixture
def target(request, store):
    return request.getfixturevalue("other_postgres" if is_sqlite(store) else "other_sqlite")


async def contents(store):
    return [
        sorted(await query(store, f"SELECT * FROM tarry.{t.table}"), key=repr)
        for t in copying.COPIED
    ]


async def refusal_to_open(store):
    try:
        async with tarry.Client(store, create=False):
            return None
    except tarry.StoreError as error:
        return str(error)


@pytest.fixture
async def waiting(store):
    async with tarry.Worker(shop.wf, store):
        await until_logged(run := await tarry.start(collect, "t", 1), "hook_created")
    return run


async def check_finishes(store, run):
    async with tarry.Worker(shop.wf, store):
        await Paid(1).resume("t")
        assert await result(run) == [1]


@pytest.mark.parametrize("keys", [[], [new_key()]], ids=["clear", "encrypted"])
async def test_unfinished_runs_go_on_in_the_target(store, target, cli, monkeypatch, keys):
    run = await fill(store, keys)
    monkeypatch.setattr(bounds, "TABLE_PAGE_ROWS", 3)
    monkeypatch.setattr(bounds, "COPY_PAGE_BYTES", 500)
    async with tarry.connect(store, encryption_keys=keys):
        assert (await cli.json("copy", store, target))["runs"] == 4
        with pytest.raises(tarry.StoreError, match="has moved to"):
            await tarry.start(bill, 1)
    assert await contents(store) == await contents(target)
    assert "has moved to" in await refusal_to_open(store)
    assert "no copy to abort" in await cli.refusal("copy", store, "--abort")
    await check_goes_on(target, run, keys)
    assert "has moved to" in (await cli("copy", store, target)).stdout
    async with tarry.connect(target):
        assert await run.status() == "completed"


async def test_copy_that_is_killed_after_each_of_its_commits_goes_on(store, target, waiting):
    kills = 0
    while await shop.in_a_process(shop.copy_and_die, store, target, 2 if kills == 0 else 1):
        kills += 1
        refusals = [await refusal_to_open(each) for each in (store, target)]
        if refusals[1] is None:
            assert "has moved" in refusals[0]
        else:
            assert (
                "being copied" in refusals[0] or "has moved" in refusals[0]
            ) and "unfinished" in refusals[1]
    assert kills > 5
    await check_finishes(target, waiting)


@pytest.mark.parametrize("commits", [1, 2, 6])
async def test_abort_gives_the_source_back_and_a_later_copy_begins_anew(
    store, target, cli, waiting, commits
):
    assert await shop.in_a_process(shop.copy_and_die, store, target, commits)
    await cli("copy", store, target, "--abort")
    await check_finishes(store, waiting)
    assert "unfinished copy" in await refusal_to_open(target)
    await cli("copy", store, target)
    assert await contents(store) == await contents(target)


async def test_row_that_arrives_changed_is_found(store, target, cli, waiting, monkeypatch):
    call = Store.call

    async def spoil(self, request):
        if isinstance(request, Insert) and request.table.table == "log":
            request.rows[-1] = (*request.rows[-1][:-1], b"other")
        return await call(self, request)

    monkeypatch.setattr(Store, "call", spoil)
    assert "'log'" in await cli.refusal("copy", store, target)
    assert "unfinished copy" in await refusal_to_open(target)


async def test_what_stands_in_the_way_is_named_and_nothing_is_fenced(store, target, cli, waiting):
    assert "same store" in await cli.refusal("copy", store, store)
    async with tarry.Worker(shop.wf, store):
        assert "live workers" in await cli.refusal("copy", store, target)
    async with tarry.Worker(shop.wf, target):
        assert "live workers" in await cli.refusal("copy", store, target)
        await result(own := await tarry.start(bill, 1))
    assert "not empty" in await cli.refusal("copy", store, target)
    await check_finishes(store, waiting)
    async with tarry.connect(target):
        assert await result(own) == "1 EUR"


async def test_own_outbox_must_be_empty(postgres_store, other_sqlite, monkeypatch):
    async with tarry.connect(postgres_store):
        await sql(postgres_store, "INSERT INTO tarry.outbox (workflow) VALUES ('bill')")
    refusal = await Tarry(postgres_store, monkeypatch).refusal("copy", postgres_store, other_sqlite)
    assert "has entries" in refusal


async def test_store_moves_into_the_database_of_its_outbox(
    sqlite_store, other_postgres, monkeypatch
):
    async with tarry.Worker(shop.wf, sqlite_store, outboxes=[other_postgres]):
        pass
    async with transaction(other_postgres) as it:
        run_id = await tarry.outbox(it.connection).start(bill, 1)
    await Tarry(sqlite_store, monkeypatch)("copy", sqlite_store, other_postgres)
    async with tarry.Worker(shop.wf, other_postgres):
        await shop.until_delivered(other_postgres)
        assert await result(tarry.get_run(run_id)) == "1 EUR"


async def test_store_of_format_1_is_copied_once_it_is_migrated(
    sqlite_store, other_postgres, monkeypatch
):
    await make_format_1(sqlite_store)
    cli = Tarry(sqlite_store, monkeypatch)
    assert "tarry migrate" in await cli.refusal("copy", sqlite_store, other_postgres)
    await cli("migrate")
    assert (await cli.json("copy", sqlite_store, other_postgres))["runs"] > 0
    assert await contents(sqlite_store) == await contents(other_postgres)
