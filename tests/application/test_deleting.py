"""After `delete()`, nothing of the run is left. A worker prunes as it runs."""

import asyncio
import contextvars
import random
import re
import sqlite3
from contextlib import closing

import pytest

import tarry
from tarry.model import bounds
from tarry.store import deleting, pruning, reading
from tarry.store.rules.prune import NoteScrubbed
from tarry.store.sqlite import scrubbing
from tests.application import marked, shop
from tests.application.marked import Note, has, raw
from tests.application.shop import Paid, all_runs, bill, collect
from tests.support.composing import failure
from tests.support.databases import be_impatient, path_of, query
from tests.support.queues import Turnstile
from tests.support.waiting import result, until, until_logged


async def test_no_byte_of_a_run_is_left_and_its_names_are_free(store):
    async with tarry.Worker(marked.wf, store):
        runs = gone, kept = [
            await marked.begin(marker, marker.lower()) for marker in ("GONE", "KEPT")
        ]
        with pytest.raises(tarry.EntityConflictError, match="it is running"):
            await gone.delete()
        for run, marker in zip(runs, ("GONE", "KEPT"), strict=True):
            await marked.finish(run, marker, marker.lower())
        assert has(raw(store), "GONE")
        await gone.delete()
        data = raw(store)
        assert [has(data, each) for each in ("GONE", gone.run_id, "KEPT-")] == [False, False, True]
        for call in (gone.status(), gone.delete()):
            with pytest.raises(tarry.RunNotFoundError):
                await call
        again = await marked.begin("ANEW", "gone")
        assert "ANEW-payload" in await marked.finish(again, "ANEW", "gone")
        assert "KEPT-payload" in await result(kept)


async def test_descendants_go_too_but_for_those_that_stand_alone(wf, store, monkeypatch):
    monkeypatch.setattr(bounds, "DELETED_RUNS", 2)

    @wf.workflow
    async def tree(depth: int) -> None:
        if not depth:
            await Paid.wait(str(tarry.get_workflow_metadata().run_id))
        for _ in range(2 if depth else 0):
            await tarry.start(tree, depth - 1)

    @wf.workflow
    async def root() -> None:
        await tarry.start(bill.with_options(detached=True), 1)
        await Paid(1).post("t", start=collect.bind("t", 2))
        await (await tarry.start(tree, 2)).return_value()
        await Paid.wait("end")

    async with tarry.Worker([wf, shop.wf], store):
        run = await tarry.start(root)
        await until_logged(run, "hook_created")
        with pytest.raises(tarry.EntityConflictError, match=f"its parent {run.run_id} is running"):
            await tarry.get_run((await all_runs(tree))[0].run_id).delete()
        await Paid(1).resume("end")
        await result(run)

        async def all_seven():
            return len(found := await all_runs(tree)) == 7 and found

        parents = {info.parent_run_id for info in await until(all_seven)}
        for leaf in [info.run_id for info in await all_runs(tree) if info.run_id not in parents]:
            with pytest.raises(tarry.EntityConflictError, match="its descendant"):
                await run.delete()
            await Paid(1).resume(leaf, wait=20)
            await result(tarry.get_run(leaf))
        assert len(await all_runs()) == 10
        await run.delete()
        assert [info.workflow for info in await all_runs()] == ["bill", "collect"]


async def test_nothing_stays_in_rows_that_others_keep(wf, store):
    gate = Turnstile()

    @wf.step(concurrency=1)
    async def slow(text: str) -> None:
        await gate.pass_through("slow")

    @wf.workflow
    async def flow(text: str, other: tarry.Run) -> None:
        async with Note.wait("t") as hook:
            await hook
        await asyncio.gather(slow(text), other.return_value())

    async with tarry.Worker([wf, shop.wf], store, grace=0):
        other = await tarry.start(collect, "other", 1)
        run = await Note("hello").post("t", start=flow.bind("GONE", other))
        await gate.reached()
        await until_logged(await tarry.start(collect, "t", 1), "hook_created")
        await run.terminate()
        await run.delete()
        assert [has(raw(store), each) for each in ("GONE", run.run_id)] == [False, False]
        gate.let_out()


