"""A run that has a marker in every kind of value, and a search of the raw store for it."""

import asyncio
import random
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

import tarry
from tests.support import postgres
from tests.support.databases import is_sqlite, path_of
from tests.support.waiting import until_logged

wf = tarry.Workflows()


@dataclass
class Note(tarry.BaseHook):
    text: str


def large(marker):
    """It does not compress, so its marker would show."""
    return random.Random(marker).randbytes(20_000) + f"{marker}-large".encode()


@wf.step(backoff=0, concurrency=5)
async def write(marker: str, data: bytes) -> str:
    step = tarry.get_step_metadata()
    await tarry.get_writable().write(f"{marker}-chunk {step.attempt}")
    if step.attempt == 1:
        tarry.heartbeat(f"{marker}-checkpoint")
        raise OSError(f"{marker}-error")
    return f"{marker}-result {step.checkpoint} {sha256(data).hexdigest()}"


@wf.workflow
async def child(marker: str) -> str:
    raise LookupError(f"{marker}-child")


@wf.workflow
async def customer(marker: str, token: str, is_first: bool = True) -> str:
    if is_first:
        tarry.set_state(f"{marker}-state")
        async with Note.wait(token, metadata=f"{marker}-past"):
            written = await write(f"{marker}-argument", large(marker))
        with suppress(tarry.WorkflowRunFailedError):
            await (await tarry.start(child, marker)).return_value()
        await tarry.continue_as_new(f"{marker} {written}", token, False)
    async with Note.wait(f"{token} asks", metadata=f"{marker}-metadata") as hook:
        hook.reply(await hook, f"{marker}-reply")
        await Note.wait(token)
        return (await hook).text + marker


async def begin(marker, token):
    """It has done all but take its last payload."""
    first = customer.with_options(key=token).bind(marker, token)
    run = await Note(f"{marker}-post").post(token, resume_id="first", start=first)
    await tarry.get_hook_by_token(f"{token} asks", wait=20)
    reply = await Note(f"{marker}-ask").ask(f"{token} asks", resume_id="ask")
    assert reply.endswith("-reply")
    await until_logged(run, "hook_received", 2)
    return run


async def finish(run, marker, token):
    await Note(f"{marker}-payload").resume(f"{token} asks", resume_id="last")
    return await asyncio.wait_for(run.return_value(), 20)


def raw(store):
    """Every byte of a SQLite store's files, or a dump. Another process reads, to keep the locks."""
    if is_sqlite(store):
        files = [
            each for each in path_of(store).parent.glob(f"{path_of(store).name}*") if each.is_file()
        ]
        return subprocess.run(["cat", *files], capture_output=True, check=True).stdout
    return subprocess.run(
        [postgres.binaries() / "pg_dump", store], capture_output=True, check=True
    ).stdout


def has(data, marker):
    return marker.encode() in data or marker.encode().hex().encode() in data
