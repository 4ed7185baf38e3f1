"""Stories about deploys, pauses and rewinds."""

import asyncio

from tarry.model import events
from tests.simulation import workflows
from tests.simulation.invariants import step_labels
from tests.simulation.workflows import Note


async def deploy(stage):
    """A patched release replaces the first, one worker at a time, while runs are under way."""

    async def roll_out():
        await stage.dawdle()
        stage.cluster.is_deployed = True
        await stage.cluster.roll_out(0.6)

    starting = stage.each(3, lambda _: stage.start(workflows.evolving), within=1.5)
    runs, _ = await asyncio.gather(starting, roll_out())
    for run in [*runs, await stage.start(workflows.evolving)]:
        outcome = await stage.outcome(run)
        labels = step_labels(stage.ledger.events_of(run.run_id, events.OperationEvent)).values()
        branch = "new" if "extra" in labels else "old"
        stage.expect(outcome == branch, "a run keeps to one side of a patch", run, outcome)
    stage.expect(outcome == "new", "a new run takes the patch", outcome)


async def rollback(stage):
    """A bad release goes out and is rolled back, while posts keep coming for a run."""
    cluster, start = stage.cluster, workflows.metering(None).workflows["meter"].bind(stage.token)

    def post(text):
        return stage.insist(Note(text).post, stage.token, text, start=start)

    async def deploy_and_undo():
        for cluster.mistake in (stage.random.choice(workflows.MISTAKES), None):
            await cluster.roll_out(0.3)
            await stage.dawdle()

    async with cluster.deploying:  # so that good code begins the run
        run = await post("first")
        await stage.hook_of(run)
        owners, _ = await asyncio.gather(
            stage.each(5, lambda n: post(f"note {n}"), within=4), deploy_and_undo()
        )
    stage.expect({*owners, await post("end")} == {run}, "a bad deploy frees no token", owners)
    seen, accepted = await stage.outcome(run), stage.accepted_texts()
    stage.expect(seen == accepted, "a rollback is the whole cure", seen, accepted)


async def pauses(stage):
    """A busy run is paused and unpaused, over and over."""
    run = await stage.start(workflows.collect, stage.token, stage.random.choice((2, 99)), 0.2, [])

    async def interrupt():
        for _ in range(3):
            await stage.dawdle(0.6)
            await stage.insist(run.pause)
            await stage.dawdle(0.6)
            await stage.insist(run.unpause)
        has_interrupted.set()
        return await stage.outcome_despite_pauses(run)

    async def send():
        await stage.each(4, lambda n: stage.send(f"note {n}", wait=60), 2)
        await has_interrupted.wait()
        await stage.insist(Note("end").resume, stage.token, "end", wait=60)

    has_interrupted = asyncio.Event()
    (seen, _), accepted = await asyncio.gather(interrupt(), send()), stage.accepted_texts()
    stage.expect(seen == accepted, "a pause loses no payload", seen, accepted)


async def rewinds(stage):
    """A run is taken back to any of its events, while payloads come and after it has ended."""
    run = await stage.start(workflows.one_by_one, stage.token, stage.random.random() < 0.5)

    async def interrupt():
        for _ in range(2):
            await stage.dawdle(1.2)
            await stage.rewind(run)

    async def send():
        for text in ("one", "two", "three", "end"):
            await stage.dawdle(0.5)
            await stage.insist(Note(text).post, stage.token, text)

    await asyncio.gather(interrupt(), send())
    for _ in range(2):
        seen = await stage.outcome_despite_pauses(run)
        stage.expect(seen == ["one", "two", "three"], "a rewind loses no payload", seen)
        await stage.rewind(run)
    await stage.outcome_despite_pauses(run)


STORIES = [deploy, rollback, pauses, rewinds]
