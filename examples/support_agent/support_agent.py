"""A pydantic-ai agent that asks before it refunds, with a page that shows its text as it comes.

In this folder:     tarry worker support_agent:wf
And beside that:    uvicorn support_agent:app

Kill either in mid-answer and start it again: the page ends with the text once.
A script stands in for the model. It has no login, so put these routes behind yours.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException
from fastapi.responses import FileResponse, StreamingResponse
from pydantic_ai import Agent, ModelMessage
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, FunctionModel

import tarry
from tarry.contrib.pydantic_ai import Approval, TarryDurability


async def words(text: str) -> AsyncIterator[str]:
    for word in text.split():
        yield word + " "
        await asyncio.sleep(0.2)


async def scripted(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[Any]:
    last = messages[-1].parts[-1]
    is_first = last.part_kind == "user-prompt"
    text = "I am sorry about that. Let me ask for a refund." if is_first else last.content
    async for word in words(str(text)):
        yield word
    if is_first:
        yield {0: DeltaToolCall("refund", '{"cents": 1200}')}


wf = tarry.Workflows()
agent = Agent(
    FunctionModel(stream_function=scripted),  # or a name, such as "openai:gpt-5"
    name="support",
    instructions="Help the customer.",
    capabilities=[TarryDurability(approval_timeout="3 days")],
)


@agent.tool_plain(requires_approval=True)
def refund(cents: int) -> str:
    return f"You have {cents} cents back."


@wf.workflow
async def support(question: str) -> str:
    return (await agent.run(question)).output


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with tarry.connect():
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@app.post("/runs")
async def ask(question: str) -> str:
    return (await tarry.start(support, question)).run_id


@app.post("/approvals/{token}")
async def decide(token: str, approval: Approval) -> None:
    try:
        await approval.resume(token, resume_id=token)  # so only the first answer counts
    except (tarry.HookNotFoundError, tarry.HookResumeConflictError):
        raise HTTPException(404, "That has been decided.") from None


@app.get("/runs/{run_id}/{stream}")
async def follow(
    run_id: str, stream: str, last_event_id: Annotated[str | None, Header()] = None
) -> StreamingResponse:
    try:
        await tarry.get_run(run_id).status()
        reader = tarry.read_stream(run_id, stream, cursor=last_event_id)
    except (tarry.RunNotFoundError, tarry.UsageError) as error:
        raise HTTPException(404, str(error)) from None

    def event(kind: str, data: object) -> str:
        return f"id: {reader.cursor}\nevent: {kind}\ndata: {json.dumps(data)}\n\n"

    async def events() -> AsyncIterator[str]:
        yield "retry: 500\n\n"
        while True:
            try:
                async for chunk in reader:
                    yield event("chunk", chunk)
                break
            except tarry.StreamRewoundError as rewound:  # a retried request said something else
                yield event("rewind", rewound.keep)
        yield event("end", None)

    return StreamingResponse(events(), media_type="text/event-stream")
