"""The mixed load of soak.py: workflows, and for each a scenario that drives it and checks it."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tarry

wf = tarry.Workflows(namespace="soak")
poison = tarry.Workflows(namespace="poison")
POISONED = 13  # an exit code
WAIT = 600


@dataclass
class Note(tarry.BaseHook):
    number: int
    text: str = ""


class WrongResultError(Exception):
    pass


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResultError(f"{what}: found {found!r}, wanted {wanted!r}")


@wf.step(max_retries=None, backoff=0)
async def double(number: int) -> int:
    await asyncio.sleep(0.01)
    return 2 * number


@wf.workflow
async def approval(token: str) -> int:
    async with Note.wait(token) as hook, asyncio.timeout(86400):
        note = await hook
    return await double(note.number) + len(note.text)


async def approve_three_times(token, folder):
    run = await tarry.start(approval.with_options(key=token, attributes={"kind": "soak"}), token)
    hook = await tarry.get_hook_by_token(token, wait=WAIT)
    note = Note(21, "x" * 2000)
    message = await note.message(hook, resume_id="once")
    await asyncio.gather(note.resume(token, resume_id="once"), tarry.deliver(message.to_bytes()))
    expect("approval", await run.return_value(), 2042)
    await tarry.deliver(message)
    hook_events = [event.type for event in await run.events() if event.type.startswith("hook")]
    expect("hook events", hook_events, ["hook_created", "hook_received", "hook_disposed"])
    return {"payloads": 1}


@wf.step(max_retries=None, backoff=0)
async def sign(journal: str, place: int) -> int:
    attempt = tarry.get_step_metadata().attempt
    with open(journal, "a") as file:
        file.write(f"{place} {attempt}\n")
    await asyncio.sleep(0.03)
    return attempt


@wf.step(max_retries=0)
async def sign_at_most_once(journal: str, place: int) -> int:
    return await sign(journal, place)


@wf.workflow
async def chain(journal: str) -> list[int]:
    attempts = [await sign(journal, place) for place in range(4)]
    await tarry.sleep("20ms")
    try:
        await sign_at_most_once(journal, 4)
    except tarry.FatalError:
        tarry.logger.info("cut_off")
    return attempts


async def sign_in_a_row(token, folder):
    journal = Path(folder, token)
    recorded = await (await tarry.start(chain, str(journal))).return_value()
    began = [tuple(map(int, line.split())) for line in journal.read_text().splitlines()]
    journal.unlink()
    expect("attempts that ran twice", len(began), len(set(began)))
    last = [max(attempt for place, attempt in began if place == step) for step in range(4)]
    expect("last attempt of each step", last, recorded)
    expect("repeats of an at-most-once step", [each for each in began if each > (4, 1)], [])
    return {"steps cut off": sum(recorded) - len(recorded)}


@wf.workflow
async def inbox(token: str, seen: list[int]) -> list[int]:
    async for note in Note.wait(token):
        if note.number < 0:
            break
        seen.append(note.number)
        if len(seen) % 4 == 0:
            await tarry.continue_as_new(token, seen)
    return seen


async def post_in_order(token, folder):
    await Note(0).post(token, resume_id="0")
    run = await tarry.start(inbox, token, [])
    for number in [*range(10), -1]:
        await Note(number).post(token, resume_id=str(number))
        await asyncio.sleep(0.01)
    expect("inbox", await run.return_value(), list(range(10)))
    return {"payloads": 11}


@wf.step(max_retries=None, backoff=0, concurrency=8)
def square(number: int) -> int:
    return number * number


@wf.workflow
async def child(number: int) -> int:
    return await square(number)


@wf.workflow
async def family(token: str) -> int:
    labelled = child.with_options(attributes={"family": token})
    children = [await tarry.start(labelled, number) for number in range(3)]
    return sum(await asyncio.gather(*(each.return_value() for each in children)))


async def raise_children(token, folder):
    expect("family", await (await tarry.start(family, token)).return_value(), 5)
    children = [info.status async for info in tarry.list_runs(attributes={"family": token})]
    expect("children", children, ["completed"] * 3)
    return {}


@wf.step(max_retries=None, backoff=0)
async def say(text: str) -> None:
    await tarry.get_writable().write(text)


@wf.workflow
async def counter(token: str) -> None:
    total = 0
    try:
        async with Note.wait(token) as hook:
            async for note in hook:
                total += note.number
                hook.reply(note, total)
    finally:
        await say(f"total {total}")


async def ask_then_cancel(token, folder):
    run = await tarry.start(counter, token)
    await tarry.get_hook_by_token(token, wait=WAIT)
    expect("answers", [await Note(number).ask(token) for number in (1, 2, 3)], [1, 3, 6])
    await run.cancel()
    expect("stream", [chunk async for chunk in run.readable()], ["total 6"])
    expect("status", await run.status(), "cancelled")
    return {"payloads": 3}


@wf.step(max_retries=1, backoff=0)
async def narrate(count: int) -> list[str]:
    """Each attempt words its chunks anew, from its checkpoint on."""
    info, out = tarry.get_step_metadata(), tarry.get_writable()
    said = info.checkpoint or []
    for place in range(len(said), count):
        said.append(f"{place} by {info.attempt}")
        await out.write(said[-1])
        if place == 1:
            tarry.heartbeat(said)
        await asyncio.sleep(0.003)
    if info.attempt == 1:
        raise ConnectionError
    return said


@wf.workflow
async def story() -> list[str]:
    return await narrate(6)


async def follow_a_stream(token, folder):
    run, had, cursor, rewinds = await tarry.start(story), [], None, 0
    while True:
        reader = run.readable(cursor=cursor)
        try:
            had.append(await anext(reader))
        except tarry.StreamRewoundError as rewound:
            had, rewinds = had[: rewound.keep], rewinds + 1
        except StopAsyncIteration:
            break
        cursor = reader.cursor
    expect("chunks as they came", had, await run.return_value())
    expect("chunks read later", [chunk async for chunk in run.readable()], had)
    return {"rewinds": rewinds}


@wf.workflow
async def shift(token: str) -> list[int]:
    """Takes one payload with each of three hooks, and leaves the rest to the next run."""
    taken = []
    for _ in range(3):
        async with Note.wait(token) as hook:
            taken.append((await hook).number)
        await double(0)
    return taken


async def post_to_short_lived_hooks(token, folder):
    await asyncio.gather(*(Note(n).post(token, resume_id=str(n)) for n in range(9)))
    taken = []
    for _ in range(3):
        taken += await (await tarry.start(shift, token)).return_value()
    expect("posts", taken, list(range(9)))
    return {"payloads": 9}


@poison.step(max_retries=None)
async def exhaust_memory() -> None:
    os._exit(POISONED)


@poison.workflow
async def poisoned() -> int:
    beside = asyncio.create_task(double(21))
    try:
        await exhaust_memory()
    except tarry.FatalError as verdict:
        return await beside * ("exhaust_memory killed" in str(verdict))
    return 0


async def poison_the_workers(token, folder):
    run = await tarry.start(poisoned)
    try:
        expect("poison", await run.return_value(), 42)
    finally:
        with suppress(tarry.EntityConflictError):  # the load may end first
            await run.terminate()
    return {"poison steps singled out": 1}


SCENARIOS = [
    *(approve_three_times, sign_in_a_row, post_in_order, raise_children, ask_then_cancel),
    *(follow_a_stream, post_to_short_lived_hooks),
]
