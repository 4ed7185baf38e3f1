"""tarry through its public interface, on default settings. See harness.py for usage.

With --tune workers=N this process is only a client, and N `tarry worker` processes do the work.
"""

import asyncio
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

import harness

import tarry

WAIT_SECONDS = 60

wf = tarry.Workflows()


@dataclass
class Payload(tarry.BaseHook):
    value: int


@wf.step
async def echo(value: int) -> int:
    return value


@wf.step
async def clock() -> float:
    return time.time()


@wf.workflow
async def approval(key: str, n: int) -> list[int]:
    first = await echo(n)
    payload = await Payload.wait(token=key)
    return [first, await echo(payload.value)]


@wf.workflow
async def steps(key: str, n: int) -> list[int]:
    return [await echo(i) for i in range(n)]


@wf.workflow
async def fanout(key: str, n: int) -> list[int]:
    return list(await asyncio.gather(*(echo(i) for i in range(n))))


@wf.workflow
async def inbox(key: str, n: int) -> list[int]:
    hook = Payload.wait(token=key)
    return [await echo((await hook).value) for _ in range(n)]


@wf.workflow
async def park(key: str, n: int) -> list[float]:
    payload = await Payload.wait(token=key)
    return [payload.value, await clock()]


FLOWS = {"approval": approval, "steps": steps, "fanout": fanout, "inbox": inbox, "park": park}


class Engine:
    def __init__(self) -> None:
        self._runs: dict[str, tarry.Run[Any]] = {}

    async def start(self, flow: str, key: str, n: int) -> None:
        self._runs[key] = await tarry.start(FLOWS[flow], key, n)

    async def send(self, key: str, index: int, payload: int) -> None:
        await Payload(payload).resume(key, wait=WAIT_SECONDS)

    async def parked(self, key: str) -> None:
        await tarry.get_hook_by_token(key, wait=WAIT_SECONDS)

    async def result(self, key: str) -> Any:
        return await self._runs.pop(key).return_value()


@asynccontextmanager
async def fresh_store(setup: harness.Setup) -> AsyncIterator[str]:
    if setup.store is None:
        yield f"sqlite:///{setup.directory / 'tarry.db'}"
        return
    import asyncpg

    name = f"peer_{uuid.uuid4().hex}"
    server = await asyncpg.connect(setup.store)
    await server.execute(f"CREATE DATABASE {name}")
    try:
        yield urlsplit(setup.store)._replace(path=f"/{name}").geturl()
    finally:
        await server.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await server.close()


@asynccontextmanager
async def workers_elsewhere(store: str, count: int, app: str = __file__) -> AsyncIterator[None]:
    command = [sys.executable, "-m", "tarry", "worker", f"{app}:wf", "--store", store]
    workers = [subprocess.Popen([*command, "--log-level", "warning"]) for _ in range(count)]
    try:
        async with tarry.connect(store):
            await asyncio.sleep(1 + count)  # their start-up is not timed
            yield
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()


@asynccontextmanager
async def launch(setup: harness.Setup) -> AsyncIterator[Engine]:
    count = int(setup.tune.get("workers", 0))
    async with (
        fresh_store(setup) as store,
        workers_elsewhere(store, count) if count else tarry.Worker(wf, store),
    ):
        yield Engine()


if __name__ == "__main__":
    harness.main("tarry", version("tarry"), launch)
