"""Stories about limits, queues and schedules."""

import asyncio
from contextlib import suppress

import tarry
from tarry.model.clock import SECOND, to_datetime
from tests.simulation import workflows


async def tenants(stage):
    """Runs of two tenants wait for their workflow's limit, and some are stopped as they wait."""
    random = stage.random

    async def one(_):
        tenant = f"{stage.token} {random.choice('ab')}"
        options = {"priority": random.choice((0, 0, 5)), "group": random.choice((None, tenant))}
        run = await stage.start(
            workflows.exclusive, tenant, 0.2, random.choice((0, 0, 2)), **options
        )
        await stage.dawdle(0.5)
        with suppress(tarry.EntityConflictError):
            if act := random.choice((None, None, None, run.cancel, run.terminate, run.pause)):
                await stage.insist(act)
        outcome = await stage.outcome_despite_pauses(run)
        is_stopped = isinstance(outcome, tarry.RunCancelledError) and act not in (None, run.pause)
        stage.expect(outcome == tenant or is_stopped, "a run that waits gets its turn", outcome)

    await stage.each(5, one)


async def changing_limit(stage):
    """Steps of two queues share a limit, which changes as they wait."""

    async def fan_out(_):
        calls = [(stage.random.choice(("routed", "metered")), 0.1) for _ in range(4)]
        results = await stage.outcome(await stage.start(workflows.fan_out, calls))
        stage.expect(results == [*"0123"], "each step gives its own result", results)

    async def change():
        for count in stage.random.choices((1, workflows.MOST_SHARED), k=3):
            await stage.dawdle(0.4)
            await stage.insist(workflows.shared.set, concurrency=count)
        await stage.insist(workflows.shared.reset)

    await asyncio.gather(stage.each(2, fan_out), change())


async def _see_another_tick(stage, workflow):
    while not stage.cluster.is_calm:
        await asyncio.sleep(0.5)
    before = len(stage.ledger.ticks(workflow))
    while len(ticks := stage.ledger.ticks(workflow)) == before:  # or the history never finishes
        await asyncio.sleep(0.5)
    stage.expect(all(tick <= at for tick, at in ticks), "no tick is early", ticks)
    return [tick for tick, _ in ticks]


async def cron(stage):
    ticks = await _see_another_tick(stage, "every_second")
    stage.expect(ticks == sorted(set(ticks)), "a tick starts one run", ticks)


async def schedules(stage):
    """A schedule is saved by several processes, paused, and backfilled twice at once."""
    if stage.token != next(
        f"schedules-{n}" for n, s in enumerate(stage.ledger.stories) if s == "schedules"
    ):
        return  # two would count each other's runs
    began, overlap = stage.cluster.timeline.now, stage.random.choice(("allow", "skip"))
    run = workflows.report.bind(stage.random.choice((0, 1.2)))
    (schedule, *_) = await stage.each(
        2, lambda _: stage.insist(tarry.schedule, stage.token, run, every=1, overlap=overlap)
    )
    await stage.dawdle(2)
    await stage.insist(schedule.pause)
    await stage.dawdle(2)
    await stage.insist(schedule.unpause)
    end = stage.cluster.timeline.now
    await stage.each(2, lambda _: stage.insist(schedule.backfill, *map(to_datetime, (began, end))))
    while not stage.cluster.is_calm:
        await asyncio.sleep(0.5)
    await asyncio.sleep(5)  # a pause whose caller gave up on it may still land
    await stage.insist(schedule.unpause)
    ticks = await _see_another_tick(stage, "report")
    with suppress(tarry.ScheduleNotFoundError):
        await stage.insist(schedule.delete)
    stage.expect(len(ticks) == len(set(ticks)), "a tick starts one run", ticks)
    past = {tick for tick in range(0, end, SECOND)[began // SECOND :] if tick >= began}
    stage.expect(past <= {*ticks}, "a backfill leaves no tick without a run", ticks)


STORIES = [tenants, changing_limit, cron, schedules]
