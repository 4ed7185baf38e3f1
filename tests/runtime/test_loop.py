import asyncio
import contextvars
import json
import os
import subprocess
import sys

import pytest

import tarry
from tarry.runtime.loop import event_loop
from tests.runtime import asyncio_flows
from tests.runtime.asyncio_flows import OUTCOMES, Go, at_once, echo, is_right
from tests.support.waiting import result


def wrong_among(seen):
    return {name: seen[name] for name in OUTCOMES if not is_right(name, seen[name])}


async def test_asyncio_constructs_are_durable(worker):
    async with worker(asyncio_flows.wf):
        runs = {name: await tarry.start(flow) for name, flow in asyncio_flows.wf.workflows.items()}
        assert wrong_among({name: await result(run) for name, run in runs.items()}) == {}


def test_asyncio_constructs_replay_alike_in_processes_with_other_hash_seeds(store):
    for stage, allocator in enumerate(["pymalloc", "malloc", "pymalloc_debug"]):
        done = subprocess.run(
            [sys.executable, "-P", asyncio_flows.__file__, store, str(stage), "2"],
            env=os.environ | {"PYTHONHASHSEED": str(stage + 1), "PYTHONMALLOC": allocator},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    assert wrong_among(json.loads(done.stdout)) == {}


async def in_a_thread():
    await asyncio.to_thread(print)


async def in_an_executor():
    await asyncio.get_running_loop().run_in_executor(None, print)


async def in_a_process():
    await asyncio.create_subprocess_exec(sys.executable, "-c", "")


async def on_a_socket():
    await asyncio.open_unix_connection("no-such-socket")


async def on_a_signal():
    asyncio.get_running_loop().add_signal_handler(0, print)


async def waits_for_gathers():
    await asyncio.wait([asyncio.gather(echo(1)), asyncio.gather(echo(2))])


async def waits_for_bare_futures():
    await asyncio.wait([asyncio.Future(), asyncio.Future()])


async def completes_a_set():
    list(asyncio.as_completed({echo(1)}))


async def completes_an_iterator():
    list(asyncio.as_completed(map(echo, range(1))))


async def completes_a_mixture():
    list(asyncio.as_completed([*await finished_tasks(), echo(1)]))


async def finished_tasks():
    return (await asyncio.wait([asyncio.create_task(at_once(n)) for n in range(2)]))[0]


REFUSED = {
    in_a_thread: "uses a thread",
    in_an_executor: "uses a thread",
    in_a_process: "starts a process",
    on_a_socket: "uses the network",
    on_a_signal: "handles a signal",
    waits_for_gathers: "Await that inside a task",
    waits_for_bare_futures: "Await that inside a task",
    completes_a_set: "Give it a list",
    completes_an_iterator: "Give it a list",
    completes_a_mixture: "mixed with coroutines",
}


async def test_a_use_that_cannot_replay_is_refused_at_its_line(wf, worker):
    flows = {wf.workflow(body): advice for body, advice in REFUSED.items()}
    async with worker():
        for flow, advice in flows.items():
            with pytest.raises(tarry.WorkflowRunFailedError, match=advice) as failed:
                await result(await tarry.start(flow))
            assert type(failed.value.error) is tarry.NondeterminismError
            assert f"{__file__}:{flow.function.__code__.co_firstlineno + 1}" in str(failed.value)


async def test_a_body_that_spins_on_the_loop_fails(wf, worker, monkeypatch):
    monkeypatch.setattr(event_loop, "_ROUNDS_WITHOUT_SUSPENDING", 100)

    @wf.workflow
    async def flow():
        task = asyncio.create_task(echo(1))
        while not task.done():
            await asyncio.sleep(0)

    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError, match="spins without waiting"):
            await result(await tarry.start(flow))


async def test_a_body_has_its_own_tasks_and_context_variables(wf, worker):
    user = contextvars.ContextVar("user", default="nobody")

    async def in_a_task():
        inherited = user.get()
        user.set("task")
        return inherited

    @wf.workflow
    async def flow():
        at_first, me = user.get(), asyncio.current_task()
        user.set("body")
        inherited = await asyncio.create_task(in_a_task())
        await echo(1)
        return [at_first, inherited, user.get(), asyncio.all_tasks() == {me}]

    user.set("the worker's")
    async with worker():
        assert await result(await tarry.start(flow)) == ["nobody", "body", "body", True]


async def test_a_race_is_won_by_the_same_side_on_replay(wf, worker):
    slow_may_end = asyncio.Event()

    @wf.step
    async def slow():
        await slow_may_end.wait()
        return "slow"

    @wf.workflow
    async def flow():
        first, second = asyncio.as_completed([slow(), echo("quick")])
        order = [await first]
        await Go.wait("first is in")
        order.append(await second)
        await echo(order)
        return order

    async with worker():
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("first is in", wait=10)
        slow_may_end.set()
        await Go().resume("first is in")
        assert await result(run) == ["quick", "slow"]


async def test_a_task_whose_error_nobody_takes_does_not_fail_the_run(wf, worker):
    async def fails():
        raise KeyError("lost")

    @wf.workflow
    async def flow():
        task = asyncio.create_task(fails())
        return [await echo(1), task.done()]

    async with worker():
        assert await result(await tarry.start(flow)) == [1, True]


async def test_workflows_run_under_a_worker_on_uvloop(sqlite_store):
    import uvloop

    async def main():
        async with tarry.Worker(asyncio_flows.wf, sqlite_store, max_resident=0):
            flows = asyncio_flows.wf.workflows
            return {name: await result(await tarry.start(flows[name])) for name in flows}

    assert wrong_among(await asyncio.to_thread(uvloop.run, main())) == {}
