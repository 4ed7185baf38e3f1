import asyncio
import sys
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from datetime import timedelta

import pytest

import tarry
from tarry.testing import Environment
from tests.support.composing import Latch, Note, failure
from tests.support.waiting import result, until, until_logged


class DeclinedError(Exception):
    pass


async def attempts_of(error, workflows=None, **options):
    """When each attempt began, from the first; and what the body got."""
    wf, times = workflows or tarry.Workflows(), []

    @wf.step(**options)
    async def charge() -> None:
        times.append(env.now())
        raise error

    @wf.workflow
    async def flow() -> None:
        await charge()

    async with Environment(wf) as env:
        run = await tarry.start(flow)
        got = (await failure(run)).error
    return [(each - times[0]).total_seconds() for each in times], got


async def test_by_default_three_retries_last_about_eight_seconds():
    times, error = await attempts_of(OSError())
    assert len(times) == 4 and 7 <= times[-1] <= 8.75
    assert (type(error), type(error.__cause__)) == (tarry.RetriesExhaustedError, OSError)


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({}, OSError(), [0, 600, 1200, 1800, 2400, 3000, 3300]),
        ({"max_retries": 1}, OSError(), [0, 600]),
        ({"max_retries": 99, "retry_for": timedelta(minutes=15)}, OSError(), [0, 600, 900]),
        ({}, tarry.RetryableError("busy", retry_after="40m"), [0, 2400]),
    ],
)
async def test_retries_last_for_a_time_or_a_count_whichever_ends_first(options, error, expected):
    times, got = await attempts_of(error, **{"retry_for": "55m", "backoff": "10m"} | options)
    assert (times, type(got)) == (expected, tarry.RetriesExhaustedError)


async def test_a_retried_run_gives_the_step_its_time_anew(wf):
    attempts = []

    @wf.step(retry_for="2m", backoff="1m")
    async def charge() -> None:
        attempts.append(None)
        raise OSError

    @wf.workflow
    async def flow() -> None:
        await charge()

    async with Environment(wf):
        await failure(run := await tarry.start(flow))
        await run.retry()
        await failure(run)
    assert len(attempts) == 6


@pytest.mark.parametrize(
    ("error", "options", "attempts", "got"),
    [
        (DeclinedError(), {}, 1, tarry.FatalError),
        (OSError(), {}, 4, tarry.RetriesExhaustedError),
        (DeclinedError(), {"reraise": True}, 1, DeclinedError),
        (OSError(), {"reraise": True}, 4, OSError),
        (SystemExit(), {"reraise": True}, 1, tarry.FatalError),
        (tarry.FatalError(), {"retry_if": lambda error: True}, 1, tarry.FatalError),
        (OSError(), {"retry_if": lambda error: error.status}, 1, tarry.FatalError),
    ],
)
async def test_retry_if_and_reraise(error, options, attempts, got):
    options = {"retry_if": lambda error: isinstance(error, OSError)} | options
    times, raised = await attempts_of(error, **options)
    assert (len(times), type(raised)) == (attempts, got)


@pytest.mark.parametrize("reraise", [True, False])
async def test_replay_obeys_which_error_the_body_got(worker, reraise):
    def release(reraise):
        wf = tarry.Workflows()

        @wf.step(max_retries=0, reraise=reraise)
        async def charge() -> None:
            raise TypeError

        @wf.workflow
        async def flow() -> str:
            try:
                await charge()
            except Exception as error:
                await Note.wait("t")
                return type(error).__name__

        return wf, flow

    wf, flow = release(reraise)
    async with worker(wf):
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with worker(release(not reraise)[0]):
        await Note().resume("t")
        assert await result(run) == ("TypeError" if reraise else "RetriesExhaustedError")


async def test_defaults_serve_the_steps_that_do_not_give_an_option():
    def app():
        return tarry.Workflows(
            step_defaults={"retry_for": "3m", "backoff": "1m", "cancellable": True}
        )

    assert (await attempts_of(OSError(), app()))[0] == [0, 60, 120, 180]
    assert (await attempts_of(OSError(), app(), backoff="2m"))[0] == [0, 120, 180]
    assert (await attempts_of(OSError(), app(), max_retries=0))[0] == [0]
    assert app().step(print).cancellable


def bare_generator(info):
    yield


