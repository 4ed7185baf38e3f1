"""Limits for each value, shared limits, and how they change."""

import asyncio
import enum
import functools
import sys
import threading
from datetime import UTC, datetime
from uuid import UUID

import pydantic
import pytest

import tarry
from tarry.model import bounds
from tarry.model.clock import SECOND
from tarry.testing import Environment
from tarry.testing.virtual_clock import VirtualClock
from tarry.worker import residents
from tests.support.composing import failure, on_clock, several
from tests.support.queues import until_nothing_is_left, until_waiting
from tests.support.waiting import result, types, until, until_logged


def fan_out(wf, step, name="fan"):
    @wf.workflow(name=name)
    async def fan(labels: list[str]) -> None:
        await asyncio.gather(*map(step, labels))

    return fan


def held(wf, gate, name="held", **options):
    @wf.step(name=name, **options)
    async def step(tenant: str) -> None:
        await gate.pass_through(tenant)

    return fan_out(wf, step, f"fan {name}")


async def test_each_value_has_the_limit_to_itself(wf, worker, gate, store, monkeypatch):
    monkeypatch.setattr(bounds, "ADMITTED_LIMITS", 2)
    monkeypatch.setattr(bounds, "TAKE_STEPS", 3)
    fan = held(wf, gate, concurrency=2, per="tenant")
    async with several(worker, 2):
        run = await tarry.start(fan, [*"a" * 30, *"bcdef" * 4])
        await gate.reached(12)
        await until_waiting(store, 38)
        gate.let_out()
        await result(run)
        await until_nothing_is_left(store)
    assert (gate.peaks, len(gate.began)) == (dict.fromkeys("abcdef", 2), 50)


class Order(pydantic.BaseModel):
    tenant: UUID


class Plan(enum.Enum):
    FREE = "free"


