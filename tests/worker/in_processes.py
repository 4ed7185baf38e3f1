"""Steps that child processes import."""

import asyncio
import functools
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from pydantic import BaseModel

import tarry

wf = tarry.Workflows(step_defaults={"process": True, "backoff": 0, "max_retries": 1})
_left = []


class Order(BaseModel):
    items: list[int]


class DeclinedError(Exception):
    pass


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


@wf.step
def pid() -> int:
    return os.getpid()


@wf.step
async def doubled(order: Order) -> Order:
    await asyncio.sleep(0)
    logging.getLogger("shop").warning("doubling %s", "100%")
    return Order(items=order.items * 2)


@wf.step
@with_session
def decorated(session: str, n: int) -> str:
    return f"{session} {n}"


@wf.step(reraise=True, retry_if=lambda error: not isinstance(error, DeclinedError))
def declines() -> None:
    raise DeclinedError(tarry.get_step_metadata().attempt)


@wf.step(retry_if=lambda error: isinstance(error, OSError) and error.link.isatty() is False)
def raises_a_local_class(base: str) -> None:
    class LocalError({"fatal": tarry.FatalError, "passing": OSError}[base]):
        link = sys.__stdin__

    raise LocalError("no")


async def _later(path: str) -> None:
    await asyncio.sleep(0.05)
    Path(path).touch()
    sys.exit(5)


@wf.step
async def leaves_a_task(path: str) -> int:
    _left.append(asyncio.create_task(_later(path)))
    sys.stdout.close()
    return os.getpid()


@wf.step
def crashes(how: str) -> int:
    if (found := tarry.get_step_metadata().checkpoint) is not None and how == "once":
        return found
    for n in range(5):
        tarry.heartbeat(n)
    if os.fork() == 0:
        time.sleep(600)
    return os._exit(3) if how == "exit" else signal.raise_signal(signal.SIGKILL)


def _spin(folder: str) -> None:
    helper = subprocess.Popen(["sleep", "600"])
    Path(folder, "draft").write_text(f"{os.getpid()} {helper.pid}")
    Path(folder, "draft").rename(Path(folder, "pids"))
    sum(range(10**13))  # it holds the GIL


wf.step(name="spins")(_spin)
wf.step(name="spins_briefly", timeout=0.5, max_retries=0)(_spin)
wf.step(name="falls_silent", heartbeat_timeout=0.5, max_retries=0)(_spin)


@wf.step
def streams() -> None:
    info = tarry.get_step_metadata()
    for n in range(info.checkpoint or 0, 200):
        asyncio.run(tarry.get_writable().write([n, info.attempt]))
        if n < 150:
            tarry.heartbeat(n + 1)
    if info.attempt == 1:
        raise OSError


@wf.step
async def calls_tarry() -> int:
    await tarry.set_attributes(by="child")
    return await (await tarry.start(call, "pid", [])).return_value()


@wf.workflow
async def call(name: str, arguments: list):
    return await wf.steps[name](*arguments)


@wf.workflow
async def doubles() -> Order:
    return await doubled(Order(items=[1] * 300_000))


def elsewhere(n: int) -> int:
    return n + os.getpid()


def _note(info, text):
    with open(Path(os.environ["AROUND_NOTES"]), "a") as notes:
        notes.write(f"{text} {os.getpid()}\n")


@contextmanager
def plain(info):
    _note(info, "plain")
    try:
        yield
    finally:
        _note(info, "/plain")


@asynccontextmanager
async def swallowing(info):
    _note(info, "async")
    try:
        yield
    except DeclinedError:
        _note(info, "swallowed")


wrapped = tarry.Workflows(around_step=[plain, swallowing, lambda info: plain(info)])


@wrapped.step(process=True)
def fails() -> None:
    raise DeclinedError


@wrapped.workflow
async def calls_fails() -> None:
    await fails()