async def test_reader_that_keeps_the_bytes_there_is_told_of(sqlite_store, monkeypatch):
    async with tarry.Worker(shop.wf, sqlite_store):
        run = await tarry.start(bill, 1, "GONE")
        await result(run)
        with (
            closing(sqlite3.connect(path_of(sqlite_store))) as reader,
            monkeypatch.context() as patch,
        ):
            be_impatient(patch, 0.3)
            reader.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
            with pytest.raises(tarry.StoreError, match="Another program is reading"):
                await run.delete()
            assert await result(await tarry.start(bill, 2)) == "2 EUR"
        await run.delete()
        assert not has(raw(sqlite_store), "GONE")


@pytest.mark.parametrize("has_maps", [False, True], ids=["usual", "auto_vacuum"])
async def test_cells_left_in_rebuilt_pages_are_removed(sqlite_store, has_maps):
    drawn, path = random.Random(1), path_of(sqlite_store)

    def markers():
        return {int(each) for each in re.findall(rb"MARK(\d+)x", raw(sqlite_store))}

    async with tarry.connect(sqlite_store) as client:
        if has_maps:
            with closing(sqlite3.connect(path)) as connection:
                connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        starts = (tarry.start(bill, n, f"MARK{n}x" * drawn.randint(1, 60)) for n in range(3000))
        runs = dict(enumerate(await asyncio.gather(*starts)))
        await asyncio.gather(*(run.terminate() for run in runs.values()))
        gone = [runs.pop(n) for n in drawn.sample(range(3000), 2700)]
        rows = [await reading.run(client.store, run.run_id) for run in gone[1:]]
        await asyncio.gather(*(deleting.delete_rows(client.store, row, []) for row in rows))
        await query(sqlite_store, "PRAGMA wal_checkpoint(TRUNCATE)")
        assert scrubbing.pages_with_remains(path)  # so secure_delete alone is not enough
        await gone[0].delete()
        assert markers() == {*runs}
        assert has_maps or not scrubbing.pages_with_remains(path)
        for n, run in runs.items():
            assert f"MARK{n}x".encode() in (await run.events())[0].arguments
    assert await query(sqlite_store, "PRAGMA integrity_check") == [("ok",)]


async def test_remains_that_commits_make_during_the_search_are_removed(sqlite_store, monkeypatch):
    drawn, path, search = random.Random(1), path_of(sqlite_store), scrubbing.pages_with_remains
    loop = asyncio.get_running_loop()

    async def rebuild_pages():
        starts = (tarry.start(bill, n, "x" * drawn.randint(1, 600)) for n in range(2000))
        await asyncio.gather(*(run.terminate() for run in await asyncio.gather(*starts)))

    async with tarry.connect(sqlite_store):
        context = contextvars.copy_context()

        def search_and_be_overtaken(path):
            found = search(path)
            context.run(asyncio.run_coroutine_threadsafe, rebuild_pages(), loop).result()
            return found

        await (run := await tarry.start(bill, 1)).terminate()
        monkeypatch.setattr(scrubbing, "pages_with_remains", search_and_be_overtaken)
        await run.delete()
        await query(sqlite_store, "PRAGMA wal_checkpoint(TRUNCATE)")
        assert len(search(path)) <= 1  # the page of its own counter
    assert await query(sqlite_store, "PRAGMA integrity_check") == [("ok",)]


async def test_late_word_of_an_earlier_scrub_does_not_pass_for_a_later_one(sqlite_store):
    async with tarry.connect(sqlite_store) as client:
        first, second = [await tarry.start(bill, 1, marker) for marker in ("FIRST", "GONE")]
        await asyncio.gather(first.terminate(), second.terminate())
        await first.delete()
        await deleting.delete_rows(client.store, await reading.run(client.store, second.run_id), [])
        await client.store.call(NoteScrubbed(1))
        assert await deleting.scrub(client.store)
        assert not has(raw(sqlite_store), "GONE")
        assert not await deleting.scrub(client.store)


def test_free_page_that_looks_like_a_trees_spills_into_no_other(tmp_path):
    header = bytes(16) + (512).to_bytes(2)
    pages = header.ljust(512, b"\0") + bytes([13]).ljust(512, b"\0") + b"x" * 512
    (path := tmp_path / "file").write_bytes(pages)
    assert scrubbing.pages_with_remains(path) == []


