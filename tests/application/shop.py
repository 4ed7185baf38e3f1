"""Workflows that these tests share, and programs that die at a chosen moment."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass

import tarry
from tarry.store.outbox.database import Outbox
from tarry.store.store import Store
from tests.application.drivers import sql, transaction
from tests.support.waiting import until

wf = tarry.Workflows()


@dataclass
class Paid(tarry.BaseHook):
    amount: int


@wf.workflow
async def bill(order: int, currency: str = "EUR") -> str:
    return f"{order} {currency}"


@wf.workflow
async def collect(token: str, count: int) -> list[int]:
    async with Paid.wait(token) as hook:
        return [(await hook).amount for _ in range(count)]


async def all_runs(workflow=None):
    return [info async for info in tarry.list_runs(workflow=workflow)][::-1]


async def until_delivered(database):
    async def is_empty():
        return not await sql(database, "SELECT 1 FROM tarry.outbox WHERE refusal IS NULL")

    await until(is_empty, 40)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def order_and_die(database, driver, order, moment):
    async with transaction(database, driver) as it:
        await it.execute(f"INSERT INTO orders VALUES ({order})")
        await it.call(tarry.outbox(it.connection).start, bill, int(order))
        if moment == "before":
            die()
    die()


async def deliver_and_die(store, database):
    """With a batch in the store, and still in the outbox."""
    settle, settled = Outbox.settle, []

    async def settle_only_the_first(self, verdicts):
        if settled:
            die()
        settled.append(await settle(self, verdicts))

    Outbox.settle = settle_only_the_first
    async with tarry.Worker(wf, store, outboxes=[database]):
        await asyncio.Event().wait()


async def copy_and_die(source, target, calls):
    from tarry.cli import copying

    call, made = Store.call, []

    async def call_and_die(self, request):
        made.append(await call(self, request))
        if len(made) == int(calls):
            die()
        return made[-1]

    Store.call = call_and_die
    await copying._copy(source, target, False)


async def in_a_process(program, *arguments):
    """Gives whether it was killed."""
    words = [sys.executable, "-m", __name__, program.__name__, *map(str, arguments)]
    code = await asyncio.wait_for((await asyncio.create_subprocess_exec(*words)).wait(), 60)
    assert code in (0, -signal.SIGKILL)
    return bool(code)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
