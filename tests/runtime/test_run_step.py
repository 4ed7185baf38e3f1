"""Closures as steps."""

import asyncio
import contextvars
import functools
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

import tarry
from tests.support.composing import MISHAPS, Latch, Note, failure, see_through
from tests.support.waiting import result, types, until_logged


@dataclass
class Price:
    cents: int


async def test_any_function_of_no_arguments_is_a_step(wf, worker):
    async def fetch(n):
        return n, threading.current_thread() is threading.main_thread()

    def compute(n):
        return n, threading.current_thread() is threading.main_thread()

    @wf.workflow
    async def flow() -> list[tuple[int, bool]]:
        async def nested():
            return await fetch(1)

        return [
            await tarry.run_step("async", nested),
            await tarry.run_step("gives an awaitable", lambda: fetch(2)),
            await tarry.run_step("partial", functools.partial(fetch, 3)),
            await tarry.run_step("plain", lambda: compute(4)),
        ]

    async with worker():
        run = await tarry.start(flow)
        assert await result(run) == [(1, True), (2, True), (3, True), (4, False)]
        names = [event.name for event in await until_logged(run, "step_completed", 4)]
        assert names == ["async", "gives an awaitable", "partial", "plain"]


async def test_the_result_has_the_given_or_the_annotated_type(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        def annotated() -> "list[Price]":
            return [Price(1)]

        given = await tarry.run_step("given", lambda: {"cents": "2"}, type=Price)
        found = [await tarry.run_step("annotated", annotated), given]
        try:
            await tarry.run_step("misfit", lambda: "dear", type=Price)
        except tarry.TypeValidationError as error:
            found.append(type(error).__name__)
        return [repr(each) for each in found]

    async with worker():
        assert await result(await tarry.start(flow)) == [
            "[Price(cents=1)]",
            "Price(cents=2)",
            "'TypeValidationError'",
        ]


async def test_it_sees_its_variables_as_they_were_at_the_call(wf, worker):
    tenant = contextvars.ContextVar("tenant")

    @wf.workflow
    async def flow() -> list[str]:
        calls = []
        for n in range(3):
            tenant.set(f"t{n}")

            def label():
                return f"{tenant.get()}:{n}"  # noqa: B023

            calls.append(tarry.run_step("label", lambda: label()))
        return await asyncio.gather(*calls)

    async with worker():
        assert await result(await tarry.start(flow)) == ["t0:0", "t1:1", "t2:2"]


async def test_what_it_captures_is_neither_stored_nor_compared(wf, worker):
    settings, calls = {"prompt": "be brief", "lock": threading.Lock()}, []

    @wf.workflow
    async def flow() -> str:
        captured = dict(settings)
        said = await tarry.run_step("say", lambda: calls.append(1) or captured["prompt"][:2])
        return said + (await Note.wait("go")).text

    async with worker():
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("go", wait=20)
    settings["prompt"] = "say more"
    async with worker():
        await Note("!").resume("go")
        assert (await result(run), calls) == ("be!", [1])
        assert "brief" not in repr(await run.events())


async def test_another_name_diverges_unless_it_has_an_alias(wf, worker):
    call = {"name": "old"}

    @wf.workflow
    async def flow(token: str) -> int:
        found = await tarry.run_step(call["name"], lambda: 1, aliases=call.get("aliases", ()))
        await Note.wait(token)
        return found

    async with worker():
        runs = [await tarry.start(flow, token) for token in "ab"]
        for token in "ab":
            await tarry.get_hook_by_token(token, wait=20)
    call |= {"name": "new"}
    async with worker():
        await Note().resume("a")
        assert (await failure(runs[0])).error_code == "REPLAY_DIVERGENCE"
    call |= {"aliases": ["old"]}
    async with worker():
        await Note().resume("b")
        assert await result(runs[1]) == 1


async def test_calls_with_keys_cannot_change_places(wf, worker):
    orders = [1, 2]

    @wf.workflow
    async def flow() -> None:
        for order in orders:
            await tarry.run_step("charge", lambda: None, key=order)
        await Note.wait("go")

    async with worker():
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("go", wait=20)
    orders.reverse()
    async with worker():
        await Note().resume("go")
        assert "charge(key=1); the code now calls charge(key=2)" in str(await failure(run))


async def test_options_and_the_sets_defaults_apply(worker):
    entered = []

    @contextmanager
    def around(step):
        entered.append((step.step_name, step.attempt))
        yield

    wf = tarry.Workflows(step_defaults={"max_retries": 1, "backoff": 0}, around_step=[around])

    @wf.workflow
    async def flow() -> list[str]:
        caught = []
        for name, options in {"default": {}, "own": {"max_retries": 0, "reraise": True}}.items():
            try:
                await tarry.run_step(name, lambda: 1 / 0, **options)
            except Exception as error:
                caught.append(type(error).__name__)
        return caught

    async with worker(wf):
        assert await result(await tarry.start(flow)) == [
            "RetriesExhaustedError",
            "ZeroDivisionError",
        ]
    assert entered == [("default", 1), ("default", 2), ("own", 1)]


async def test_a_limit_holds_across_runs_and_each_run_has_its_own_closure(wf, worker):
    running, most = set(), []

    async def use(n):
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.005)
        running.remove(n)
        return n

    @wf.workflow
    async def flow(n: int) -> int:
        return await tarry.run_step("use", lambda: use(n), concurrency=2)

    async with worker(), worker():
        runs = [await tarry.start(flow, n) for n in range(12)]
        assert [await result(run) for run in runs] == [*range(12)]
    assert max(most) <= 2