@pytest.mark.parametrize(
    "settings",
    [
        *({"step_defaults": each} for each in ({"retries": 1}, {"name": "x"}, ["timeout"])),
        *({"step_defaults": {name: "soon"}} for name in ("retry_for", "retry_if", "max_retries")),
        {"step_defaults": {"retry_if": OSError}},
        *({"step_defaults": {name: "no"}} for name in ("reraise", "cancellable")),
        *({"step_defaults": {name: asyncio.sleep}} for name in ("retry_if", "backoff")),
        {"step_defaults": {"retry_for": -1}},
        *({"around_step": each} for each in (print, [7], [bare_generator])),
    ],
)
def test_a_bad_setting_is_refused_where_it_is_written(settings):
    with pytest.raises(tarry.UsageError):
        tarry.Workflows(**settings)


@pytest.mark.parametrize("kind", ["async", "plain", "plain with a timeout"])
async def test_context_managers_surround_each_attempt_outermost_first(sqlite_store, kind):
    seen, entered = [], ContextVar("entered", default="")

    @contextmanager
    def marking(mark, info):
        token = entered.set(entered.get() + mark)
        try:
            yield
        except OSError:
            seen.append(f"{mark} sees attempt {info.attempt} of {info.step_name} fail")
            raise
        finally:
            entered.reset(token)

    def plain(mark):
        @contextmanager
        def manager(info):
            threads.add(threading.get_ident())
            with marking(mark, info):
                yield

        return manager

    @asynccontextmanager
    async def on_the_loop(info):
        assert asyncio.get_running_loop() is loop
        with marking("b", info):
            yield

    def work() -> str:
        assert threads == {threading.get_ident()}
        threads.clear()
        if not seen:
            raise OSError
        return entered.get()

    async def async_work() -> str:
        return work()

    loop, threads = asyncio.get_running_loop(), set()
    wf = tarry.Workflows(around_step=[plain("a"), on_the_loop, plain("c")])
    options = {"name": "work", "backoff": 0, "timeout": 20 if "timeout" in kind else None}
    step = wf.step(**options)(async_work if kind == "async" else work)

    @wf.workflow
    async def flow() -> str:
        return await step()

    async with tarry.Worker(wf, sqlite_store):
        assert await result(await tarry.start(flow)) == "abc"
    assert seen == [f"{mark} sees attempt 1 of work fail" for mark in "cba"]


@pytest.mark.parametrize("options", [{}, {"concurrency": 9}, {"timeout": 20}])
async def test_plain_steps_wait_for_a_thread_with_no_attempt_begun(wf, worker, options):
    may_end, running, latch = threading.Event(), [], Latch()

    @wf.step(**options)
    def blocks() -> None:
        running.append(None)
        may_end.wait(20)

    @wf.step
    async def free() -> None:
        await latch.hold()

    @wf.workflow
    async def flow() -> None:
        await asyncio.gather(*(step() for step in (blocks, free) for _ in range(5)))

    async with worker(max_threads=2, max_steps=6):
        run = await tarry.start(flow)
        await latch.reached(4)
        latch.open()
        await until_logged(run, "step_completed", 5)
        await until(lambda: len(running) == 2)
        assert len(await until_logged(run, "step_started", 7)) == 7
        may_end.set()
        await result(run)


@pytest.mark.parametrize("way", ["blocking client", "own loop"])
async def test_a_thread_that_waits_for_tarry_lets_another_begin(wf, worker, store, way):
    @wf.step
    def nest(depth: int) -> int:
        async def inner():
            return await (await tarry.start(flow, depth - 1)).return_value()

        if not depth:
            return 0
        if way == "own loop":
            return asyncio.run(inner()) + 1
        with tarry.connect_sync(store) as client:
            return client.call(inner()) + 1

    @wf.workflow
    async def flow(depth: int) -> int:
        return await nest(depth)

    async with worker(max_threads=1) as one:
        assert await result(await tarry.start(flow, 3)) == 3
        assert one.supervisor.gates.threads.take(print, 5) == 1


def test_a_misspelt_option_is_refused_by_name(wf):
    with pytest.raises(tarry.UsageError, match=r"'max_retry'.*max_retries"):
        wf.step(max_retry=1)


@pytest.mark.parametrize("option", ["retry_if", "backoff"])
@pytest.mark.parametrize("mistake", [sys.exit, lambda given: given.missing])
async def test_a_mistake_in_an_options_function_fails_the_step_by_name(wf, option, mistake):
    @wf.step(**{option: mistake})
    async def charge() -> None:
        raise ConnectionError

    @wf.workflow
    async def order() -> None:
        await charge()

    async with Environment(wf):
        with pytest.raises(
            tarry.WorkflowRunFailedError, match=f"{option} failed on its Connection"
        ):
            await (await tarry.start(order)).return_value()