def with_session(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function(threading.Lock(), *args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("per", "value"),
    [
        ("number", "7"),
        ("plan", "free"),
        (lambda order: order.tenant, str(UUID(int=1))),
        (lambda number, **_: f"n{number}", "n7"),
        (lambda a, b, c: f"{b} {c.value}", "7 free"),
        (lambda *args: args[1], "7"),
    ],
)
async def test_per_sees_the_converted_arguments_and_the_defaults(wf, per, value):
    @wf.step(rate="1/h", per=per)
    async def step(order: Order, number: int, plan: Plan = Plan.FREE) -> None: ...

    @wf.workflow
    async def flow() -> None:
        await step({"tenant": str(UUID(int=1))}, number="7")

    async with Environment(wf) as env:
        await result(await tarry.start(flow))
        rows = await env.store.read("uses_of_limit", name="step/step", after="", limit=9)
    assert [row[3] for row in rows] == [value]


async def test_methods_and_decorated_steps_obey_their_limits(wf, worker, gate, monkeypatch):
    monkeypatch.setattr(bounds, "QUEUED_RUNS", 2)

    class Mailer:
        def __init__(self, tenant):
            self.tenant = tenant

        @wf.step(concurrency=1, per=lambda self: self.tenant)
        async def send(self) -> None:
            await gate.pass_through(self.tenant)

    @wf.step(concurrency=1, per="tenant")
    @with_session
    async def save(session: type(threading.Lock()), tenant: str) -> None:
        await gate.pass_through(tenant)

    @wf.workflow
    async def flow(n: int) -> None:
        await asyncio.gather(Mailer(f"mail {n % 2}").send(), save(f"save {n % 2}"))

    async with several(worker, 2):
        runs = [await tarry.start(flow, n) for n in range(12)]
        await gate.reached(4)
        for run in runs:
            await until_logged(run, "step_queued", 2)
        gate.let_out()
        await asyncio.gather(*map(result, runs))
    assert ([*gate.peaks.values()], len(gate.began)) == ([1] * 4, 24)


@pytest.mark.parametrize(
    ("per", "cause"),
    [
        (lambda tenant: 1 / 0, "ZeroDivisionError"),
        (lambda tenant: None, "text"),
        (lambda tenant: sys.exit(3), "SystemExit"),
    ],
)
async def test_a_per_that_goes_wrong_fails_its_step_by_name(wf, worker, gate, per, cause):
    fan = held(wf, gate, concurrency=1, per=per)
    async with worker():
        error = (await failure(await tarry.start(fan, ["a"]))).error
    assert (
        isinstance(error, tarry.FatalError) and "per of held" in str(error) and cause in str(error)
    )


async def test_steps_share_a_limit_that_changes_as_they_wait(wf, worker, gate, store):
    api = tarry.Limit("api", concurrency=1)
    fans = [held(wf, gate, name, limit=api, per="tenant") for name in ("read", "write")]
    async with worker():
        runs = [await tarry.start(fan, [*"aaabbb"]) for fan in fans]
        await until_waiting(store, 10)
        await api.set(concurrency=2)
        await until_waiting(store, 8)
        await api.set(concurrency=4, per="b")
        await until_waiting(store, 6)
        await gate.reached(6)
        assert gate.inside == {"a": 2, "b": 4}
    await until(lambda: not +gate.inside)
    async with worker():  # the code still says 1
        await until(lambda: gate.inside == {"a": 2, "b": 4})
        await api.reset()
        await api.reset(per="b")
        gate.let_out(6)
        await until(lambda: gate.inside == {"a": 1, "b": 1})
        await api.set(concurrency=None)
        await until(lambda: gate.inside == {"a": 4, "b": 2})
        gate.let_out()
        await asyncio.gather(*map(result, runs))


async def test_a_lowered_limit_holds_for_work_that_was_already_admitted(wf, worker, gate, store):
    api = tarry.Limit("api", concurrency=5)
    fan = held(wf, gate, limit=api)
    async with worker(max_steps=1):
        run = await tarry.start(fan, ["a"] * 5)
        await gate.reached()
        await api.set(concurrency=2)
        async with worker():
            await gate.reached(2)
            await until_waiting(store, 3)
            await gate.next(3)
            gate.let_out()
            await result(run)
    assert gate.peaks["a"] == 2


async def test_a_queue_with_no_worker_does_not_use_up_a_shared_limit(wf, worker, gate):
    api = tarry.Limit("api", concurrency=1)
    stuck, free = held(wf, gate, "stuck", limit=api, queue="gpu"), held(wf, gate, limit=api)
    gate.let_out()
    async with worker():
        await until_logged(await tarry.start(stuck, ["gpu"] * 3), "step_queued", 3)
        await result(await tarry.start(free, ["here"] * 3))
    assert gate.began == ["here"] * 3


@pytest.mark.parametrize(("later", "peak"), [({"concurrency": 3}, 3), ({}, 6)])
async def test_a_deploy_changes_the_limit_of_work_that_waits(worker, gate, store, later, peak):
    old, new = tarry.Workflows(), tarry.Workflows()
    fan, _ = held(old, gate, concurrency=1), held(new, gate, **later)
    async with worker(old, build="old"):
        run = await tarry.start(fan, ["a"] * 6)
        await until_waiting(store, 5)
        async with worker(new, build="new"):
            await until(lambda: gate.inside["a"] == peak)
            gate.let_out()
            await result(run)
    assert gate.peaks["a"] == peak


async def test_a_canarys_limit_goes_when_it_does(worker, gate, store):
    old, new = tarry.Workflows(), tarry.Workflows()
    held(old, gate, concurrency=1), held(new, gate, concurrency=9)
    async with worker(old) as stays:

        async def concurrency():
            ((_, packed),) = await stays.store.read("terms", after="", limit=9)
            return tarry.store.rows.TermsRow("", packed).declared().terms.concurrency

        async def is_back():
            return await concurrency() == 1

        async with worker(new):
            await stays.supervisor._declarations.declare()
            assert await concurrency() == 9
        await until(is_back)


async def test_a_thread_that_timed_out_keeps_its_permit(wf, worker, store):
    may_end, began = threading.Event(), []

    @wf.step(concurrency=1, timeout="20ms", backoff=0, max_retries=None)
    def slow() -> None:
        began.append(None)
        may_end.wait(20)

    @wf.workflow
    async def flow() -> None:
        await slow()

    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "step_queued", 2)
        assert len(began) == 1
        may_end.set()
        await result(run)
        await until_nothing_is_left(store)


