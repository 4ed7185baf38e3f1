import asyncio
import contextlib
import functools
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.runtime.retries import RetryPolicy
from tests.support.waiting import result, types, until_logged


async def anything():
    pass


def blocking():
    pass


async def generator():
    yield


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda wf: wf.workflow(blocking), "must be an async def"),
        (lambda wf: wf.step(generator), "is a generator"),
        (lambda wf: wf.step("charge"), "go by name"),
        (lambda wf: wf.step(functools.partial(anything)), "has no name"),
        (lambda wf: wf.step(wf.workflow(anything)), "already a step or a workflow"),
        (lambda wf: wf.step(name="a/b")(anything), "neither '/'"),
        (lambda wf: wf.workflow(name="a\n")(anything), "control characters"),
        (lambda wf: wf.step(max_retries=-1)(anything), "max_retries"),
        (lambda wf: wf.step(max_retries="3")(anything), "max_retries"),
        (lambda wf: wf.step(timeout=0)(anything), "above zero"),
        (lambda wf: wf.step(timeout="5 minuets")(anything), "minuets"),
        (lambda wf: wf.step(backoff=datetime.now(UTC))(anything), "length of time"),
        (lambda wf: wf.step(heartbeat_timeout=0)(blocking), "heartbeat_timeout .* above zero"),
        (lambda wf: [wf.step(anything), wf.step(anything)], "already a step named 'anything'"),
        (lambda wf: [wf.workflow(anything), wf.workflow(anything)], "already a workflow"),
        (lambda wf: tarry.Workflows(namespace="a/b"), "neither '/'"),
        (lambda wf: tarry.Workflows(lifespan=generator), "asynccontextmanager"),
        (lambda wf: tarry.Workflows(lifespan=contextlib.nullcontext()), "function itself"),
        (lambda wf: tarry.Worker(anything), "Expected tarry.Workflows"),
    ],
)
def test_a_bad_definition_is_refused_where_it_is_written(wf, define, cause):
    with pytest.raises(tarry.UsageError, match=cause):
        define(wf)


async def test_a_name_is_the_functions_own_within_its_namespace(worker):
    def app(namespace, **options):
        wf = tarry.Workflows(namespace)

        @wf.workflow(**options)
        async def flow():
            return tarry.get_workflow_metadata().workflow_name

        return wf, flow

    apps, flows = zip(app(None), app("shop"), app(None, name="other"), strict=True)
    async with worker(list(apps)):
        names = [await result(await tarry.start(flow)) for flow in flows]
    assert names == ["flow", "shop/flow", "other"]
    with pytest.raises(tarry.UsageError, match="Two workflows are named 'flow'"):
        await worker([apps[0], app(None)[0]]).__aenter__()


SCRIPT = """
import asyncio, sys, tarry
wf = tarry.Workflows()
class Closed(Exception): pass
@wf.workflow
async def flow(): raise Closed("today")
async def work():
    async with tarry.Worker(wf, "tarry.db"):
        await asyncio.gather(tarry.get_run(input()).return_value(), return_exceptions=True)
if __name__ == "__main__":
    import subprocess
    with tarry.connect_sync("tarry.db") as client:
        run = client.call(tarry.start(flow))
        command = [sys.executable, "-c", "import asyncio, shop; asyncio.run(shop.work())"]
        subprocess.run(command, input=run.run_id.encode(), check=True)
        try:
            client.call(run.return_value())
        except tarry.WorkflowRunFailedError as failed:
            print(type(failed.error) is Closed)
"""


