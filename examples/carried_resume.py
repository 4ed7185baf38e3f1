"""A resume that travels as bytes on your own queue, which may repeat or damage it."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tarry

wf = tarry.Workflows()


@dataclass
class Shipped(tarry.BaseHook):
    tracking: str


@wf.workflow
async def order(number: int) -> str:
    async with Shipped.wait(token=f"order:{number}") as hook:
        shipment = await hook
    return f"order {number} shipped as {shipment.tracking}"


async def consume(queue: asyncio.Queue[bytes]) -> None:
    """The consumer needs no payload class, and no memory of what it has seen."""
    while not queue.empty():
        try:
            await tarry.deliver(queue.get_nowait())
            print("delivered")
        except tarry.SerializationError as error:
            print(f"dead letter: {error}")


async def main() -> None:
    queue: asyncio.Queue[bytes] = asyncio.Queue()  # stands for Kafka, SQS or an outbox table
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            run = await tarry.start(order, 42)
            hook = await tarry.get_hook_by_token("order:42", wait="30s")

            data = (await Shipped(tracking="1Z999").message(hook)).to_bytes()
            for copy in (data[:-1], data, data):
                queue.put_nowait(copy)
            await consume(queue)

            print(await run.return_value())
            received = [event for event in await run.events() if event.type == "hook_received"]
            print(f"payloads in the log: {len(received)}")


if __name__ == "__main__":
    asyncio.run(main())
