"""Stories about runs and steps. Each drives some from outside, and checks what only it can know."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

import tarry
from tarry.model import events
from tarry.model.clock import SECOND
from tests.simulation import workflows
from tests.simulation.cluster import Unanswered
from tests.simulation.invariants import step_labels
from tests.simulation.workflows import Note


async def steps(stage):
    """Plain, failing, at-most-once and limited steps, side by side in several runs."""
    random = stage.random
    kinds = random.sample(("work", "once", "flaky", "limited", "rated", "routed", "method"), 2)

    async def fan_out(number):
        calls = [(random.choice(kinds), random.choice((0, 0.1, 0.4))) for _ in range(4)]
        results = await stage.outcome(await stage.start(workflows.fan_out, calls))
        for place, ((kind, _), result) in enumerate(zip(calls, results, strict=True)):
            allowed = (str(place), "once failed") if kind == "once" else (str(place),)
            stage.expect(result in allowed, "each step gives its own result", calls, results)

    await stage.each(random.randint(1, 3), fan_out)


async def starts(stage):
    """One key started from several processes, with a delay; and a start that has no key."""
    keyed = workflows.nap.with_options(key=stage.token, delay=0.5)
    unkeyed = partial(tarry.start, workflows.nap, stage.token, 0)
    with suppress(Unanswered):
        await stage.cluster.attempt(unkeyed)
    runs = await stage.each(3, lambda _: stage.insist(tarry.start, keyed, "keyed", 0))
    stage.expect(len(set(runs)) == 1, "a key starts one run", runs)
    stage.expect(await stage.outcome(runs[0]) == "keyed", "a key starts one run", runs)
    created, started = stage.ledger.logs[runs[0].run_id, 0][:2]
    stage.expect(started.time >= created.time + SECOND // 2, "a delayed start waits", runs[0])
    arguments = [log[0].arguments for log in stage.ledger.logs.values()]
    copies = sum(each == workflows.nap.signature.encode((stage.token, 0), {}) for each in arguments)
    stage.expect(copies <= 1, "a start makes one run at most", copies)


async def time_limit(stage):
    seconds = stage.random.choice((0.3, 0.5, 3600))
    run = await stage.start(workflows.nap, "in time", seconds, timeout=0.6)
    outcome = await stage.outcome(run)
    log = stage.ledger.logs[run.run_id, 0]
    deadline = log[0].time + 0.6 * SECOND
    if isinstance(outcome, tarry.RunCancelledError):
        stage.expect(log[-1].time >= deadline, "a time limit does not strike early", run)
    else:
        (done,) = stage.ledger.events_of(run.run_id, events.StepCompleted)
        stage.expect(outcome == "in time", "a time limit ends a run", outcome)
        stage.expect(done.time <= deadline, "a time limit ends a run", run)


async def children(stage):
    count = stage.random.randint(1, 3)
    run = await stage.start(workflows.parent, count)
    results = await stage.outcome(run)
    stage.expect(results == [*map(str, range(count)), "cancelled"], "children report", results)
    stage.expect(len(stage.children_of(run)) == count + 1, "a child starts once", run)


async def cancelling(stage):
    """A cancel or a terminate lands anywhere in a saga that has children."""
    endless, terminates = stage.random.random() < 0.5, stage.random.random() < 0.3
    run = await stage.start(workflows.saga, stage.token, endless)
    await stage.dawdle()
    try:
        await stage.insist(run.terminate if terminates else run.cancel)
    except tarry.EntityConflictError:
        stage.expect(await stage.outcome(run) == "ship", "only an ended run refuses a cancel", run)
        return
    outcome = await stage.outcome(run)
    stage.expect(isinstance(outcome, tarry.RunCancelledError), "a cancel is not swallowed", run)
    log = stage.ledger.logs[run.run_id, 0]
    stage.expect(log[-1].terminated == terminates, "a cancel is not swallowed", run)
    for child in stage.children_of(run):
        if child.extras().detached:
            result = await stage.outcome(tarry.get_run(child.id))
            stage.expect(result == "detached", "a detached child outlives its parent", result)
    if not terminates:
        _check_clean_up(stage, run, log)


def _check_clean_up(stage, run, log):
    labels = step_labels(log)
    order = [(event.type, labels.get(getattr(event, "op", None))) for event in log]
    shipped, refund = ("step_completed", "ship"), ("step_started", "refund")
    if ("step_started", "charge") in order and shipped not in order:
        stage.expect(("step_completed", "refund") in order, "a cancelled body cleans up", run)
    if refund in order:
        later = order[order.index(refund) :]
        charged = [each for each in later if each[1] == "charge" and each[0] != "step_unqueued"]
        stage.expect(not charged, "a cancel lets steps settle", run)


async def retrying(stage):
    """A run fails with payloads accepted, and is revived."""
    run = await stage.start(workflows.breakable, stage.token, stage.random.random() < 0.5)

    async def revive():
        failure = await stage.outcome(run)
        stage.expect(isinstance(failure, tarry.WorkflowRunFailedError), "a step's failure", failure)
        await stage.each(2, lambda _: stage.retry(run), within=0.2)

    await asyncio.gather(revive(), stage.each(3, lambda n: stage.send(f"note {n}", wait=60), 0.6))
    await stage.insist(Note("end").resume, stage.token, "end", wait=60)
    seen, accepted = await stage.outcome(run), stage.accepted_texts()
    stage.expect(seen == accepted, "a retry loses no payload", seen, accepted)
    first_log, second_log = (stage.ledger.logs[run.run_id, number] for number in (0, 1))
    done = next(event for event in first_log if isinstance(event, events.StepCompleted))
    stage.expect(done in second_log, "a retry keeps what came before the failure", run)
    revivals = stage.ledger.events_of(run.run_id, events.RunRetried)
    stage.expect(len(revivals) == 1, "a failure is retried once", run)


async def attributes(stage):
    run = await stage.start(workflows.labelled, stage.token, attributes={"given": stage.token})
    outcome = await stage.outcome(run)
    found = await stage.insist(run.attributes)
    expected = dict.fromkeys(("given", "stage", "by_step"), stage.token)
    if isinstance(outcome, Exception):
        raise outcome
    stage.expect(found == expected, "attributes are as last set", found)

    async def listed(**wanted):
        return [info.run_id async for info in tarry.list_runs(attributes=wanted)]

    current = await stage.insist(listed, stage=stage.token)
    stage.expect(current == [run.run_id], "a run is listed by its attributes", current)
    removed = await stage.insist(listed, passing="yes")
    stage.expect(run.run_id not in removed, "a run is listed by its attributes", removed)


async def streams(stage):
    """A reader follows steps that are retried, and comes back by its cursor when it dies."""
    manners = stage.random.choices(("rewords", "repeats", "checkpoints"), k=2)
    run, chunks, cursors = (
        await stage.start(workflows.narrate, 6, manners, stage.random.random() < 0.4),
        [],
        [None],
    )

    async def follow():
        async with aclosing(run.readable(cursor=cursors[-1])) as reader:
            while True:
                try:
                    async for chunk in reader:
                        chunks.append(chunk)
                        cursors.append(reader.cursor)
                    return
                except tarry.StreamRewoundError as rewound:
                    is_due = rewound.keep < len(chunks) and manners != ["repeats"] * 2
                    stage.expect(is_due, "only a change rewinds a reader", chunks, rewound.keep)
                    del chunks[rewound.keep :]
                    cursors.append(reader.cursor)

    await stage.insist(follow)
    recorded = await stage.outcome(run)
    later = await stage.insist(lambda: run.readable().whole())
    stage.expect(chunks == later, "all readers end with the same chunks", chunks, later)
    by_step = [[chunk for chunk in later if chunk[0] == label] for label in "01"]
    stage.expect(by_step == recorded, "a stream holds each step's chunks once", later, recorded)


async def poison(stage):
    """A step or a body kills each worker that runs it. No other run may fail for that."""
    culprit = stage.random.choice(("deadly", "deadly_in_line", "poisonous"))
    run = await stage.start(workflows.poisonous, culprit, stage.random.choice((0, 0.2)))
    ending = await stage.outcome(run)
    stage.expect(f"{culprit} killed" in str(ending), "a culprit is failed by name", ending)


async def unruly_steps(stage):
    run = await stage.start(workflows.misbehave, stage.random.choice(("exits", "cancels itself")))
    await stage.start(workflows.impatient, stage.random.choice((0.01, 0.05, 0.5)))
    stage.expect(await stage.outcome(run) == "failed", "an unruly step fails", run)
    retries = stage.ledger.events_of(run.run_id, events.StepRetrying)
    own = [each for each in retries if each.failure and not each.cut_offs]
    stage.expect(len(own) == 2, "only a step's own failures use up its retries", retries)


STORIES = [
    *(steps, starts, time_limit, children, cancelling),
    *(retrying, attributes, streams, poison, unruly_steps),
]
