"""Priorities, and the turns of groups and root runs, wherever work waits."""

import asyncio

import pytest

import tarry
from tarry.model import bounds
from tests.support.queues import until_waiting
from tests.support.waiting import result, until


@pytest.fixture(params=["a limit", "a slot", "a queue"])
async def batch(request, wf, worker, gate, store):
    """Starts a run of steps, which go one at a time, and waits until they are in line."""
    options = {"a limit": {"concurrency": 1}, "a queue": {"queue": "gpu"}}.get(request.param, {})

    @wf.step(**options)
    async def item(label: str) -> None:
        await gate.pass_through(label)

    async def fan(label: str, count: int) -> None:
        await asyncio.gather(*(item(label) for _ in range(count)))

    flows, queued = {name: wf.workflow(name=name)(fan) for name in ("one", "other")}, 0

    async def start(label, count, flow="one", **options):
        nonlocal queued
        await tarry.start(flows[flow].with_options(**options), label, count)
        queued += count
        await gate.reached()
        await until_waiting(store, queued - len(gate.began))

    slots = 1000 if request.param == "a limit" else 1
    async with worker(max_steps=slots, queues=["default", "gpu"]):
        yield start


async def test_a_higher_priority_goes_first(batch, gate):
    for label, priority in [("first", 0), ("low", -1), ("usual", 0), ("top", 9), ("high", 1)]:
        await batch(label, 1 if label == "first" else 2, priority=priority)
    assert await gate.next(8) == [each for each in ("top", "high", "usual", "low") for _ in "12"]


async def test_groups_take_turns_and_then_the_root_runs_in_each(batch, gate):
    await batch("a1", 300, group="a")
    await batch("a2", 300, group="a")
    await batch("a3", 300, "other", group="a")
    await batch("b", 300, group="b")
    turns = await gate.next(12)
    of_a = [each for each in turns if each != "b"]
    assert ["b"] * 6 in (turns[::2], turns[1::2])
    assert sorted(of_a[:3]) == ["a1", "a2", "a3"] and of_a[3:] == of_a[:3]


async def test_with_no_group_workflows_take_turns(batch, gate):
    for _ in range(6):
        await batch("crowd", 1)
    await batch("alone", 2, "other")
    assert await gate.next(4) in (["alone", "crowd"] * 2, ["crowd", "alone"] * 2)


async def test_a_stream_of_new_runs_does_not_starve_an_old_one(batch, gate):
    await batch("old", 50)
    for _ in range(3):
        await batch("new", 1)
    for _ in range(12):
        await batch("new", 1)
        await gate.next(1)
    assert gate.began.count("old") >= 3


@pytest.mark.parametrize("newcomer", ["group", "priority", "workflow", "plain"])
async def test_a_run_is_taken_ahead_of_anothers_backlog_of_due_runs(
    wf, worker, store, newcomer, monkeypatch
):
    monkeypatch.setattr(bounds, "TAKE_RUNS", 4)
    began = []

    async def body(label: str) -> None:
        began.append(label)

    flow, other = (wf.workflow(name=name)(body) for name in ("flow", "other"))
    crowd = flow.with_options(group="crowd") if newcomer in ("group", "plain") else flow
    late = {
        "group": flow.with_options(group="late"),
        "priority": flow.with_options(priority=1),
        "workflow": other,
        "plain": flow,
    }[newcomer]
    async with tarry.connect(store):
        await asyncio.gather(*(tarry.start(crowd, "crowd") for _ in range(100)))
        await tarry.start(flow.with_options(priority=-1), "last")
        await tarry.start(late, "late")
    async with worker():
        await until(lambda: len(began) == 102)
    assert began.index("late") < 4 and began[-1] == "last"


async def test_children_inherit_priority_and_group_unless_they_have_their_own(
    wf, worker, gate, store
):
    @wf.step(concurrency=1)
    async def item(label: str) -> None:
        await gate.pass_through(label)

    @wf.workflow
    async def child(label: str) -> None:
        await item(label)

    @wf.workflow
    async def parent() -> None:
        await tarry.start(child.with_options(priority=-1), "own")
        await tarry.start(child, "inherited")

    async with worker():
        for _ in range(3):
            await tarry.start(child, "usual")
        await until_waiting(store, 2)
        await result(await tarry.start(parent.with_options(priority=5)))
        await until_waiting(store, 4)
        assert await gate.next(4) == ["inherited", "usual", "usual", "own"]


async def test_priority_holds_between_plain_and_async_steps(wf, worker, gate, store):
    @wf.step
    async def on_the_loop() -> None:
        await gate.pass_through("usual")

    @wf.step
    def in_a_thread() -> None:
        gate.began.append("urgent")

    @wf.workflow
    async def flow(is_plain: bool) -> None:
        await asyncio.gather(*((in_a_thread if is_plain else on_the_loop)() for _ in range(4)))

    async with worker(max_steps=1):
        usual = await tarry.start(flow, False)
        await gate.reached()
        await tarry.start(flow.with_options(priority=1), True)
        await until_waiting(store, 7)
        gate.let_out()
        await result(usual)
    assert gate.began[1:] == ["urgent"] * 4 + ["usual"] * 3


async def test_priority_holds_when_both_a_limit_and_the_slots_are_full(wf, worker, gate, store):
    @wf.step(concurrency=1, per="label")
    async def item(label: str) -> None:
        await gate.pass_through(label)

    @wf.workflow
    async def flow(label: str) -> None:
        await asyncio.gather(*(item(label) for _ in range(4)))

    async with worker(max_steps=1):
        await tarry.start(flow, "usual")
        await gate.reached()
        await tarry.start(flow.with_options(priority=9), "urgent")
        await until_waiting(store, 7)
        assert await gate.next(7) == ["urgent"] * 4 + ["usual"] * 3
