import asyncio
from datetime import UTC, datetime, timedelta

import pytest

import tarry
from tarry.store.rules.starting import Start
from tarry.testing.virtual_clock import VirtualClock
from tests.support.composing import Note, cancellation, disturb, failure, listed, on_clock, several
from tests.support.waiting import result, types, until_logged

DAY = 86400 * 10**6


@pytest.fixture
def echo(wf):
    @wf.workflow
    async def echo(text: str = "hello") -> str:
        if text == "fail":
            raise ValueError(text)
        return (await Note.wait()).text if text == "wait" else text

    return echo


async def test_a_key_returns_the_first_run_however_it_ended(worker, echo):
    async def start_all():
        texts = ("done", "fail", "wait")
        return [await tarry.start(echo.with_options(key=text), text) for text in texts]

    async with worker():
        done, failed, cancelled = first = await start_all()
        assert await start_all() == first
        await cancelled.cancel()
        await asyncio.gather(result(done), failure(failed), cancellation(cancelled))
        assert await start_all() == first
        assert len(await listed()) == 3


async def test_racing_starts_of_one_key_make_one_run(worker, echo):
    keyed = echo.with_options(key="once")
    async with several(worker, 3) as workers:
        requests = [(each, Start(keyed.new_run((), {}, 0))) for each in workers * 5]
        run_ids = await asyncio.gather(*(each.store.call(start) for each, start in requests))
        assert set(run_ids) == {info.run_id for info in await listed()}
        assert len(set(run_ids)) == 1


async def test_a_key_refuses_other_arguments_but_not_another_spelling(wf, store, echo):
    @wf.workflow
    async def other(text: str = "hello") -> None: ...

    keyed = echo.with_options(key="k")
    async with tarry.connect(store):
        run = await tarry.start(keyed)
        assert await tarry.start(keyed, "hello") == await tarry.start(keyed, text="hello") == run
        with pytest.raises(tarry.EntityConflictError, match=run.run_id):
            await tarry.start(keyed, "goodbye")
        with pytest.raises(tarry.EntityConflictError, match="another workflow"):
            await tarry.start(other.with_options(key="k"))
        assert len(await listed()) == 1


async def test_a_key_takes_the_same_call_after_a_default_is_added(store, echo):
    @tarry.Workflows().workflow(name=echo.name)
    async def newer(text: str = "hello", loud: bool = False) -> None: ...

    keyed = newer.with_options(key="k")
    async with tarry.connect(store):
        run = await tarry.start(echo.with_options(key="k"), "hi")
        assert await tarry.start(keyed, "hi") == run
        with pytest.raises(tarry.EntityConflictError, match=run.run_id):
            await tarry.start(keyed, "hi", loud=True)


async def test_keys_are_per_namespace(store, echo):
    twin = tarry.Workflows(namespace="billing").workflow(echo.function)
    async with tarry.connect(store):
        runs = {await tarry.start(flow.with_options(key="k")) for flow in (echo, twin)}
        assert {info.run_id for info in await listed(key="k")} == {run.run_id for run in runs}
        assert len(runs) == 2


@pytest.mark.parametrize("key", [None, "k"])
async def test_a_start_whose_answer_is_lost_makes_one_run(store, echo, key):
    async with tarry.connect(store) as client:
        met = disturb(client, Start, ["lose", "fail"])
        run = await tarry.start(echo.with_options(key=key))
        assert met == ["lose", "fail"]
        assert [info.run_id for info in await listed()] == [run.run_id]


async def test_a_delayed_run_is_pending_until_its_time_also_across_workers(wf, worker):
    @wf.workflow
    async def when() -> datetime:
        return tarry.now()

    clock, begin = VirtualClock(100 * DAY), datetime(1970, 1, 1, tzinfo=UTC) + timedelta(100)
    async with on_clock(clock, worker):
        later = await tarry.start(when.with_options(delay="2 days"))
        dated = await tarry.start(when.with_options(delay=begin + timedelta(1)))
        assert await result(await tarry.start(when.with_options(delay=begin))) == begin
        assert [await later.status(), await dated.status()] == ["pending", "pending"]
    clock.move_to(101 * DAY)
    async with on_clock(clock, worker):
        assert await result(dated) == begin + timedelta(1)
        assert await later.status() == "pending"
        while clock.skip(102 * DAY):
            pass
        clock.move_to(102 * DAY)
        assert await result(later) == begin + timedelta(2)


async def test_a_delayed_run_that_is_cancelled_never_begins(worker, echo):
    async with worker():
        run = await tarry.start(echo.with_options(delay="1h"))
        await run.cancel()
        assert await types(run) == ["run_created", "run_cancelled"]


async def test_a_time_limit_counts_from_the_delay_and_cancels_with_clean_up(wf, worker):
    tidied = []

    @wf.step
    async def tidy() -> None:
        tidied.append(True)

    @wf.workflow
    async def patient() -> None:
        try:
            await Note.wait("t")
        finally:
            await tidy()

    clock = VirtualClock(100 * DAY)
    async with on_clock(clock, worker):
        run = await tarry.start(patient.with_options(delay="2d", timeout="1d"))
    clock.move_to(102 * DAY)
    async with on_clock(clock, worker):
        await until_logged(run, "hook_created")
    clock.move_to(103 * DAY)
    async with on_clock(clock, worker):
        assert "time limit" in (await cancellation(run)).reason
        (request,) = await until_logged(run, "cancel_requested")
    assert (request.time, tidied) == (103 * DAY, [True])


async def test_a_time_limit_spans_continue_as_new(wf, worker):
    @wf.workflow
    async def forever() -> None:
        await tarry.sleep("5ms")
        await tarry.continue_as_new()

    async with worker():
        run = await tarry.start(forever.with_options(timeout="50ms"))
        assert "time limit" in str(await cancellation(run))


async def test_a_payload_accepted_before_the_time_limit_beats_it(worker, echo):
    clock = VirtualClock(100 * DAY)
    async with on_clock(clock, worker) as first:
        run = await tarry.start(echo.with_options(timeout="1d"), "wait")
        (hook,) = await until_logged(run, "hook_created")
        await first.supervisor.stop()
        await Note("in time").resume(hook.token)
    clock.move_to(105 * DAY)
    async with on_clock(clock, worker):
        assert await result(run) == "in time"


async def test_options_add_up_and_leave_the_workflow_unchanged(store, echo):
    labelled = echo.with_options(key="k", attributes={"a": "1"})
    async with tarry.connect(store):
        await tarry.start(labelled.with_options(attributes={"b": "2"}))
        await tarry.start(echo)
        assert [(info.key, info.attributes) for info in await listed()] == [
            (None, {}),
            ("k", {"a": "1", "b": "2"}),
        ]