async def test_deletes_beside_other_writers_damage_nothing(sqlite_store):
    async def churn(n):
        async with tarry.connect(sqlite_store):
            for round in range(15):
                runs = [await tarry.start(bill, n, f"GONE{round}" * 40) for _ in range(4)]
                await asyncio.gather(*map(result, runs))
                await asyncio.gather(*(run.delete() for run in runs))
            return await result(await tarry.start(bill, n))

    async with tarry.Worker(shop.wf, sqlite_store):
        assert await asyncio.gather(*map(churn, range(3))) == ["0 EUR", "1 EUR", "2 EUR"]
        assert not has(raw(sqlite_store), "GONE")
    assert await query(sqlite_store, "PRAGMA integrity_check") == [("ok",)]


async def test_command_deletes_what_it_may_and_says_why_not(store, cli):
    async with tarry.Worker(shop.wf, store):
        ended, waiting = await tarry.start(bill, 1, "GONE"), await tarry.start(collect, "t", 1)
        await result(ended)
        ran = await cli("delete", ended.run_id, waiting.run_id, code=1)
    assert (ran.stdout, "cannot be deleted" in ran.stderr) == (f"{ended.run_id} deleted\n", True)
    assert not has(raw(store), "GONE")
    assert ended.run_id in await cli.refusal("delete", ended.run_id)


@pytest.fixture
def entity(wf):
    @wf.step
    async def size(data: bytes) -> int:
        if not data:
            raise tarry.FatalError
        return len(data)

    @wf.workflow
    async def entity(first: bytes, lasting: bytes, round: int = 0) -> int:
        async with Note.wait("t") as hook:
            text = (await hook).text
            await size(marked.large(text) if text != "fail" else b"")
            if text != "end":
                await tarry.continue_as_new(b"", lasting or marked.large("lasting"), round + 1)
        return await size(lasting)

    return entity


async def stored(store):
    logs = await query(store, "SELECT DISTINCT log FROM tarry.log ORDER BY log")
    return [log for (log,) in logs], len(await query(store, "SELECT 1 FROM tarry.pieces"))


@pytest.mark.parametrize("key", [None, "k"])
async def test_worker_prunes_ended_runs_and_earlier_logs(wf, store, entity, key):
    keyed = entity.with_options(key=key)
    async with tarry.Worker([wf, shop.wf], store, prune_after="1 day") as worker:
        await result(await tarry.start(bill, 1))
        run = await tarry.start(keyed, marked.large("first"), b"")
        for n in range(25):
            await Note(f"note {n}").resume("t", wait=20)

        async def has_gone_on():
            return (await reading.run(worker.store, run.run_id)).log == 25

        await until(has_gone_on)
        assert await stored(store) == ([*range(26)], 27)
    async with tarry.Worker(wf, store, prune_after=0, max_resident=0):

        async def is_pruned():
            return await stored(store) == (([0, 25], 2) if key else ([25], 1))

        await until(is_pruned)
        assert [info.run_id for info in await all_runs()] == [run.run_id]
    async with tarry.Worker(wf, store):
        if key:  # the digests differ, so the first event is read
            assert await tarry.start(keyed, marked.large("first"), b"", 0) == run
            with pytest.raises(tarry.EntityConflictError, match="other arguments"):
                await tarry.start(keyed, b"", b"")
        await Note("end").resume("t")
        assert await result(run) == len(marked.large("lasting"))


async def test_retried_run_keeps_the_large_values_of_its_pruned_log(wf, store, entity):
    async with tarry.Worker(wf, store):
        run = await tarry.start(entity, b"", marked.large("lasting"))
        await Note("fail").resume("t", wait=20)
        await failure(run)
    async with tarry.connect(store) as client:
        await run.retry()
        async for _ in pruning.prune(client.store, 2**62):
            pass
        assert await stored(store) == ([1], 1)
        assert marked.large("lasting") in (await run.events())[0].arguments


async def test_prune_after_needs_a_unit_on_the_command_line(cli):
    assert "needs a unit" in await cli.refusal("worker", cli.app(shop.wf), "--prune-after", "30")
