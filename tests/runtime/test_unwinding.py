"""What becomes of a body's tasks, generators and `finally` blocks as it ends or leaves memory."""

import asyncio
import gc
import logging
import warnings
import weakref
from dataclasses import dataclass

import pytest

import tarry
from tests.support.waiting import result, types, until, until_logged

steps = tarry.Workflows()


@dataclass
class Go(tarry.BaseHook):
    pass


@steps.step
async def echo(value):
    return value


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_leftover_tasks_and_generators_are_cleaned_up_before_the_result(wf, worker):
    @wf.workflow
    async def flow():
        cleaned = []

        async def task():
            try:
                async with Go.wait("task") as hook:
                    await hook
            finally:
                cleaned.append("task")

        async def generator():
            try:
                async with Go.wait("generator"):
                    yield
            finally:
                cleaned.append("generator")

        left = asyncio.create_task(task())
        await anext(generator())
        await echo(left.done())
        return cleaned

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == ["task", "generator"]
        assert (await types(run))[-3:] == ["hook_disposed", "hook_disposed", "run_completed"]


@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
async def test_a_leftover_task_cannot_hold_the_run_open_or_start_a_step(wf, worker, fails):
    async def stubborn():
        try:
            await asyncio.Event().wait()
        finally:
            await echo("too late")

    @wf.workflow
    async def flow():
        tasks = [asyncio.create_task(stubborn())]
        await tarry.sleep(0.001)
        tasks.append(asyncio.create_task(echo("never started")))
        return 1 / (not fails)

    async with worker():
        run = await tarry.start(flow)
        await asyncio.gather(result(run), return_exceptions=True)
        assert await run.status() == ("failed" if fails else "completed")
        assert await types(run, "step") == []


@pytest.mark.usefixtures("no_collector")
async def test_a_dropped_body_unwinds_at_once_and_leaves_no_trace(wf, worker, capfd, caplog):
    entered, unwound = [], []

    @wf.workflow
    async def child():
        pass

    async def attempt(call):
        entered.append(call)
        try:
            await asyncio.Event().wait()
        finally:
            unwound.append(call)
            tarry.logger.warning("unwinding")
            await call()
            unwound.append("it went through")

    async def generator():
        entered.append(generator)
        try:
            yield
        finally:
            unwound.append(generator)
            await echo("from a generator")

    async def new_hook():
        await Go.wait("new")

    @wf.workflow
    async def flow():
        for_later = [echo(1), tarry.sleep(1), new_hook()]
        await anext(generator())
        async with Go.wait("held"), asyncio.timeout(3600), asyncio.TaskGroup() as group:
            for call in (
                lambda: echo(1),
                lambda: tarry.sleep(1),
                lambda: tarry.start(child),
                lambda: tarry.set_attributes(late="yes"),
                lambda: Go().resume("held"),
                new_hook,
            ):
                group.create_task(attempt(call))
        await asyncio.gather(*for_later)

    gc.collect()
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.WARNING):
        warnings.simplefilter("always")
        async with worker():
            run = await tarry.start(flow)
            await until_logged(run, "wait_created")
        assert entered and sorted(map(id, unwound)) == sorted(map(id, entered))
        gc.collect()
    assert len(unwound) == len(entered)
    assert ([str(each.message) for each in warned], caplog.messages) == ([], [])
    assert capfd.readouterr() == ("", "")
    async with worker([]):
        assert await types(run) == ["run_created", "run_started", "hook_created", "wait_created"]
        assert (await tarry.get_hook_by_token("held")).run_id == run.run_id
        assert [info.run_id async for info in tarry.list_runs()] == [run.run_id]


async def test_a_dropped_body_is_not_caught_as_an_error_or_a_cancel(wf, worker):
    caught = []

    @wf.workflow
    async def flow():
        try:
            await Go.wait("go")
        except (Exception, asyncio.CancelledError) as error:
            caught.append(error)
        return "resumed"

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with worker():
        await Go().resume("go")
        assert await result(run) == "resumed"
    assert caught == []


@pytest.mark.usefixtures("no_collector")
async def test_a_running_step_goes_on_when_its_body_is_dropped_and_freed(wf, store):
    calls, locals_seen, may_end = [], [], asyncio.Event()

    class Local:
        pass

    @wf.step(cancellable=True)
    async def slow():
        calls.append("began")
        await may_end.wait()
        return "done"

    @wf.workflow
    async def flow():
        local = Local()
        locals_seen.append(weakref.ref(local))
        return await slow()

    async with tarry.Worker(wf, store, max_resident=0):
        run = await tarry.start(flow)
        await until(lambda: calls and locals_seen[0]() is None)
        may_end.set()
        assert await result(run) == "done"
        assert await types(run, "step") == ["step_started", "step_completed"]
    assert calls == ["began"]
