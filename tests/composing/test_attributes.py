import pytest

import tarry
from tarry.model import bounds
from tarry.store.rules.leases import Reap
from tests.support.composing import MISHAPS, Latch, Note, failure, listed, see_through
from tests.support.waiting import result, types, until, until_logged


async def test_a_body_and_its_steps_set_and_remove_attributes(wf, worker):
    @wf.step
    async def label() -> None:
        await tarry.set_attributes({"by step": "yes"}, phase="charging")
        await tarry.remove_attributes("initial")

    @wf.workflow
    async def flow() -> dict[str, str]:
        await tarry.set_attributes(customer="c1", phase="new")
        await label()
        await Note.wait("t")
        await tarry.set_attributes(phase="done")
        await tarry.remove_attributes("customer", "never set")
        return await tarry.get_run(tarry.get_workflow_metadata().run_id).attributes()

    async with worker():
        run = await tarry.start(flow.with_options(attributes={"initial": ""}))
        await until_logged(run, "hook_created")
        assert await run.attributes() == {"customer": "c1", "phase": "charging", "by step": "yes"}
        assert len(await listed(attributes={"phase": "charging"})) == 1
        await Note().resume("t")
        assert await result(run) == await run.attributes() == {"phase": "done", "by step": "yes"}
        for gone in ({"phase": "charging"}, {"customer": "c1"}, {"initial": ""}):
            assert await listed(attributes=gone) == []


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_each_write_is_made_once_and_the_index_follows(wf, store, worker, mishap):
    @wf.workflow
    async def flow() -> None:
        for phase in "aba":
            await tarry.set_attributes(phase=phase)

    async with tarry.connect(store):
        run = await tarry.start(flow)
        await see_through(mishap, worker, run)
        assert await types(run, "attributes") == ["attributes_set"] * 3
        assert [len(await listed(attributes={"phase": phase})) for phase in "ab"] == [1, 0]


async def test_a_step_on_a_replaced_worker_cannot_overwrite_attributes(wf, worker):
    latch, outcomes = Latch(), []

    @wf.step
    async def pay() -> None:
        if tarry.get_step_metadata().attempt == 1:
            await latch.hold()
            try:
                outcomes.append(await tarry.set_attributes(phase="stale"))
            except tarry.EntityConflictError as error:
                outcomes.append(error)

    @wf.workflow
    async def flow() -> None:
        await pay()
        await tarry.set_attributes(phase="paid")
        await Note.wait("t")

    async with worker() as stale:
        run = await tarry.start(flow)
        await latch.reached()
        stale.supervisor.lease.begin_draining(announce=False)  # so it does not take the run back
        async with worker() as fresh:
            await fresh.store.call(Reap(stale.store.id))
            await until_logged(run, "hook_created")
            latch.open()
            await until(lambda: outcomes)
            assert await run.attributes() == {"phase": "paid"}
    assert "another worker" in str(outcomes[0])


async def test_past_a_limit_the_body_gets_an_error_and_nothing_is_written(wf, worker):
    full = {"é" * 256: "é" * 128} | {str(n): "" for n in range(63)}

    @wf.workflow
    async def flow() -> list[str]:
        await tarry.set_attributes(full)
        errors = []
        for changes in ({"0": "x", "more": ""}, {"0": "é" * 129}, {"k" * 257: ""}, {"$own": ""}):
            try:
                await tarry.set_attributes(changes)
            except tarry.FatalError as error:
                errors.append(str(error))
        await tarry.sleep(0)
        return errors

    async with worker():
        run = await tarry.start(flow)
        causes = ("65 attributes; the limit is 64", "258 bytes", "257 characters", "reserved")
        assert all(cause in error for cause, error in zip(causes, await result(run), strict=True))
        assert await run.attributes() == full


@pytest.mark.parametrize("changed", [{"phase": "other"}, {}], ids=["changed", "deleted"])
async def test_a_changed_write_diverges(worker, changed):
    def deploy(attributes):
        app = tarry.Workflows()

        @app.workflow
        async def flow() -> None:
            await tarry.set_attributes(attributes)
            await Note.wait("t")

        return app, flow

    app, flow = deploy({"phase": "first"})
    async with worker(app):
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with worker(deploy(changed)[0]):
        await Note().resume("t")
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
        assert await run.attributes() == {"phase": "first"}


