"""A run that fails, or first stalls, starts its `on_failure` workflow in the same commit."""

import pytest

import tarry
from tests.application.shop import Paid, all_runs
from tests.support.composing import failure
from tests.support.waiting import result, until, until_logged, until_status


@pytest.fixture
def told():
    return []


@pytest.fixture
def alerts(told):
    alerts = tarry.Workflows()

    @alerts.step
    async def page(info) -> None:
        told.append(info)

    @alerts.workflow
    async def alert(run: tarry.RunInfo) -> None:
        await page(run)

    alerts.alert = alert
    return alerts


async def test_handler_gets_the_runs_facts_and_error(worker, alerts, told):
    wf = tarry.Workflows(on_failure=alerts.alert)

    @wf.workflow
    async def flow(fails: bool) -> None:
        if fails:
            raise LookupError("no such card")

    @wf.workflow(on_failure=None)
    async def quiet() -> None:
        raise LookupError

    async with worker([wf, alerts]):
        await result(await tarry.start(flow, False))
        await (await tarry.start(flow.with_options(delay=60), True)).cancel()
        await failure(await tarry.start(quiet))
        run = await tarry.start(flow.with_options(key="k", attributes={"team": "red"}), True)
        await failure(run)
        (handler,) = await all_runs(alerts.alert)
        await result(tarry.get_run(handler.run_id))
        assert told == [await run.info()]
        assert (repr(told[0].error), told[0].status) == ("LookupError('no such card')", "failed")
        await run.delete()
        assert await tarry.get_run(handler.run_id).status() == "completed"


async def test_stall_is_told_once_and_its_failure_again(store, alerts, told):
    def release(token):
        wf = tarry.Workflows()

        @wf.workflow(on_failure=tarry.workflow_ref("alert"))
        async def flow() -> None:
            await Paid.wait(token)

        return [wf, alerts]

    async with tarry.Worker(release("t"), store):
        run = await tarry.start(tarry.workflow_ref("flow"))
        await until_logged(run, "hook_created")
    for build in ("second", "third"):
        async with tarry.Worker(release("changed"), store, build=build):
            await (Paid(1).resume("t") if build == "second" else run.retry())
            await until_status(run, "stalled")
            await until(lambda: told)
    async with tarry.Worker(release("changed"), store, stall_limit=0):
        await failure(run)
        await until(lambda: len(told) == 2)
        assert len(await all_runs(alerts.alert)) == 2
    assert [(each.status, each.error_code) for each in told] == [
        ("stalled", "REPLAY_DIVERGENCE"),
        ("failed", "REPLAY_DIVERGENCE"),
    ]


async def test_neither_a_handler_nor_what_it_starts_has_one(worker):
    wf = tarry.Workflows(on_failure=tarry.workflow_ref("alert"))

    @wf.workflow
    async def broken() -> None:
        raise LookupError

    @wf.step(concurrency=1)
    async def start_from_a_step() -> tarry.Run:
        return await tarry.start(broken)

    @wf.workflow
    async def alert(info: tarry.RunInfo) -> None:
        for run in (
            await tarry.start(broken.with_options(detached=True)),
            await start_from_a_step(),
        ):
            with pytest.raises(tarry.WorkflowRunFailedError):
                await run.return_value()
        raise KeyError

    async with worker(wf):
        await failure(await tarry.start(broken))
        (handler,) = await all_runs(alert)
        assert isinstance((await failure(tarry.get_run(handler.run_id))).error, KeyError)
        assert [info.status for info in await all_runs()] == ["failed"] * 4


async def test_handler_that_cannot_take_the_info_does_not_withhold_the_failure(wf, worker, caplog):
    @wf.workflow
    async def wrong(count: int) -> None: ...

    @wf.workflow(on_failure=wrong)
    async def flow() -> None:
        raise LookupError

    async with worker():
        assert isinstance((await failure(await tarry.start(flow))).error, LookupError)
    assert "on_failure_refused" in caplog.text


def test_wrong_handler_is_refused_where_it_is_given(wf, alerts):
    @wf.workflow
    async def takes_nothing() -> None: ...

    for handler, cause in [
        (print, "takes a workflow"),
        (takes_nothing, "RunInfo"),
        (alerts.alert.with_options(key="k"), "no key"),
    ]:
        with pytest.raises(tarry.UsageError, match=cause):
            tarry.Workflows(on_failure=handler)


async def test_worker_warns_of_a_handler_that_none_has_had(store, alerts, caplog):
    def handled_by(name):
        wf = tarry.Workflows(on_failure=tarry.workflow_ref(name))

        @wf.workflow
        async def flow() -> None: ...

        return wf

    async with tarry.Worker(alerts, store), tarry.Worker(handled_by("alert"), store):
        assert "on_failure_unknown" not in caplog.text
    async with tarry.Worker(handled_by("alrt"), store):
        assert "on_failure_unknown workflow='alrt'" in caplog.text
