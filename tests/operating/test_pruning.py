import os
from dataclasses import dataclass

import pytest

import tarry
from tarry.operating import hooks
from tarry.store import pruning
from tests.support.databases import TABLES, query
from tests.support.waiting import result, until_logged

OF_NO_RUN = {"workers", "counters", "shapes", "workflows", "signatures"}  # tables
wf = tarry.Workflows()


@dataclass
class Go(tarry.BaseHook):
    fail: bool = False


@wf.step
async def speak():
    await tarry.get_writable().write("chunk")


@wf.workflow
async def quick(value: str = "") -> str:
    return value


@wf.workflow
async def busy(token: str):
    await tarry.set_attributes(stage="busy")
    await speak()
    await (await tarry.start(quick)).return_value()
    for _ in range(2):
        async with Go.wait(token=token) as hook:
            await hook


@wf.workflow
async def parent(token: str, retain: str | None = None):
    await (await tarry.start(quick)).return_value()
    if (await Go.wait(token=token, retain=retain)).fail:
        raise ValueError("failed")


@wf.workflow
async def two_tokens():
    first, second = Go.wait(token="a"), Go.wait(token="b")
    await first
    await second


async def prune(client, before=None, **options):
    before = before or client.store.clock.now() + 1
    totals = [each async for each in pruning.prune(client.store, before, **options)]
    return totals[-1][:2] if totals else (0, 0)


async def left():
    return [info.workflow async for info in tarry.list_runs()]


async def tables_with_rows(store):
    names = [table.table for table in TABLES]
    return {name for name in names if await query(store, f"SELECT 1 FROM tarry.{name}")}


async def test_a_pruned_run_leaves_no_row_and_frees_its_key(store):
    keyed = busy.with_options(key="k", attributes={"team": "red"})
    async with tarry.Worker(wf, store) as worker:
        run = await tarry.start(keyed, "t")
        for count in (1, 2):
            await until_logged(run, "hook_created", count)
            await Go().resume("t", f"id{count}")
        await result(run)
        assert len(await tables_with_rows(store)) >= 12
        assert await prune(worker) == (2, 0)
        assert await tables_with_rows(store) == OF_NO_RUN
        assert await tarry.start(keyed, "t") != run


async def test_one_id_posted_to_two_tokens_of_a_run_is_forgotten_for_both(store):
    async with tarry.Worker(wf, store) as worker:
        for token in "ab":
            await Go().post(token, "same")
        await result(await tarry.start(two_tokens))
        assert await prune(worker) == (1, 0)
        assert await tables_with_rows(store) == OF_NO_RUN


async def test_age_counts_from_a_runs_end(store):
    async with tarry.Worker(wf, store) as worker:
        run = await tarry.start(parent, "t")
        await tarry.get_hook_by_token("t", wait=20)
        between = worker.store.clock.now()
        await Go().resume("t")
        await result(run)
        assert await prune(worker, between) == (1, 0)
        assert await left() == ["parent"]


async def test_a_live_parent_keeps_its_finished_child(store):
    async with tarry.Worker(wf, store) as worker:
        await tarry.start(parent, "t")
        await tarry.get_hook_by_token("t", wait=20)
        assert await prune(worker, dry_run=True) == await prune(worker) == (0, 1)


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("fail", "retain", "kept"),
    [(False, "1h", ["parent"]), (True, "1h", ["quick", "parent"]), (True, "1us", [])],
)
async def test_a_retained_claim_keeps_its_run_and_a_failed_run_its_children(
    sqlite_store, monkeypatch, batch, fail, retain, kept
):
    monkeypatch.setattr(pruning, "_BATCH_RUNS", batch)
    async with tarry.Worker(wf, sqlite_store) as worker:
        run = await tarry.start(parent, "t", retain)
        await Go(fail).resume("t", wait=20)
        await until_logged(run, "run_failed" if fail else "run_completed")
        expected = (2 - len(kept), len(kept))
        assert await prune(worker, dry_run=True) == await prune(worker) == expected
        assert await left() == kept


async def test_payloads_held_for_a_pruned_runs_token_still_reach_the_next_hook(store):
    async with tarry.Worker(wf, store) as worker:
        first = await tarry.start(parent, "t")
        await Go().resume("t", wait=20)
        await result(first)
        await Go().post("t")
        assert await prune(worker) == (2, 0)
        assert (await hooks.token(worker.store, "t")).owners == []
        await result(await tarry.start(parent, "t"))


async def test_prune_works_in_small_batches_across_pages(store, monkeypatch):
    monkeypatch.setattr(pruning, "_PAGE", 3)
    monkeypatch.setattr(pruning, "_BATCH_RUNS", 4)
    async with tarry.connect(store) as client:
        for _ in range(10):
            await (await tarry.start(quick)).terminate()
        before = client.store.clock.now() + 1
        assert [each.pruned async for each in pruning.prune(client.store, before)] == [4, 8, 10]


async def test_sqlite_reuses_the_space(sqlite_store, tmp_path):
    sizes = []
    for _ in range(3):
        async with tarry.connect(sqlite_store) as client:
            for _ in range(10):
                await (await tarry.start(quick, os.urandom(100_000).hex())).terminate()
            await prune(client)
        sizes.append((tmp_path / "tarry.db").stat().st_size)
    assert 10**6 < sizes[0] <= sizes[2] < sizes[0] * 1.1