async def test_awkward_text_is_matched_exactly(wf, store):
    @wf.workflow
    async def flow() -> None: ...

    texts = ["a", "A", "a ", "%", "_", "' OR 1=1 --", '"', "\\", "é", "e\u0301", "\n", "🙂"]
    async with tarry.connect(store):
        runs = [await tarry.start(flow.with_options(key=t, attributes={t: t})) for t in texts]
        for text, run in zip(texts, runs, strict=True):
            for found in (await listed(attributes={text: text}), await listed(key=text)):
                assert [info.run_id for info in found] == [run.run_id]
            assert await listed(workflow=text) == []


async def test_every_mix_of_filters_lists_newest_first_and_in_pages(wf, store, monkeypatch):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", 3)

    async def body() -> None: ...

    flows = [wf.workflow(name="even")(body), tarry.Workflows("ns").workflow(name="odd")(body)]
    async with tarry.connect(store):
        runs = []
        for n in range(24):
            labels = {"third": str(n % 3), "fifth": str(n % 5)}
            runs.append(await tarry.start(flows[n % 2].with_options(key=f"{n}", attributes=labels)))
        for run in runs[:12]:
            await run.cancel()
        numbers = {run.run_id: n for n, run in enumerate(runs)}

        async def found(**filters):
            return [numbers[info.run_id] for info in await listed(**filters)]

        for filters, matches in [
            ({}, lambda n: True),
            ({"status": "cancelled"}, lambda n: n < 12),
            ({"status": "failed"}, lambda n: False),
            ({"workflow": flows[0]}, lambda n: n % 2 == 0),
            ({"workflow": "ns/odd", "status": "pending"}, lambda n: n % 2 and n >= 12),
            ({"attributes": {"third": "0"}}, lambda n: n % 3 == 0),
            ({"attributes": {"third": "0", "fifth": "0"}}, lambda n: n % 15 == 0),
            ({"attributes": {"third": "1"}, "workflow": "even"}, lambda n: n % 6 == 4),
            ({"key": "7"}, lambda n: n == 7),
            ({"key": "7", "status": "pending"}, lambda n: False),
        ]:
            expected = [n for n in reversed(range(24)) if matches(n)]
            assert await found(**filters) == expected
            assert await found(**filters, limit=0) == []
            page = await listed(**filters, limit=2)
            assert [numbers[info.run_id] for info in page] == expected[:2]
            for after in (page[-1], page[-1].run_id) if page else ():
                assert await found(**filters, after=after, limit=5) == expected[2:7]

        ended, waiting = (await listed(key="1"))[0], (await listed(key="12"))[0]
        assert (ended.workflow, ended.status, ended.key) == ("ns/odd", "cancelled", "1")
        assert ended.attributes == {"third": "1", "fifth": "1"}
        assert ended.created_at < waiting.created_at < ended.ended_at
        assert waiting.ended_at is None


@pytest.mark.parametrize("at_one_time", [1, 25])
async def test_rare_matches_of_two_common_filters_are_all_found(
    wf, store, monkeypatch, at_one_time
):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", 2)

    async def body() -> None: ...

    flows, wanted = [wf.workflow(name=name)(body) for name in "ab"], []
    async with tarry.connect(store) as client:
        began = client.store.clock.now()
        for n in range(200):
            monkeypatch.setattr(client.store.clock, "now", lambda n=n: began + n // at_one_time)
            is_rare = n in (0, 2, 90, 92, 94, 150)
            labels = {"team": "red" if n % 2 or is_rare else "blue"}
            run = await tarry.start(flows[n % 2].with_options(attributes=labels))
            wanted += [run.run_id] * is_rare
        found = await listed(workflow="a", attributes={"team": "red"})
    assert sorted(info.run_id for info in found) == sorted(wanted)


async def test_a_run_that_changes_status_during_a_listing_is_not_lost(wf, store, monkeypatch):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", 1)

    @wf.workflow
    async def flow() -> None: ...

    async with tarry.connect(store):
        older, newer = await tarry.start(flow), await tarry.start(flow)
        found = tarry.list_runs()
        assert (await anext(found)).run_id == newer.run_id
        await older.cancel()
        assert [info.run_id async for info in found] == [older.run_id]
