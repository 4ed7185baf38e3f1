"""One run for each chat room. Its hook is an inbox, read in order with `async for`."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tarry

wf = tarry.Workflows()


@dataclass
class Message(tarry.BaseHook):
    text: str


@wf.step
async def answer(text: str) -> None:
    print(f"answering {text!r}")


@wf.workflow
async def chat(room: str) -> int:
    answered = 0
    async with Message.wait(token=f"chat:{room}") as inbox:
        async for message in inbox:  # messages that come during a step wait their turn
            if message.text == "/quit":
                break
            await answer(message.text)
            answered += 1
    return answered


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            run = await tarry.start(chat, "lobby")
            await Message("hello").resume("chat:lobby", resume_id="m1", wait="30s")
            await Message("is it raining?").resume("chat:lobby", resume_id="m2")
            # A sender that timed out tries again. The id makes that harmless.
            await Message("is it raining?").resume("chat:lobby", resume_id="m2")
            await Message("thanks").resume("chat:lobby", resume_id="m3")
            await Message("/quit").resume("chat:lobby", resume_id="m4")
            print(f"answered {await run.return_value()} messages")

            try:
                await Message("anyone?").resume("chat:lobby")
            except tarry.HookNotFoundError as error:
                print(f"too late: the hook has {error.reason}")


if __name__ == "__main__":
    asyncio.run(main())
