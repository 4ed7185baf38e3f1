"""A step that goes through the store still does all that a step does."""

import asyncio
import os
from contextlib import suppress

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.custody import Fence
from tarry.store.rows import RunRow
from tarry.store.rules.dispatch import TakeSteps
from tarry.store.rules.leases import Reap
from tarry.store.rules.ownership import Take, give
from tarry.store.rules.releasing import Release
from tarry.testing import Environment
from tarry.testing.virtual_clock import VirtualClock
from tests.store.support import Apply, renewal
from tests.support.composing import Note, cancellation, failure, on_clock
from tests.support.deploys import release, until_unowned
from tests.support.queues import until_nothing_is_left, until_waiting
from tests.support.waiting import result, types, until, until_logged, until_status


@pytest.fixture
def on_gpu(wf, gate):
    @wf.step(queue="gpu", concurrency=1)
    async def on_gpu(label: str) -> str:
        await gate.pass_through(label)
        return label

    return on_gpu


@pytest.fixture
def flow(wf, on_gpu):
    @wf.workflow
    async def flow(labels: str) -> list[str]:
        return await asyncio.gather(*map(on_gpu, labels))

    return flow


async def test_a_queues_worker_takes_its_steps_and_nothing_else(wf, worker, store):
    steps, where = tarry.Workflows(), {}

    @steps.step(queue="gpu")
    async def render(data: bytes) -> bytes:
        where["render"] = tarry.client.connection.current()
        await tarry.set_attributes(by=tarry.get_workflow_metadata().workflow_name)
        await tarry.get_writable().write(info := tarry.get_step_metadata().checkpoint)
        if info is None:
            tarry.heartbeat("half")
            raise tarry.RetryableError("again", retry_after=0)
        return data[::-1]

    @wf.step
    async def plain() -> None:
        where["plain"] = tarry.client.connection.current()

    @wf.workflow
    async def flow(data: bytes) -> bytes:
        await plain()
        return await render(data)

    data = os.urandom(3 * 2**20)
    async with worker([wf, steps], queues=["gpu"]) as idle:
        run = await tarry.start(flow, data)
        assert (await idle.health()).workflows == []
    async with worker() as usual:
        await until_logged(run, "step_queued")
        async with worker(steps, queues=["gpu"]) as special:
            assert await result(run) == data[::-1]
        assert where == {"plain": usual, "render": special}
        assert await run.attributes() == {"by": "flow"}
        assert await run.readable().whole() == [None, "half"]
        await until_nothing_is_left(store)


async def test_an_idle_worker_takes_what_waits_for_anothers_slots(wf, worker, gate, store):
    @wf.step
    async def slow() -> None:
        await gate.pass_through(tarry.client.connection.current())

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(*(slow() for _ in range(6)))

    async with worker(max_steps=1) as busy:
        run = await tarry.start(flow)
        await until_waiting(store, 5)
        async with worker(max_steps=2) as idle:
            await gate.reached(3)
            assert gate.inside == {busy: 1, idle: 2}
            gate.let_out()
            await result(run)
        await until(lambda: not busy.supervisor.gates.slots.is_congested)


async def test_a_step_whose_timeout_passed_in_an_outage_never_begins(wf, worker, on_gpu, gate):
    @wf.workflow
    async def flow() -> str:
        with suppress(TimeoutError):
            return await asyncio.wait_for(on_gpu("charge"), 60)
        return "payment failed"

    clock = VirtualClock(10**15)
    async with on_clock(clock, worker):
        run = await tarry.start(flow)
        await until_logged(run, "step_queued")
    clock.move_to(clock.now() + 61 * SECOND)
    async with on_clock(clock, lambda **more: worker(queues=["gpu"], **more)) as special:
        await until_waiting(special._location, 0)
        async with on_clock(clock, worker):
            assert await result(run) == "payment failed"
    assert gate.began == []


async def test_a_step_that_is_given_up_leaves_the_line(wf, worker, on_gpu, store):
    @wf.workflow
    async def flow() -> None:
        step = asyncio.create_task(on_gpu("a"))
        hook = Note.wait("t")
        await hook
        step.cancel()
        await hook

    async with worker():
        run = await tarry.start(flow)
        await until_waiting(store, 1)
        await Note().resume("t")
        await until_nothing_is_left(store)
        assert await types(run, "step") == ["step_queued", "step_unqueued"]


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
async def test_a_cancellable_step_on_another_worker_is_stopped(wf, worker, gate, store, stop):
    @wf.step(queue="gpu", concurrency=1, cancellable=True)
    async def long() -> None:
        await gate.pass_through("a")

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(long(), long())

    async with worker(queues=["gpu"]), worker():
        run = await tarry.start(flow)
        await until_logged(run, "step_started")
        await gate.reached()
        await getattr(run, stop)()
        await cancellation(run)
        await until_nothing_is_left(store)
    assert (gate.began, +gate.inside) == (["a"], {})


async def test_a_cancel_waits_for_the_running_step_and_no_other_begins(worker, flow, gate):
    async with worker(queues=["gpu"]), worker():
        run = await tarry.start(flow, "abc")
        await gate.reached()
        await run.cancel()
        await until_logged(run, "cancel_requested")
        gate.let_out()
        await cancellation(run)
        assert "step_completed" in await types(run)
    assert gate.began == ["a"]


