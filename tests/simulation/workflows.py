"""The workflows that the simulated workers run. Each step's first argument labels it in its run."""

import asyncio
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache

import tarry
from tarry.model.cron import by_interval
from tarry.model.events import RunRetried

CONCURRENCY = 2
MOST_SHARED = 3
STARTS_A_SECOND = 3
MISTAKES = ("inserted step", "renamed step", "typo", "required field", "removed workflow")

victims = []  # the timeline, for code that kills the process that it runs in
app = tarry.Workflows()
scheduled = tarry.Workflows()
first_release = tarry.Workflows()
patched_release = tarry.Workflows()
shared = tarry.Limit("shared", concurrency=2)


@dataclass
class Note(tarry.BaseHook):
    text: str


@contextmanager
def _observed(label):
    """Tells the ledger that a step runs, and gives a number that no other execution has."""
    node, info = asyncio.get_running_loop(), tarry.get_step_metadata()
    execution = node.cluster.ledger.began(node, info.run_id, label, info.step_name)
    try:
        yield len(node.cluster.ledger.executions)
    finally:
        execution.ended = node.timeline.now


async def _work(label: str, seconds: float = 0) -> str:
    with _observed(label):
        if seconds:
            await asyncio.sleep(seconds)
    return label


work = app.step(name="work", max_retries=None)(_work)
once = app.step(name="once", max_retries=0)(_work)
limited = app.step(name="limited", max_retries=None, concurrency=CONCURRENCY)(_work)
rated = app.step(name="rated", max_retries=None, rate=f"{STARTS_A_SECOND}/s")(_work)
interruptible = app.step(name="interruptible", max_retries=None, cancellable=True)(_work)
routed = app.step(name="routed", max_retries=None, queue="gpu", limit=shared)(_work)
metered = app.step(name="metered", max_retries=None, limit=shared)(_work)
per_label = app.step(
    name="per_label", max_retries=None, concurrency=1, per=lambda label: label[-1]
)(_work)
app.step(name="once_in_line", max_retries=0, concurrency=5)(_work)
app.step(name="interruptible_in_line", max_retries=None, cancellable=True, concurrency=5)(_work)


class Desk:
    @app.step(max_retries=None, concurrency=1)
    async def method(self, label: str, seconds: float = 0) -> str:
        return await _work(label, seconds)


def step_named(name):
    return Desk().method if name == "method" else app.steps[name]


def limit_of(step, label):
    """Which limit a call is under, and the most that it ever allows at once."""
    return {
        "limited": ("limited", CONCURRENCY),
        "method": ("method", 1),
        "per_label": (label[-1], 1),
        **dict.fromkeys(("routed", "metered"), ("shared", MOST_SHARED)),
    }.get(step)


@app.step(max_retries=None)
async def flaky(label: str, seconds: float) -> str:
    await _work(label, seconds)
    if tarry.get_step_metadata().attempt == 1:
        raise ConnectionError("The first attempt fails.")
    return label


app.step(name="flaky_in_line", max_retries=None, concurrency=5)(flaky.function)


@app.step(max_retries=None)
async def fragile(label: str) -> str:
    await _work(label)
    ledger = asyncio.get_running_loop().cluster.ledger
    if not ledger.events_of(tarry.get_step_metadata().run_id, RunRetried):
        raise tarry.FatalError("It fails until the run is retried.")
    return label


@app.step(max_retries=None)
async def label_run(label: str) -> None:
    with _observed(label):
        await tarry.set_attributes(by_step=label)


@app.step(max_retries=None, backoff=0.05)
async def speak(label: str, count: int, manner: str) -> list[list]:
    """Each attempt words its chunks anew, unless it repeats, and the first may fail."""
    with _observed(label) as serial:
        writable, info = tarry.get_writable(), tarry.get_step_metadata()
        said = info.checkpoint or []
        for place in range(len(said), count):
            said.append([label, place, 0 if manner == "repeats" else serial])
            await writable.write(said[-1])
            tarry.heartbeat(said if manner == "checkpoints" else None)
            await asyncio.sleep(0.15)
            if (info.attempt, place) == (1, 2):
                raise ConnectionError("The first attempt fails.")
    return said


speak_in_line = app.step(name="speak_in_line", max_retries=None, backoff=0.05, concurrency=5)(
    speak.function
)


