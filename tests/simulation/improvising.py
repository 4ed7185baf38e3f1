"""Random programs that mix every feature, to reach what no written story thought of."""

import asyncio
from contextlib import suppress
from functools import partial

import anyio

import tarry
from tests.simulation import workflows
from tests.simulation.workflows import Note, app

_STEPS = ("work", "work", "once", "flaky", "limited", "rated", "interruptible")
_STEPS += (
    "routed",
    "method",
    "per_label",
    "once_in_line",
    "flaky_in_line",
    "interruptible_in_line",
)
_LEAVES = (
    *("step", "step", "step", "sleep", "create", "await", "await", "dispose", "close"),
    *("child", "stray_child", "attribute", "resume", "fragile", "continue"),
    *("closure", "keyed_child", "state", "chunk", "patched"),
)
_BRANCHES = (
    *("sequence", "gather", "group", "race", "timeout", "background", "guarded"),
    *("anyio_group", "anyio_scope"),
)
_REFUSALS = (tarry.HookConflictError, tarry.HookDisposedError, tarry.HookNotFoundError)


def random_move(random, depth):
    """A move is [name, seconds, kind of step, inner moves]."""
    is_leaf = depth == 0 or random.random() < 0.35
    inner = [] if is_leaf else [random_move(random, depth - 1) for _ in range(2)]
    name = random.choice(_LEAVES if is_leaf else _BRANCHES)
    return [name, random.choice((0.001, 0.05, 0.3)), random.choice(_STEPS), inner]


async def _write(label, seconds):
    await tarry.get_writable().write([label, tarry.get_step_metadata().step_id])
    await workflows.work.function(label, seconds)


class _Performance:
    def __init__(self, token, moves, generation):
        self.token, self.moves, self.generation = token, moves, generation
        self.hook = Note.wait(token=token)
        self.seen = [None]  # first, the latest state
        self.tasks = []

    async def make(self, move, place):
        name, seconds, step, inner = move
        parts = [lambda n=n: self.make(inner[n], f"{place}.{n}") for n in range(len(inner))]
        with suppress(*_REFUSALS):
            if inner:
                await self._branch(name, seconds, *parts)
            else:
                await self._leaf(name, seconds, step, place)
        self.seen.append([place, tarry.time_ns(), tarry.random().randrange(100)])

    async def _branch(self, name, seconds, first, second):
        match name:
            case "sequence":
                await first()
                await second()
            case "gather":
                await asyncio.gather(first(), second())
            case "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(first())
                    group.create_task(second())
            case "anyio_group":
                async with anyio.create_task_group() as group:
                    group.start_soon(first)
                    group.start_soon(second)
            case "anyio_scope":
                with anyio.move_on_after(seconds):
                    await first()
                await second()
            case "race":
                tasks = [asyncio.create_task(first()), asyncio.create_task(second())]
                for loser in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[1]:
                    loser.cancel()
            case "timeout":
                with suppress(TimeoutError):
                    await asyncio.wait_for(first(), seconds)
                await second()
            case "background":
                self.tasks.append(asyncio.create_task(first()))
                await second()
            case "guarded":
                try:
                    await first()
                finally:
                    await second()

    async def _leaf(self, name, seconds, step, label):
        match name:
            case "step":
                with suppress(tarry.FatalError):
                    await workflows.step_named(step)(label, seconds)
            case "closure":
                call = partial(workflows.work.function, label, seconds)
                await tarry.run_step("closure", call, key=label, max_retries=None)
            case "keyed_child":
                flow = workflows.nap.with_options(key=f"{self.token} {seconds}", reuse="ended")
                self.seen.append((await tarry.start(flow, "keyed", seconds)).run_id)
            case "state":
                tarry.set_state(label)
                self.seen[0] = label
            case "chunk":
                write = partial(_write, label, seconds)
                await tarry.run_step("chunk", write, key=label, max_retries=None)
            case "patched":
                self.seen.append(tarry.patched(step))
            case "sleep":
                await tarry.sleep(seconds)
            case "create":
                self.hook.dispose()
                self.hook = Note.wait(token=self.token)
            case "await":
                with suppress(TimeoutError):
                    self.seen.append((await asyncio.wait_for(self.hook, 2 * seconds)).text)
            case "dispose":
                self.hook.dispose()
            case "close":
                self.seen += [note.text for note in await self.hook.close()]
            case "child" | "stray_child":
                flow = workflows.nap if step in ("work", "once", "flaky") else workflows.exclusive
                child = await tarry.start(flow, label if flow is workflows.nap else step, seconds)
                if name == "child":
                    with suppress(tarry.RunCancelledError):
                        self.seen.append(await child.return_value())
            case "attribute":
                await tarry.set_attributes(place=label)
            case "resume":
                await Note(str(tarry.uuid4())).resume(f"{self.token} unclaimed", wait=seconds)
            case "fragile":
                await workflows.fragile(label)
            case "continue" if self.generation == 0:
                await tarry.continue_as_new(self.token, self.moves, 1)


@app.workflow
async def improvise(token: str, moves: list, generation: int) -> list:
    """Its result holds the order of all that it did, with times and random numbers."""
    performance = _Performance(token, moves, generation)
    for place, move in enumerate(moves):
        await performance.make(move, f"{generation}.{place}")
    return performance.seen


async def improvisation(stage):
    random = stage.random
    moves = [random_move(random, random.choice((1, 2, 3))) for _ in range(3)]
    run = await stage.start(
        improvise,
        stage.token,
        moves,
        0,
        timeout=random.choice((None, None, 1)),
        priority=random.choice((0, 0, 1, -1)),
    )

    async def interfere_and_wait():
        await stage.dawdle(2)
        interference = random.choice((None, "cancel", "terminate", "pause", "rewind"))
        with suppress(tarry.EntityConflictError):
            if interference == "rewind":
                await stage.rewind(run)
            elif interference is not None:
                await stage.insist(getattr(run, interference))
        await see_through()

    async def see_through():
        # One failure may end the run while another is still in its `finally`, and comes up next.
        for _ in range(str(moves).count("fragile")):
            if isinstance(await stage.outcome_despite_pauses(run), tarry.WorkflowRunFailedError):
                await stage.retry(run)
        outcome = await stage.outcome_despite_pauses(run)
        is_mended = not isinstance(outcome, tarry.WorkflowRunFailedError)
        stage.expect(is_mended, "a retry goes past the failure", outcome)
        if isinstance(outcome, list) and outcome[0] is not None:
            state = await stage.insist(run.state)
            stage.expect(state == outcome[0], "the state is the last that was set", state, outcome)
        chunks = [tuple(each) for each in await stage.insist(lambda: run.readable().whole())]
        stage.expect(len({*chunks}) == len(chunks), "a step's chunks are there once", chunks)

    async def send(number):
        if random.random() < 0.3:  # it goes back to the token unless it is taken
            await stage.insist(Note(f"post {number}").post, stage.token, f"post {number}")
        else:
            await stage.send(f"note {number}", wait=0.3)

    sending = stage.each(3, send, within=1.5)
    await asyncio.gather(interfere_and_wait(), sending)


STORIES = [improvisation]