async def test_another_worker_runs_one_that_was_cut_off(wf, worker):
    latch = Latch()

    @wf.workflow
    async def flow(word: str) -> str:
        async def slow():
            await latch.hold()
            return word

        return await tarry.run_step("slow", slow)

    async with worker() as first:
        run = await tarry.start(flow, "kept")
        await latch.reached()
        await first.supervisor.abort()
    latch.open()
    async with worker():
        assert await result(run) == "kept"


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_results_survive_mishaps(wf, worker, store, mishap):
    @wf.workflow
    async def flow() -> list[int]:
        return [await tarry.run_step("square", lambda: n * n) for n in range(4)]  # noqa: B023

    async with tarry.connect(store):
        run = await tarry.start(flow)
        await see_through(mishap, worker, run)
        assert await result(run) == [0, 1, 4, 9]
        assert len(await types(run, "step_completed")) == 4


async def test_the_check_does_not_enter_what_only_a_step_runs(wf, sqlite_store):
    def stamp():
        return time.time()

    @wf.workflow
    async def clean() -> bool:
        def nested():
            return time.time()

        times = [await tarry.run_step("a", lambda: time.time()), await tarry.run_step("b", nested)]
        times += [await tarry.run_step("c", stamp), await tarry.run_step("d", time.time)]
        return all(times)

    @wf.workflow
    async def also_calls_it() -> float:
        def nested():
            return time.time()

        return await tarry.run_step("a", nested) + nested()

    @wf.workflow
    async def names_it_by_the_clock() -> None:
        await tarry.run_step(f"at {time.time()}", lambda: None)

    async with tarry.Worker(wf, sqlite_store):
        assert await result(await tarry.start(clean))
        for flow in (also_calls_it, names_it_by_the_clock):
            assert "time.time" in str((await failure(await tarry.start(flow))).error)


async def test_outside_a_workflow_it_is_a_plain_call():
    assert await tarry.run_step("plain", lambda: 1) == 1
    assert await tarry.run_step("async", lambda: asyncio.sleep(0, 2)) == 2


def _assigns():
    total = 0

    def add():
        nonlocal total
        total += 1

    return add


@pytest.mark.parametrize(
    ("function", "options", "says"),
    [
        (3, {}, "takes a function"),
        (lambda n: n, {}, "no arguments"),
        (_assigns(), {}, "nonlocal 'total'"),
        (int, {"process": True}, "cannot have queue= or process="),
        (int, {"queue": "gpu"}, "cannot have queue= or process="),
        (int, {"retries": 1}, "no option 'retries'"),
    ],
)
def test_misuse_is_named(function, options, says):
    with pytest.raises(tarry.UsageError, match=says):
        tarry.run_step("step", function, **options)
