"""A chat agent that streams its answers, asks before it calls a tool, and can be interrupted.

Run it with `python examples/chat_agent.py`. A script stands in for the model.
"""

import asyncio
import logging
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tarry

wf = tarry.Workflows()


@dataclass
class Message(tarry.BaseHook):
    text: str


@dataclass
class Verdict(tarry.BaseHook):
    approved: bool


@dataclass
class Chunk:
    """What the browser gets."""

    kind: Literal["word", "approval", "interrupted", "done"]
    text: str = ""
    token: str = ""  # where an approval's verdict goes


@dataclass
class Answer:
    text: str
    tool_call: str | None


SCRIPT = {
    "user: Tidy my files.": "I will delete the old logs. !delete_logs",
    "tool: deleted 3 files": "Three files are gone.",
    "user: And the backups.": "Those too, then. !delete_backups",
    "tool: refused": "I have left them alone.",
    "user: Tell me a long story.": "Once upon a …",
    "user: Never mind.": "Another time.",
}


async def model(history: list[str]) -> AsyncIterator[str]:
    """Yields words. One that begins with ! calls a tool, and after … it thinks for ever."""
    for word in SCRIPT[history[-1]].split():
        yield word
        await asyncio.sleep(3600 if word == "…" else 0.01)


@wf.step(cancellable=True)
async def generate(history: list[str]) -> Answer:
    out, words = tarry.get_writable(type=Chunk), list[str]()
    async for word in model(history):
        if word.startswith("!"):
            return Answer(" ".join(words), word[1:])
        words.append(word)
        await out.write(Chunk("word", word))
    return Answer(" ".join(words), None)


@wf.step
async def show(chunk: Chunk) -> None:
    await tarry.get_writable(type=Chunk).write(chunk)


@wf.step(max_retries=0)  # at most once
async def call_tool(name: str) -> str:
    return {"delete_logs": "deleted 3 files", "delete_backups": "deleted 9 backups"}[name]


async def respond(history: list[str]) -> None:
    while True:
        answer = await generate(history)
        history.append(f"agent: {answer.text}")
        if answer.tool_call is None:
            return
        async with Verdict.wait() as hook:
            await show(Chunk("approval", answer.tool_call, hook.token))
            verdict = await hook
        outcome = await call_tool(answer.tool_call) if verdict.approved else "refused"
        history.append(f"tool: {outcome}")


@wf.workflow
async def chat(chat_id: str) -> list[str]:
    history: list[str] = []
    async with Message.wait(f"chat:{chat_id}") as inbox:
        message = await inbox
        while message.text != "Bye.":
            history.append(f"user: {message.text}")
            responding = asyncio.create_task(respond(history))
            listening = asyncio.create_task(anext(inbox))
            await asyncio.wait([responding, listening], return_when=asyncio.FIRST_COMPLETED)
            if responding.done():
                responding.result()
                await show(Chunk("done"))
            else:
                responding.cancel()
                await show(Chunk("interrupted"))
            message = await listening
    return history


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        async with tarry.Worker(wf, Path(folder) / "tarry.db"):
            run = await tarry.start(chat, "c1")
            lines = iter([text[6:] for text in SCRIPT if text.startswith("user: ")])

            async def say_next() -> None:
                text = next(lines, "Bye.")
                print(f"> {text}")
                await Message(text).resume("chat:c1", wait=10)

            await say_next()
            async for chunk in run.readable(type=Chunk):
                match chunk:
                    case Chunk("word", "…"):
                        print("…")
                        await say_next()
                    case Chunk("word", word):
                        print(word, end=" ", flush=True)
                    case Chunk("approval", tool_call, token):
                        approved = tool_call == "delete_logs"
                        print(f"[allow {tool_call}? {'yes' if approved else 'no'}]")
                        await Verdict(approved).resume(token)
                    case Chunk("interrupted"):
                        print("[interrupted]")
                    case Chunk("done"):
                        print("[done]")
                        await say_next()
            print(f"The history has {len(await run.return_value())} entries.")


if __name__ == "__main__":
    logging.getLogger("tarry").setLevel(logging.ERROR)  # an interrupted step logs a warning
    asyncio.run(main())