def test_a_script_and_the_same_file_as_a_module_share_workflows_and_errors(tmp_path):
    (tmp_path / "shop.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "shop.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


async def test_steps_run_inside_the_lifespan_on_the_workers_loop_or_in_a_thread(worker):
    history, here = [], threading.current_thread()

    @contextlib.asynccontextmanager
    async def lifespan():
        history.append(asyncio.get_running_loop())
        yield
        history.append("closed")

    wf = tarry.Workflows(lifespan=lifespan)

    @wf.step
    async def on_the_loop():
        return history == [asyncio.get_running_loop()]

    @wf.step
    def in_a_thread():
        return [threading.current_thread() is not here, tarry.get_step_metadata().step_name]

    @wf.workflow
    async def flow():
        return [await on_the_loop(), await in_a_thread()]

    async with worker(wf):
        assert await result(await tarry.start(flow)) == [True, [True, "in_a_thread"]]
    assert history[1:] == ["closed"]


async def test_a_step_starts_when_it_is_awaited_or_made_a_task(wf, worker):
    ran = []

    @wf.step
    async def note(text):
        ran.append(text)

    @wf.workflow
    async def flow():
        last, task = note("awaited last"), asyncio.create_task(note("task"))
        note("never").close()
        await asyncio.wait([task])
        await note("awaited")
        await last

    async with worker():
        await result(await tarry.start(flow))
    assert ran == ["task", "awaited", "awaited last"]


async def test_outside_a_workflow_a_step_is_an_ordinary_function(wf):
    @wf.step
    def plain(value):
        """Its own."""
        return value, tarry.get_step_metadata()

    @wf.step
    async def fails():
        raise KeyError(tarry.get_step_metadata().step_name)

    value, info = plain(unstorable := object())
    assert value is unstorable and (info.step_name, info.attempt) == ("plain", 1)
    assert (plain.__name__, plain.__doc__) == ("plain", "Its own.")
    with pytest.raises(KeyError, match="fails"):
        await fails()
    with pytest.raises(tarry.ContextError):
        tarry.get_step_metadata()


async def test_a_step_that_calls_a_step_is_one_step(wf, worker):
    @wf.step
    async def inner():
        return tarry.get_step_metadata().run_id

    @wf.step
    async def outer():
        return await inner()

    @wf.workflow
    async def flow():
        return await outer()

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == run.run_id
        assert await types(run, "step") == ["step_started", "step_completed"]


async def test_retries_end_as_the_options_and_the_error_say(wf, worker):
    def failing(name, error, **options):
        @wf.step(name=name, backoff=0, **options)
        async def step():
            attempts[name] = tarry.get_step_metadata().attempt
            if attempts[name] < 7:
                raise error

        return step

    attempts = {}
    steps = [
        failing("default", KeyError("k")),
        failing("once", tarry.RetryableError("soon"), max_retries=0),
        failing("endless", KeyError("k"), max_retries=None),
        failing("fatal", tarry.FatalError("no")),
        failing("exits", SystemExit(1), max_retries=1),
    ]

    @wf.workflow
    async def flow():
        errors = await asyncio.gather(*(step() for step in steps), return_exceptions=True)
        return [error and (type(error).__name__, repr(error.__cause__)) for error in errors]

    async with worker():
        assert await result(await tarry.start(flow)) == [
            ("RetriesExhaustedError", "KeyError('k')"),
            ("RetriesExhaustedError", "RetryableError('soon')"),
            None,
            ("FatalError", "None"),
            ("RetriesExhaustedError", "SystemExit(1)"),
        ]
    assert attempts == {"default": 4, "once": 1, "endless": 7, "fatal": 1, "exits": 2}


async def test_an_attempt_that_times_out_is_retried(wf, worker):
    @wf.step(timeout="1ms", max_retries=1, backoff=0)
    async def stuck():
        await asyncio.Event().wait()

    @wf.workflow
    async def flow():
        await stuck()

    async with worker():
        with pytest.raises(tarry.WorkflowRunFailedError, match="after 2 attempts") as failed:
            await result(await tarry.start(flow))
    assert type(failed.value.error.__cause__) is TimeoutError


@pytest.mark.parametrize(
    ("error", "pause"), [(KeyError(), 1), (tarry.RetryableError("later", retry_after="3h"), 3)]
)
async def test_the_next_attempt_is_due_by_retry_after_or_else_backoff(wf, worker, error, pause):
    @wf.step(backoff=lambda attempt: timedelta(hours=attempt))
    async def step():
        raise error

    @wf.workflow
    async def flow():
        await step()

    async with worker():
        (event,) = await until_logged(await tarry.start(flow), "step_retrying")
    assert round((event.retry_at - event.time) / 3600 / SECOND, 1) == pause


def test_the_default_backoff_doubles_with_jitter_from_a_second_to_five_minutes():
    def pauses(attempt):
        return {RetryPolicy(None, None).retry_at(attempt, KeyError(), 0) / SECOND for _ in range(9)}

    for attempt, least in [(1, 1), (2, 2), (8, 128)]:
        drawn = pauses(attempt)
        assert len(drawn) > 1 and least <= min(drawn) and max(drawn) < 2 * least
    assert min(pauses(10**6)) > 200 and max(pauses(10**6)) <= 300
