"""An order that undoes its own steps, newest first, when one fails or the customer cancels.

Run it with `python examples/order_saga.py`.
"""

import asyncio
import logging
import tempfile
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import tarry

wf = tarry.Workflows()


@dataclass
class Packed(tarry.BaseHook):
    parcel: str


@wf.step
async def reserve(order: str) -> None:
    print(f"   reserved the stock for {order}")


@wf.step(max_retries=None)
async def release(order: str) -> None:
    print(f"   released the stock for {order}")


@wf.step
async def charge(order: str) -> None:
    print(f"   charged {order}")


@wf.step(max_retries=None)
async def refund(order: str) -> None:
    print(f"   refunded {order}")


@wf.step
async def ship(parcel: str, address: str) -> str:
    if address == "nowhere":
        raise tarry.FatalError("no carrier goes there")
    print(f"   shipped {parcel} to {address}")
    return f"tracking-{parcel}"


@wf.workflow
async def fulfil(order: str, address: str) -> str:
    async with AsyncExitStack() as undo:
        # Each undo is noted before its step: a cancel lets a running step finish, and is then
        # raised at that step's await. So an undo must also be safe if its step did nothing.
        undo.push_async_callback(release, order)
        await reserve(order)
        undo.push_async_callback(refund, order)
        await charge(order)
        packed = await Packed.wait(f"packed:{order}")
        tracking = await ship(packed.parcel, address)
        undo.pop_all()
    return tracking


async def report(run: tarry.Run[str]) -> None:
    try:
        print(f"   completed: {await run.return_value()}")
    except tarry.WorkflowRunFailedError as failure:
        print(f"   failed: {failure.error}")
    except tarry.RunCancelledError as cancellation:
        print(f"   cancelled: {cancellation.reason}")


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            print("1. An order that goes through.")
            run = await tarry.start(fulfil, "o1", "Lyon")
            await Packed("p1").resume("packed:o1", wait=10)
            await report(run)

            print("2. An order that cannot be shipped.")
            run = await tarry.start(fulfil, "o2", "nowhere")
            await Packed("p2").resume("packed:o2", wait=10)
            await report(run)

            print("3. An order that is cancelled while it waits for the warehouse.")
            run = await tarry.start(fulfil, "o3", "Lyon")
            await tarry.get_hook_by_token("packed:o3", wait=10)
            await run.cancel(reason="the customer changed their mind")
            await report(run)


if __name__ == "__main__":
    logging.getLogger("tarry").setLevel(logging.CRITICAL)  # the second order fails on purpose
    asyncio.run(main())
