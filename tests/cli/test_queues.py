"""The commands on limits, queues and schedules."""

import asyncio

import pytest

import tarry
from tests.support.queues import Turnstile, until_waiting
from tests.support.waiting import result


@pytest.fixture
def max_resident():
    return 1000


async def test_waiting_work_is_shown_with_its_reason_and_its_limit_can_be_changed(
    cli, wf, worker, store
):
    gate = Turnstile()

    @wf.step(concurrency=1, rate="100/10s", per="tenant")
    async def call(tenant: str) -> None:
        await gate.pass_through(tenant)

    @wf.workflow(concurrency=1)
    async def job(tenant: str) -> None:
        await asyncio.gather(*(call(tenant) for _ in range(3)))

    async with worker():
        first, second = [await tarry.start(job, "acme\n") for _ in range(2)]
        await until_waiting(store, 3)
        await gate.reached()
        shown = (await cli("show", first.run_id)).stdout
        assert shown.count("the limit step/call of acme\\n for the step call, since") == 2
        assert shown.count("Waiting for  the step call") == 1
        assert "the limit workflow/job, since" in (await cli("show", second.run_id)).stdout
        assert [[*each.values()] for each in await cli.json("limits")] == [
            ["step/call", None, 1, "100/10s", False, 1, 2],
            ["workflow/job", None, 1, None, False, 1, 1],
        ]
        await cli("limit", "set", "call", "--concurrency", "3", "--rate", "None", "--per", "acme\n")
        await gate.reached(3)
        row = (await cli("limits", "call")).stdout.splitlines()[1]
        assert row.split() == ["acme\\n", "3", "-", "3", "0", "set", "at", "run", "time"]
        await cli("limit", "reset", "step/call", "--per", "acme\n")
        assert (await cli.json("limits", "call"))[0]["concurrency"] == 1
        assert "no limit 'cal'" in await cli.refusal("limit", "set", "cal", "--concurrency", "1")
        assert "no concurrency" in await cli.refusal("limit", "set", "call", "--concurrency", "x")
        assert "or both" in await cli.refusal("limit", "set", "call")


async def test_health_names_a_queue_that_has_work_and_no_worker(cli, wf, worker, store):
    @wf.step(queue="gpu")
    async def render() -> None: ...

    @wf.workflow
    async def job() -> None:
        await render()

    async with worker():
        words = "start", cli.app(wf), "job", "--priority", "2", "--group", "a"
        run = tarry.get_run((await cli.json(*words))["run_id"])
        await until_waiting(store, 1)
        assert (
            "a slot in the queue gpu for the step render" in (await cli("show", run.run_id)).stdout
        )
        async with worker([], queues=["gpu"]):  # it lacks the step
            told = (await cli("health", code=1)).stdout
        assert "The queue gpu has work, and no live worker for: render" in told
        async with worker(queues=["gpu"]):
            await result(run)
            assert [each["queues"] for each in (await cli.json("health"))["workers"]] == [
                ["default"],
                ["gpu"],
            ]


async def test_schedules_are_listed_and_acted_on(cli, wf, store):
    @wf.workflow
    async def job() -> None: ...

    async with tarry.connect(store):
        await tarry.schedule("a", job.bind(), cron="@daily", timezone="Asia/Tokyo")
        await tarry.schedule("b", job.bind(), every="1h")
    await cli("schedule", "pause", "a")
    (triggered,) = (await cli("schedule", "trigger", "a")).stdout.split()
    listed = await cli("schedules", "--limit", "1")
    assert listed.stdout.splitlines()[1].split()[-4:] == [
        "Asia/Tokyo",
        "allow",
        "paused",
        triggered,
    ]
    assert "There are more" in listed.stderr
    assert (
        len(
            await cli.json(
                "schedule", "backfill", "b", "--since", "2020-01-01", "--until", "2020-01-02"
            )
        )
        == 24
    )
    await cli("schedule", "unpause", "a")
    assert [(e["id"], e["paused"], e["every"]) for e in await cli.json("schedules")] == [
        ("a", False, None),
        ("b", False, 3600),
    ]
    await cli("schedule", "delete", "a")
    assert "no schedule 'a'" in await cli.refusal("schedule", "pause", "a")
