"""The workflows that a cluster runs. Steps tell the test what they do through a shared file."""

import asyncio
import json
import os
import time
from dataclasses import dataclass

import tarry
from tests.support.waiting import until

wf = tarry.Workflows()
folder = None  # of the test


@dataclass
class Note(tarry.BaseHook):
    value: int | str


def record(what, **details):
    with open(folder / "journal", "a") as journal:
        journal.write(json.dumps({"what": what, "pid": os.getpid(), **details}) + "\n")


def recorded(*kinds):
    path = folder / "journal"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [entry for entry in map(json.loads, whole_lines) if entry["what"] in kinds]


async def until_recorded(what, count=1):
    await until(lambda: len(recorded(what)) >= count)
    return recorded(what)


def open_gate(name="gate"):
    (folder / name).touch()


async def until_open(name="gate"):
    await until((folder / name).exists, 100)


def record_attempt(what):
    info = tarry.get_step_metadata()
    record(what, step_id=info.step_id, attempt=info.attempt)


@wf.step(max_retries=None)
async def quick() -> int:
    record_attempt("quick")
    return os.getpid()


@wf.step(max_retries=1, backoff=0)
async def gated() -> int:
    record_attempt("gated")
    await until_open()
    return os.getpid()


@wf.step(max_retries=0)
async def gated_once() -> int:
    return await gated()


@wf.step
def forks() -> int:
    """Its child outlives the worker, with copies of all its descriptors."""
    if os.fork() == 0:
        while not (folder / "gate").exists() and folder.exists():
            time.sleep(0.01)
        os._exit(0)
    return os.getpid()


@wf.workflow
async def forks_then_gated() -> list[int]:
    return [await forks(), await gated()]


@wf.workflow
async def where() -> int:
    return await quick()


@wf.workflow
async def quick_then_gated() -> list[int]:
    return [await quick(), await gated()]


@wf.workflow
async def at_most_once() -> int:
    return await gated_once()


@wf.workflow
async def hold(token: str, times: int = 1) -> list[int | str]:
    """Creates and disposes a hook for each payload."""
    values = []
    for _ in range(times):
        async with Note.wait(token) as hook:
            values.append((await hook).value)
    await quick()
    return values


@wf.workflow
async def collect(token: str) -> list[int | str]:
    values = []
    async for note in Note.wait(token):
        if note.value == "end":
            break
        values.append(note.value)
    return values


@wf.workflow
async def collect_across_logs(token: str, values: list[int | str], logs: int) -> tuple[list, int]:
    async for note in Note.wait(token):
        if note.value == "end":
            break
        values.append(note.value)
        if len(values) % 3 == 0:
            await tarry.continue_as_new(token, values, logs + 1)
    return values, logs


@wf.workflow
async def take_a_few(token: str) -> list[int | str]:
    hook = Note.wait(token)
    first = await hook
    return [note.value for note in [first, *await hook.close()]]


@wf.step(concurrency=3, max_retries=None, backoff=0)
async def limited() -> None:
    record("entered")
    await until_open()
    await asyncio.sleep(0.005)
    record("left")


@wf.workflow
async def crowd(steps: int) -> None:
    await asyncio.gather(*(limited() for _ in range(steps)))


@wf.step(concurrency=2, per="tenant", max_retries=0)
async def for_tenant(tenant: str) -> None:
    record("entered", tenant=tenant)
    await asyncio.sleep(0.02)
    record("left", tenant=tenant)


@wf.workflow(concurrency=2, per="tenant")
async def tenants_job(tenant: str) -> None:
    await asyncio.gather(*(for_tenant(tenant) for _ in range(4)), return_exceptions=True)


@wf.step
async def blocks_the_loop() -> None:
    while not (folder / "gate").exists():
        time.sleep(0.01)


@wf.workflow
async def blocking() -> None:
    await blocks_the_loop()


# Reached through a table, as the determinism check refuses a body that sleeps by name.
_UNSEEN = {"nap": time.sleep}


@wf.workflow
async def never_suspends() -> None:
    while True:
        _UNSEEN["nap"](0.01)


@wf.workflow
async def spins_when_unwound() -> None:
    try:
        await Note.wait("spinner")
    finally:
        while True:
            _UNSEEN["nap"](0.01)


# The next release: `hold` gains a step ahead of its hook, and there is a new workflow.
changed = tarry.Workflows()


@changed.step
async def audit() -> None:
    record_attempt("audit")


@changed.workflow(name="hold")
async def audited_hold(token: str, times: int = 1) -> list[int | str]:
    await audit()
    return [(await Note.wait(token)).value]


@changed.workflow
async def newcomer() -> str:
    return "new"
