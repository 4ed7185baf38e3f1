"""tarry on the same workloads, written as applications are. See harness.py for usage.

Payloads are pydantic models of about 2 KiB, tokens are generated and handed out by a step, and
each wait is an `async with` under a timeout. Run it with --tune loop=asyncio.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

import harness
import pydantic
import tarry_peer

import tarry

wf = tarry.Workflows()
tokens: dict[str, asyncio.Future[str]] = defaultdict(asyncio.Future)


class Line(pydantic.BaseModel):
    sku: str
    quantity: int
    price: float
    note: str


class Order(tarry.BaseHook, pydantic.BaseModel):
    value: int
    customer: str
    comment: str
    lines: list[Line]


LINES = [Line(sku=f"sku-{n:06}", quantity=n, price=9.5, note="gift wrap " * 12) for n in range(8)]


def order(value: int) -> Order:
    return Order(value=value, customer="customer-0017", comment="please ring " * 55, lines=LINES)


@wf.step
async def hand_out(key: str, token: str, n: int) -> int:
    tokens[key].set_result(token)
    return n


@wf.step
async def handle(order: Order) -> int:
    return order.value


@wf.step
async def fetch(value: int) -> Order:
    return order(value)


@wf.step
async def clock(order: Order) -> float:
    return time.time()


@wf.workflow
async def approval(key: str, n: int) -> list[int]:
    async with Order.wait() as hook, asyncio.timeout(3600):
        first = await hand_out(key, hook.token, n)
        payload = await hook
    return [first, await handle(payload)]


@wf.workflow
async def steps(key: str, n: int) -> list[int]:
    return [(await fetch(i)).value for i in range(n)]


@wf.workflow
async def fanout(key: str, n: int) -> list[int]:
    return [each.value for each in await asyncio.gather(*(fetch(i) for i in range(n)))]


@wf.workflow
async def inbox(key: str, n: int) -> list[int]:
    results = []
    async with Order.wait() as hook:
        await hand_out(key, hook.token, 0)
        for _ in range(n):
            async with asyncio.timeout(3600):
                payload = await hook
            results.append(await handle(payload))
    return results


@wf.workflow
async def park(key: str, n: int) -> list[float]:
    async with Order.wait() as hook, asyncio.timeout(3600):
        await hand_out(key, hook.token, 0)
        payload = await hook
    return [payload.value, await clock(payload)]


class Engine(tarry_peer.Engine):
    async def start(self, flow: str, key: str, n: int) -> None:
        self._runs[key] = await tarry.start(wf.workflows[flow], key, n)

    async def send(self, key: str, index: int, payload: int) -> None:
        await order(payload).resume(await tokens[key])

    async def parked(self, key: str) -> None:
        await tokens[key]


@asynccontextmanager
async def launch(setup: harness.Setup) -> AsyncIterator[Engine]:
    async with tarry_peer.fresh_store(setup) as store, tarry.Worker(wf, store):
        yield Engine()


if __name__ == "__main__":
    harness.main("tarry-ordinary", version("tarry"), launch)