@app.step(max_retries=2, backoff=0.05)
async def unruly(label: str, how: str) -> None:
    with _observed(label):
        if how == "exits":
            raise SystemExit
        asyncio.current_task().cancel()
        await asyncio.sleep(1)


def _kill_this_process():
    if (process := victims[0].current) is not None:  # there is none in the last replay
        process.crash()


_UNSEEN = {"kill": _kill_this_process}  # by the determinism check


@app.step(max_retries=None)
async def deadly(label: str, seconds: float) -> None:
    await _work(label, seconds)
    _kill_this_process()


app.step(name="deadly_in_line", max_retries=None, concurrency=5)(deadly.function)


@app.workflow
async def poisonous(culprit: str, seconds: float) -> None:
    if culprit != "poisonous":
        await asyncio.gather(work("beside", 0.3), app.steps[culprit]("deadly", seconds))
    elif seconds:
        await work("before", seconds)
    _UNSEEN["kill"]()


@app.workflow
async def misbehave(how: str) -> str:
    try:
        await unruly("unruly", how)
    except tarry.RetriesExhaustedError:
        return "failed"


@app.workflow
async def impatient(seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(flaky("given up", 0.1), seconds)
    await tarry.sleep(2)


@app.workflow
async def collect(token: str, per_log: int, seconds: float, seen: list[str]) -> list[str]:
    taken = 0
    async with Note.wait(token=token) as hook:
        async for note in hook:
            if note.text == "end":
                break
            seen.append(await work(note.text, seconds))
            if (taken := taken + 1) == per_log:
                await tarry.continue_as_new(token, per_log, seconds, seen)
    return seen


@app.workflow
async def auction(token: str) -> str:
    async with Note.wait(token=token) as hook:
        first = await hook
    return await work(first.text)


@app.workflow
async def relay(token: str, texts: list[str]) -> None:
    for text in texts:
        await Note(text).resume(token, wait=60)


@app.workflow
async def contend(token: str, moves: list[str]) -> list[str]:
    """Makes its moves on a token that others want too."""
    seen, hook = [], Note.wait(token=token)
    for place, move in enumerate(moves):
        if move == "create":
            hook = Note.wait(token=token)
        elif move == "dispose":
            hook.dispose()
        elif move == "step":
            await work(str(place), 0.1)
        elif move == "sleep":
            await tarry.sleep(0.3)
        elif move == "close":
            seen += [note.text for note in await hook.close()]
        elif move == "raise":
            raise LookupError(seen)
        else:
            with suppress(TimeoutError, tarry.HookConflictError, tarry.HookDisposedError):
                async with asyncio.timeout(0.5):
                    seen.append((await hook).text)
    return seen


@app.workflow
async def fan_out(calls: list[tuple[str, float]]) -> list[str]:
    async def call(label, name, seconds):
        try:
            return await step_named(name)(label, seconds)
        except tarry.FatalError:
            return f"{name} failed"

    return await asyncio.gather(*(call(str(n), *each) for n, each in enumerate(calls)))


@app.workflow
async def nap(label: str, seconds: float) -> str:
    await tarry.sleep(seconds)
    return await work(label)


@app.workflow
async def parent(count: int) -> list[str]:
    children = [await tarry.start(nap, str(n), 0.1 * n) for n in range(count)]
    doomed = await tarry.start(nap, "doomed", 3600)
    await doomed.cancel()
    with suppress(tarry.RunCancelledError):
        await doomed.return_value()
    return [*await asyncio.gather(*(run.return_value() for run in children)), await doomed.status()]


@app.workflow
async def saga(token: str, endless: bool) -> str:
    """If it is endless, only a cancel ends it, its child, or its cancellable step."""
    async with Note.wait(token=token):
        try:
            await tarry.start(nap, "bound", 3600 if endless else 0.2)
            await tarry.start(nap.with_options(detached=True), "detached", 0.8)
            await asyncio.wait_for(work("charge", 0.3), 3600)
            return await interruptible("ship", 3600 if endless else 0.2)
        except asyncio.CancelledError:
            await work("refund")
            raise


@app.workflow
async def breakable(token: str, hook_first: bool) -> list[str]:
    """Fails at a step, with a hook that is created before it, or on the way out."""
    hook = Note.wait(token=token) if hook_first else None
    await work("before")
    try:
        await asyncio.gather(fragile("fragile"), work("beside", 0.1))
    finally:
        hook = hook or Note.wait(token=token)
        await tarry.sleep(0.3)
    seen = []
    async with hook:
        while (text := (await hook).text) != "end":
            seen.append(text)
    return seen


@app.workflow
async def labelled(label: str) -> None:
    await tarry.set_attributes(stage="first", passing="yes")
    await label_run(label)
    await tarry.remove_attributes("passing")
    await tarry.set_attributes(stage=label)


@app.workflow
async def narrate(count: int, manners: list[str], is_queued: bool) -> list[list[list]]:
    step = speak_in_line if is_queued else speak
    return await asyncio.gather(*(step(str(n), count, each) for n, each in enumerate(manners)))


@app.workflow
async def deduplicate(token: str, retain: float) -> str | None:
    first = await Note.wait(token=token, retain=retain).get_conflict()
    return first.run_id if first else None


@app.workflow
async def session(token: str, most: int) -> list[str]:
    hook, seen = Note.wait(token=token), []
    with suppress(TimeoutError):
        while len(seen) < most:
            seen.append(await work((await asyncio.wait_for(hook, 0.2)).text, 0.05))
    return seen + [note.text for note in await hook.close()]


@app.workflow
async def shift(token: str, hooks: int, holds_on: bool) -> list[str]:
    """Takes one payload with each of a few hooks, and leaves the rest to whoever comes next."""
    seen = []
    for _ in range(hooks):
        hook = Note.wait(token=token)
        with suppress(TimeoutError, tarry.HookConflictError):
            for _ in range(1 + 2 * holds_on):
                seen.append((await asyncio.wait_for(hook, 0.5)).text)
        if holds_on:
            break
        hook.dispose()
        await tarry.sleep(0.02)
    return seen


@app.workflow
async def answer(token: str, count: int, closes: bool) -> list[str]:
    hook, seen = Note.wait(token=token), []

    def reply(note):
        hook.reply(note, [len(seen), note.text])
        seen.append(note.text)

    while len(seen) < count:
        note = await hook
        await work(note.text, 0.05)
        reply(note)
    for note in await hook.close() if closes else ():
        reply(note)
    return seen


@app.workflow
async def serve(manual: bool) -> list[str]:
    seen = []
    async with tarry.webhook(respond="manual" if manual else "auto") as hook:
        async for request in hook:
            seen.append(await work(request.body.decode()))
            if manual:
                hook.reply(request, str(len(seen)))
            if seen[-1] == "end":
                break
    return seen


@app.workflow
async def one_by_one(token: str, has_a_hook_for_each: bool) -> list[str]:
    seen, hook = [], Note.wait(token=token)
    while (text := (await hook).text) != "end":
        if has_a_hook_for_each:
            hook.dispose()
            hook = Note.wait(token=token)
        seen.append(await work(text, 0.1))
    return seen


@dataclass
class SignedNote(tarry.BaseHook):
    text: str
    author: str


@cache
def metering(mistake):
    """A release of one workflow, with one of the MISTAKES or with none."""
    release = tarry.Workflows()

    async def meter(token: str) -> list[str]:
        if mistake == "inserted step":
            await work("audit")
        await (flaky if mistake == "renamed step" else limited)("fee", 0)
        seen, beside = [], asyncio.ensure_future(work("beside", 2))
        async for note in (SignedNote if mistake == "required field" else Note).wait(token=token):
            if (text := note.txet if mistake == "typo" else note.text) == "end":
                await beside
                return seen
            seen.append(await work(text, 0.1))

    if mistake != "removed workflow":
        release.workflow(meter)
    return release


@scheduled.workflow(cron="* * * * *")
async def every_second() -> None:
    await work("tick")


every_second.timing = by_interval(1)  # a minute would be longer than a history


@app.workflow
async def report(seconds: float) -> None:
    await work("report", seconds)


@app.workflow(concurrency=1, per="tenant")
async def exclusive(tenant: str, seconds: float, depth: int = 0) -> str:
    if depth:
        await (await tarry.start(exclusive, tenant, seconds, depth - 1)).return_value()
    return await work(tenant, seconds)


@first_release.workflow(name="evolving")
async def evolving() -> str:
    await work("first", 0.2)
    await work("last", 0.2)
    await tarry.sleep(0.3)
    return "old"


@patched_release.workflow(name="evolving")
async def evolved() -> str:
    await work("first", 0.2)
    if is_new := tarry.patched("extra"):
        await tarry.sleep(0.1)
        await work("extra")
    await work("last", 0.2)
    await tarry.sleep(0.3)
    return "new" if is_new else "old"