async def test_a_rate_goes_on_after_a_clock_that_was_ahead_is_corrected(wf, worker, gate):
    now, minute = 10**15, 60 * SECOND
    fan, clock = held(wf, gate, rate="1/m"), VirtualClock(now)
    gate.let_out()
    async with on_clock(clock, worker):
        run = await tarry.start(fan, ["a"] * 3)
        await until_logged(run, "step_completed")
        clock._now += 1440 * minute
        await until(lambda: clock.skip(clock.now()) or len(gate.began) == 2)
        await until_logged(run, "step_completed", 2)
    clock._now = now + 2 * minute
    async with on_clock(clock, worker):
        await until(lambda: (clock.skip(now + 4 * minute) and False) or len(gate.began) == 3)
        assert clock.now() >= now + 3 * minute


async def test_work_behind_a_rate_causes_no_commit_and_no_replay(wf):
    bodies = []

    @wf.step(rate="1/d")
    async def call() -> None: ...

    @wf.workflow
    async def flow() -> None:
        bodies.append(None)
        await call()

    async with Environment(wf, start=datetime(2030, 1, 1, tzinfo=UTC)) as env:
        runs = [await tarry.start(flow) for _ in range(20)]
        await env.settle()
        before = len(bodies)
        await env.advance("23h")
        assert len(bodies) == before and not env.supervisor.residents.by_id
        await env.advance("2h")
        assert ["step_completed" in await types(run) for run in runs] == [True] * 2 + [False] * 18


async def test_another_services_step_of_the_same_name_lifts_no_limit(wf, worker, gate, store):
    fan, service, library = held(wf, gate, concurrency=1), tarry.Workflows(), tarry.Workflows()
    fan_out(service, service.step(name="held")(asyncio.sleep), "unrelated")
    library.step(name="held")(asyncio.sleep)
    async with worker(), worker(service), worker(library):
        await tarry.start(fan, ["a"] * 3)
        await until_waiting(store, 2)
        await gate.next(2)
    assert gate.peaks["a"] == 1


CHANGES = {
    "adds a limit": ({"queue": "gpu"}, {"queue": "gpu", "concurrency": 1}),
    "drops per": ({"queue": "gpu", "concurrency": 1, "per": "tenant"}, {"concurrency": 1}),
    "changes per": (
        {"queue": "gpu", "concurrency": 1, "per": lambda tenant: tenant},
        {"queue": "gpu", "concurrency": 1, "per": lambda tenant: tenant[0]},
    ),
    "leaves a shared limit": ({"limit": tarry.Limit("crm", rate="1/d")}, {"concurrency": 1}),
}


@pytest.mark.parametrize("change", CHANGES)
async def test_a_deploy_has_waiting_steps_queued_anew(worker, gate, store, change, monkeypatch):
    monkeypatch.setattr(bounds, "TAKE_STEPS", 2)
    old, new, overlap = tarry.Workflows(), tarry.Workflows(), []
    fan = held(old, gate, **CHANGES[change][0])

    @new.step(name="held", **CHANGES[change][1])
    async def step(tenant: str) -> None:
        overlap.append(sum(gate.inside.values()))
        await gate.pass_through(tenant)

    fan_out(new, step, "fan held")
    async with worker(old, build="old"):
        run = await tarry.start(fan, [f"a{n}" for n in range(7)])
        await until_logged(run, "step_queued", 7)
    gate.began.clear()
    async with worker(new, build="new", queues=["default", "gpu"]):
        await gate.reached()
        await until_waiting(store, 6)
        await gate.next(6)
        gate.let_out()
        await result(run)
    assert overlap == [0] * 7


async def test_two_builds_that_queue_a_step_differently_still_get_it_done(worker, gate):
    old, new = tarry.Workflows(), tarry.Workflows()
    fan, _ = held(old, gate, queue="gpu"), held(new, gate, queue="gpu", concurrency=1)
    gate.let_out()
    async with worker(new, build="new", queues=["gpu"]), worker(old, build="old"):
        await result(await tarry.start(fan, [*"abc"]))


@pytest.mark.parametrize("max_resident", [1000])
async def test_a_body_with_many_steps_in_line_leaves_memory(wf, worker, gate, store, monkeypatch):
    monkeypatch.setattr(residents, "_LEAST_REST_SECONDS", 0)
    fan = held(wf, gate, concurrency=1)
    async with worker() as one:
        many, few = await tarry.start(fan, ["a"] * 10), await tarry.start(fan, ["b"])
        await until_waiting(store, 10)
        await until(lambda: [*one.supervisor.residents.by_id] == [few.run_id])
        gate.let_out()
        await result(many)
