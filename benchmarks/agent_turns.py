"""What durability adds to a pydantic-ai agent, whose model answers at once.

python benchmarks/agent_turns.py tarry|dbos|conversation [--store POSTGRES_URL] [--no-stream]
"""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiosqlite
import asyncpg
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

import tarry
from tarry.contrib.pydantic_ai import TarryDurability

sys.path.insert(0, str(Path(__file__).parent / "engines"))
from harness import Setup, check
from tarry_peer import fresh_store

REQUESTS, ROUNDS, TURNS, WORDS = 10, 60, 500, 150


async def call_tools(messages, info):
    """The prompt is how many calls each response has."""
    if len(messages) > 2 * REQUESTS:
        return ModelResponse([TextPart(str(sum(part.content for part in messages[-1].parts)))])
    width = int(messages[0].parts[0].content)
    return ModelResponse([ToolCallPart("double", {"n": n}) for n in range(width)])


async def double(n: int) -> int:
    return 2 * n


def answering(tool, *capabilities):
    agent = Agent(FunctionModel(call_tools), name="a", tools=[tool], capabilities=capabilities)

    async def answer(width: int) -> str:
        return (await agent.run(str(width))).output

    return answer


@asynccontextmanager
async def on_tarry(setup):
    async def run(width):
        return await (await tarry.start(flow, width)).return_value()

    wf = tarry.Workflows()
    flow = wf.workflow(answering(double, TarryDurability()))
    async with fresh_store(setup) as store, tarry.Worker(wf, store):
        yield run


@asynccontextmanager
async def on_dbos(setup):
    import dbos_peer
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    flow = DBOS.workflow()(answering(DBOS.step()(double), DBOSDurability()))
    async with dbos_peer.launch(setup):
        yield flow


async def tool_calls(engine):
    plainly = answering(double)
    async with engine as durably:
        for width, what in (1, "with its model request"), (10, "ten to a request"):
            seconds = {plainly: [], durably: []}
            for _ in range(ROUNDS):
                for run, taken in seconds.items():
                    began = time.perf_counter()
                    check(await run(width), str(width * (width - 1)))
                    taken.append((time.perf_counter() - began) / REQUESTS / width)
            alone, durable = (statistics.median(each) * 1000 for each in seconds.values())
            print(f"A tool call, {what}: {durable - alone:.2f} ms more than {alone:.2f} ms")


@dataclass
class Message(tarry.BaseHook):
    text: str


def prose(seed):
    draw = random.Random(seed)
    return [draw.randbytes(draw.randint(1, 4)).hex() + " " for _ in range(WORDS)]


async def say(messages, info):
    return ModelResponse([TextPart("".join(prose(len(messages))))])


async def stream(messages, info):
    for word in prose(len(messages)):
        yield word


class Streaming(WrapperModel):
    """Has the plain agent's model do what the durable one's does."""

    async def request(self, *args, **kwargs):
        async with self.request_stream(*args, **kwargs) as response:
            async for _ in response:
                pass
        return response.get()


def talker(model, *capabilities):
    agent, history = Agent(model, capabilities=capabilities), []

    async def talk(text):
        result = await agent.run(text, message_history=history)
        history.extend(result.new_messages())
        return len(result.output)

    return talk


async def size_of(store):
    if store.startswith("sqlite"):
        async with aiosqlite.connect(store.removeprefix("sqlite:///")) as file:
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            return (await file.execute_fetchall(query))[0][0]
    server = await asyncpg.connect(store)
    size = await server.fetchval("SELECT pg_database_size(current_database())")
    await server.close()
    return size


async def conversation(setup, is_streamed):
    wf, model = tarry.Workflows(), FunctionModel(say, stream_function=stream)
    plainly = talker(Streaming(model) if is_streamed else model)

    @wf.workflow
    async def chat() -> None:
        talk = talker(model, TarryDurability(stream=is_streamed))
        async for message in (inbox := Message.wait("chat")):
            inbox.reply(message, await talk(message.text))

    def durably(text):
        return Message(text).ask("chat", wait=10)

    text = 0
    async with fresh_store(setup) as store, tarry.Worker(wf, store):
        await tarry.start(chat)
        seconds = {plainly: [], durably: []}
        for turn in range(1, TURNS + 1):
            question = "".join(prose(-turn))
            for run, taken in seconds.items():
                began = time.perf_counter()
                length = await run(question)
                taken.append(time.perf_counter() - began)
            text += len(question) + length
            if turn % 100 == 0:
                alone, durable = (statistics.median(s[-50:]) * 1000 for s in seconds.values())
                line = f"Turn {turn}: {durable - alone:.1f} ms more than {alone:.1f} ms"
                size = await size_of(store)
                print(f"{line}; {text / 1e6:.2f} MB of text, {size / 1e6:.1f} MB stored")


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["tarry", "dbos", "conversation"])
    parser.add_argument("--store")
    parser.add_argument("--no-stream", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), given.store, {})
        if given.what == "conversation":
            await conversation(setup, not given.no_stream)
        else:
            await tool_calls({"tarry": on_tarry, "dbos": on_dbos}[given.what](setup))


if __name__ == "__main__":
    asyncio.run(main())
