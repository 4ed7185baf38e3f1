"""A step sees in a workflow what it sees when it is called plainly."""

import asyncio
import random

import anthropic
import httpx
import openai
import pytest
from anthropic.types import Message, MessageParam
from openai.types.chat import ChatCompletion, ChatCompletionMessageParam
from openai.types.responses import Response

import tarry
from tests.codec.drawing import draw
from tests.codec.samples import exactly
from tests.support.waiting import result


def passing_on(wf, name, annotation, seen):
    """A workflow that hands its argument through two steps, and returns it."""

    async def look(value):
        seen.append(exactly(value))
        return value

    async def flow(value):
        value = await step(value)
        await tarry.sleep(0.001)
        return await step(value)

    look.__annotations__ = flow.__annotations__ = {"value": annotation, "return": annotation}
    step = wf.step(name=name, max_retries=0)(look)
    return step, wf.workflow(name=name)(flow)


async def assert_as_plain(wf, worker, cases):
    prepared = []
    for name, (annotation, value) in cases.items():
        step, flow = passing_on(wf, name, annotation, seen := [])
        await step(value)
        prepared.append((name, flow, value, seen))

    async def check(name, flow, value, seen):
        returned = await result(await tarry.start(flow, value), 60)
        plain, *in_a_workflow = seen
        assert [*in_a_workflow, exactly(returned)] == [plain] * 3, name

    async with worker():
        await asyncio.gather(*(check(*each) for each in prepared))


async def test_drawn_annotations_and_values(wf, worker):
    drawn = {f"seed {seed}": draw(random.Random(seed)) for seed in range(150)}
    await assert_as_plain(
        wf, worker, {name: (each, make()) for name, (each, make) in drawn.items()}
    )


def answering(package, body):
    """The package's own client parses the body, as it would a server's."""
    http = getattr(package, "_base_client").__dict__.get("httpx2", httpx)  # noqa: B009
    headers = {"x-request-id": "req_1", "request-id": "req_1"}
    transport = http.MockTransport(lambda request: http.Response(200, json=body, headers=headers))
    return {"api_key": "none", "http_client": http.Client(transport=transport)}


TOOL_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
COMPLETION = {
    "id": "a",
    "object": "chat.completion",
    "created": 1,
    "model": "m",
    "choices": [
        {
            "index": 0,
            "finish_reason": "one that the package has not heard of",
            "message": {"role": "assistant", "reasoning": "because", "tool_calls": [TOOL_CALL]},
        }
    ],
}
RESPONSE = {
    "id": "a",
    "object": "response",
    "created_at": 1,
    "model": "m",
    "tools": [],
    "output": [
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "hi"}]},
    ],
}
MESSAGE = {
    "id": "a",
    "type": "message",
    "role": "assistant",
    "model": "m",
    "content": [
        {"type": "text", "text": "hi"},
        {"type": "tool_use", "id": "t", "name": "f", "input": {"n": 1}},
    ],
    "usage": {"input_tokens": 1, "output_tokens": 2},
}


@pytest.mark.filterwarnings("error::UserWarning")
async def test_the_messages_of_openai_and_anthropic(wf, worker):
    asked = {"model": "m", "messages": []}
    completion = openai.OpenAI(**answering(openai, COMPLETION)).chat.completions.create(**asked)
    response = openai.OpenAI(**answering(openai, RESPONSE)).responses.create(model="m")
    client = anthropic.Anthropic(**answering(anthropic, MESSAGE))
    message = client.messages.create(max_tokens=1, **asked)
    assert completion._request_id == message._request_id == "req_1"
    to_openai = [
        {"role": "user", "content": [{"type": "text", "text": "hi", "cache": True}]},
        {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL], "reasoning": "because"},
    ]
    to_anthropic = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "1"}]},
    ]
    cases = {
        "completion": (ChatCompletion, completion),
        "response": (Response, response),
        "message": (Message, message),
        "to openai": (list[ChatCompletionMessageParam], to_openai),
        "to anthropic": (list[MessageParam], to_anthropic),
    }
    await assert_as_plain(wf, worker, cases)