async def test_a_paused_runs_steps_make_way_and_come_back(worker, flow, gate, store):
    async with worker(queues=["gpu"]), worker():
        paused = await tarry.start(flow, "abc")
        await gate.reached()
        await paused.pause()
        await until_waiting(store, 0)
        with pytest.raises(tarry.EntityConflictError, match="is running"):
            await paused.rewind(1, force=True)
        gate.let_out()
        await until_logged(paused, "step_completed")
        assert await result(await tarry.start(flow, "xy")) == [*"xy"]
        await paused.unpause()
        assert await result(paused) == [*"abc"]
    assert gate.began == [*"axybc"]


async def test_a_retry_queues_again_what_was_waiting(wf, worker, on_gpu, gate, store):
    outage = [None]

    @wf.step(max_retries=0)
    async def fragile() -> None:
        await gate.reached()
        if outage:
            raise ConnectionError(outage.pop())

    @wf.workflow
    async def flow() -> list:
        return await asyncio.gather(on_gpu("a"), on_gpu("b"), fragile())

    async with worker(queues=["gpu", "default"]):
        run = await tarry.start(flow)
        await failure(run)
        await until_waiting(store, 0)
        gate.let_out()
        await run.retry()
        assert await result(run) == ["a", "b", None]
        await until_nothing_is_left(store)
    assert sorted(gate.began) == [*"aab"]


async def test_an_outcome_for_the_last_log_does_not_reach_the_next(wf, worker, on_gpu, gate):
    @wf.workflow
    async def flow(label: str) -> str:
        step = asyncio.create_task(on_gpu(label))
        if label == "old":
            await Note.wait("t")
            await tarry.continue_as_new("new")
        return await step

    async with worker(queues=["gpu", "default"]):
        run = await tarry.start(flow, "old")
        await gate.reached()
        await Note().resume("t")
        await until_logged(run, "hook_carried")
        gate.let_out()
        assert await result(run) == "new"
    assert gate.began == ["old", "new"]


@pytest.mark.parametrize("mistake", ["renamed step", "changed parameter"])
async def test_a_bad_deploy_fails_no_step_that_waits(worker, store, gate, mistake):
    def build(name, is_bad):
        async def good(label: str) -> None:
            await gate.pass_through(label)

        async def bad(other: str) -> None: ...

        async def body(label: str) -> None:
            await step(label)

        wf = release(body)
        step = wf.step(name=name, concurrency=1)(bad if is_bad else good)
        return wf

    good = build("step", False)
    bad = build("other", False) if mistake == "renamed step" else build("step", True)
    async with worker(good, build="good"):
        runs = [await tarry.start(good.workflows["flow"], label) for label in "abc"]
        await until_waiting(store, 2)
    gate.let_out()
    async with worker(bad, build="bad", stall_limit="1d"):
        for run in runs:
            await until_status(run, "stalled")
            await until_unowned(store, run)
    async with worker(good, build="good"):
        await asyncio.gather(*map(result, runs))


async def test_a_test_environment_serves_every_queue_and_mocks_its_steps(wf, flow, on_gpu):
    async with Environment(wf) as env:
        env.mock(on_gpu, lambda label: label.upper())
        assert await result(await tarry.start(flow, "ab")) == ["A", "B"]


async def test_a_step_that_is_taken_as_its_worker_stops_loses_no_attempt(wf, worker, gate):
    @wf.step(queue="gpu", max_retries=0)
    async def charge() -> None:
        await gate.pass_through("charge")

    @wf.workflow
    async def flow() -> None:
        await charge()

    gate.let_out()
    async with worker():
        async with worker(queues=["gpu"]) as stopping:
            transact, answers = stopping.store.backend.transact, []

            def answer_takes_late(work, done):
                is_take = any(isinstance(each, TakeSteps) for each in work.requests)
                transact(
                    work, (lambda outcome: answers.append((done, outcome))) if is_take else done
                )

            async def answer_once_it_drains():
                await until(lambda: stopping.supervisor.lease.is_draining)
                answers[0][0](answers[0][1])

            stopping.store.backend.transact = answer_takes_late
            run = await tarry.start(flow)
            await until(lambda: answers)
            answering = asyncio.create_task(answer_once_it_drains())
        await answering
        async with worker(queues=["gpu"]):
            await result(run)
    assert gate.began == ["charge"]


async def test_a_paused_run_whose_worker_is_gone_logs_a_steps_start_before_its_end(
    wf, store, on_gpu, gate
):
    @wf.workflow
    async def flow() -> str:
        return await on_gpu("a")

    async with tarry.Worker(wf, store):
        run = await tarry.start(flow)
        await until_logged(run, "step_queued")
    async with tarry.Worker(wf, store, queues=["gpu"]) as special:
        await gate.reached()
        await special.store.call(renewal("dead"))
        await special.store.call(Take("dead", ("flow",), 1))
        await run.pause()
        await special.store.call(Reap("dead"))
        gate.let_out()
        await until_logged(run, "step_completed")
        assert await types(run, "step") == ["step_queued", "step_started", "step_completed"]
        await run.unpause()
    async with tarry.Worker(wf, store):
        assert await result(run) == "a"


async def test_a_run_that_is_paused_as_its_worker_lets_it_go_leaves_the_line(worker, flow, store):
    async with worker():
        run = await tarry.start(flow, "ab")
        await until_waiting(store, 2)
    async with tarry.connect(store) as client:
        await client.store.call(renewal("slow"))
        await client.store.call(Apply(lambda tx: give(tx, tx.get(RunRow, run.run_id), "slow")))
        fence = Fence.of(await reading.run(client.store, run.run_id))
        await run.pause()
        await client.store.call(Release(fence, None))
    await until_nothing_is_left(store)
