import asyncio
import inspect
import logging
import traceback
from datetime import timedelta

import pytest

import tarry
from tests.support.waiting import result, types, until_logged


async def test_time_and_chance_are_the_same_on_replay_and_differ_between_runs(wf, worker):
    @wf.step
    async def echo(value):
        return value

    @wf.workflow
    async def flow():
        drawn = []
        for _ in range(2):
            sample = [tarry.now(), tarry.time_ns(), tarry.random().random(), tarry.uuid4()]
            drawn.append(await echo(sample))
        return drawn

    async with worker():
        run, other = await tarry.start(flow), await tarry.start(flow)
        first, second = await result(run)
        samples, log = [first, second, *await result(other)], await run.events()
    assert [first[0], second[0]] == [max(event.at for event in log[:n]) for n in (2, 4)]
    assert first[0].utcoffset() == timedelta(0)
    assert first[1] == round(first[0].timestamp() * 1e6) * 1000
    assert len({each[2] for each in samples}) == len({each[3] for each in samples}) == 4
    assert first[3].version == 4


async def test_sleep_takes_each_kind_of_duration_and_does_not_round(wf, worker):
    @wf.workflow
    async def flow():
        began = tarry.now()
        for duration in (0.0015, "1500us", timedelta(microseconds=1500)):
            await tarry.sleep(duration)
        await tarry.sleep(began - timedelta(days=1))
        assert tarry.now() - began >= timedelta(microseconds=4500)
        await tarry.sleep(began.replace(year=3000, month=1, day=1))

    async with worker():
        *short, _, last = await until_logged(await tarry.start(flow), "wait_created", 5)
    assert [event.deadline - event.time for event in short] == [1500] * 3
    assert last.deadline // 10**6 // 86400 == 376200


async def test_a_mistyped_sleep_raises_in_the_body_and_writes_nothing(wf, worker):
    @wf.workflow
    async def flow():
        await tarry.sleep("5 minuets")

    async with worker():
        run = await tarry.start(flow)
        with pytest.raises(tarry.WorkflowRunFailedError, match=r"UsageError.*minuets"):
            await result(run)
        assert await types(run, "wait") == []


async def test_metadata_names_the_run_and_stays_the_same_across_attempts(wf, worker):
    attempts = []

    @wf.step(backoff=0)
    async def step():
        attempts.append(tarry.get_step_metadata())
        assert len(attempts) > 1
        return vars(tarry.get_workflow_metadata())

    @wf.workflow
    async def flow():
        return [vars(tarry.get_workflow_metadata()), await step(), await step()]

    async with worker():
        run = await tarry.start(flow)
        seen, started = await result(run), (await run.events())[1]
    known = {"run_id": run.run_id, "workflow_name": "flow", "started_at": started.at}
    assert seen == [known | {"scheduled_for": None}] * 3
    first, second, other = attempts
    assert (first.run_id, first.step_name, first.attempt) == (run.run_id, "step", 1)
    assert vars(second) == vars(first) | {"attempt": 2}
    assert other.step_id != first.step_id and other.attempt == 1


WORKFLOW_ONLY = [tarry.now, tarry.time_ns, tarry.random, tarry.uuid4, lambda: tarry.sleep(1)]


@pytest.mark.parametrize(
    "call", [*WORKFLOW_ONLY, tarry.get_workflow_metadata, tarry.get_step_metadata]
)
def test_a_call_in_ordinary_code_says_where_it_works(call):
    with pytest.raises(tarry.ContextError, match="works only in a"):
        call()


async def test_a_call_on_the_wrong_side_of_a_step_says_so(wf, worker):
    @wf.step
    async def step():
        for call in WORKFLOW_ONLY:
            with pytest.raises(tarry.ContextError, match="this is a step"):
                call()

    @wf.workflow
    async def flow():
        await step()
        tarry.get_step_metadata()

    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError, match="works only in a step"):
            await result(await tarry.start(flow))


async def test_the_logger_is_bound_to_the_run_and_silent_during_replay(wf, worker, caplog):
    log = tarry.logger.bind(shop="north")

    @wf.step
    async def step():
        log.warning("in_step")

    @wf.workflow
    async def flow():
        log.warning("before", n=1)
        await step()
        await log.awarning("between")
        await tarry.sleep(0.001)
        log.warning("after")

    with caplog.at_level(logging.WARNING):
        async with worker():
            run = await tarry.start(flow)
            await result(run)
    bound = f"run_id='{run.run_id}' workflow='flow'"
    assert caplog.messages == [
        f"before {bound} shop='north' n=1",
        f"in_step {bound} step='step' shop='north'",
        f"between {bound} shop='north'",
        f"after {bound} shop='north'",
    ]


class OutOfStock(tarry.FatalError):
    def __init__(self, sku):
        super().__init__(f"no {sku}")
        self.sku = sku


async def test_a_failed_run_gives_its_error_and_the_original_tracebacks(wf, worker):
    @wf.step
    async def reserve():
        raise OutOfStock("tea")

    @wf.workflow
    async def flow():
        try:
            await reserve()
        except OutOfStock as error:
            raise LookupError(error.sku) from error

    async with worker():
        run = await tarry.start(flow)
        with pytest.raises(tarry.WorkflowRunFailedError) as raised:
            await result(run)
    failed = raised.value
    assert (failed.run_id, failed.error_code) == (run.run_id, "USER_ERROR")
    assert repr(failed.error) == "LookupError('tea')" and failed.error.__cause__.sku == "tea"
    shown = "".join(traceback.format_exception(failed))
    assert 'raise OutOfStock("tea")' in shown and "raise LookupError(error.sku)" in shown


async def test_no_error_in_a_body_takes_the_worker_down(wf, worker):
    errors = [SystemExit(3), asyncio.CancelledError(), GeneratorExit(), ValueError("\ud800\0")]

    @wf.workflow
    async def flow(index: int):
        await tarry.sleep(0)
        raise errors[index]

    async with worker():
        for index, error in enumerate(errors):
            with pytest.raises(tarry.WorkflowRunFailedError) as failed:
                await result(await tarry.start(flow, index))
            assert type(failed.value.error) is type(error)


async def test_an_unknown_run_is_not_found(store):
    async with tarry.connect(store):
        run = tarry.get_run("nothing")
        for call in (run.status, run.return_value, run.events):
            with pytest.raises(tarry.RunNotFoundError, match="'nothing'"):
                await call()


def test_every_error_is_a_tarry_error():
    errors = [getattr(tarry, name) for name in tarry.__all__ if name.endswith("Error")]
    assert errors and all(issubclass(error, tarry.TarryError) for error in errors)
    for error in (tarry.TypeValidationError, tarry.SerializationError, tarry.LimitError):
        assert issubclass(error, tarry.FatalError)


def test_the_signature_of_every_call_on_a_run_can_be_read():
    # From Python 3.14 this evaluates annotations, where a method's name hides a module's.
    for _, method in inspect.getmembers(tarry.Run, inspect.isfunction):
        assert "self" in inspect.signature(method).parameters
