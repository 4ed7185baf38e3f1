"""One way to build and run an agent in either framework, on its fake model.

The prompt is the model's script: rounds of tool calls, after which it reports their results.
"""

import json

import agents
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from tarry.contrib import openai_agents
from tarry.contrib.pydantic_ai import TarryDurability


def script(*rounds):
    """Each round is a list of (tool, arguments)."""
    return json.dumps(rounds)


def _next_calls(prompt, answered):
    for calls in json.loads(prompt):
        if answered < len(calls):
            return calls
        answered -= len(calls)
    return []


def _report(results):
    return f"Done: {'; '.join(map(str, results))}"


class PydanticAi:
    @staticmethod
    def build(tools=(), guarded=(), instructions="Help.", asked=print, toolsets=(), **settings):
        """Gives an async function from a prompt to the answer. `asked` gets each request's."""

        def respond(messages, info):
            asked(info.instructions)
            parts = [part for message in messages for part in message.parts]
            results = [p.content for p in parts if p.part_kind in ("tool-return", "retry-prompt")]
            calls = [ToolCallPart(*call) for call in _next_calls(parts[0].content, len(results))]
            return ModelResponse(calls or [TextPart(_report(results))])

        async def stream(messages, info):
            response = respond(messages, info)
            for n, call in enumerate(response.tool_calls):
                yield {n: DeltaToolCall(call.tool_name, call.args_as_json_str())}
            for word in response.text.partition(" ") if response.text else ():
                yield word

        agent = pydantic_ai.Agent(
            FunctionModel(respond, stream_function=stream),
            name="clerk",
            instructions=instructions,
            tools=[*tools, *(pydantic_ai.Tool(each, requires_approval=True) for each in guarded)],
            toolsets=toolsets,
            capabilities=[TarryDurability(**settings)],
        )

        async def answer(prompt):
            return (await agent.run(prompt)).output

        return answer

    @classmethod
    def judged(cls, tool, needs_approval):
        """For a tool with the one argument `to`."""
        toolset = pydantic_ai.FunctionToolset([tool], id="judged")
        judged = toolset.approval_required(lambda ctx, tool, given: needs_approval(given["to"]))
        return cls.build(toolsets=[judged])


class OpenAi:
    @staticmethod
    def model(asked=print):
        def respond(call):
            asked(call.system_instructions)
            results = [i["output"] for i in call.input if i.get("type") == "function_call_output"]
            calls = _next_calls(call.input[0]["content"], len(results))
            made = [function_call(*c, call_id=f"c{n}") for n, c in enumerate(calls, len(results))]
            return made or [assistant_message(_report(results))]

        return ScriptedModel([ModelStep.respond(respond)] * 60)

    @classmethod
    def build(cls, tools=(), guarded=(), instructions="Help.", asked=print, **settings):
        agent = agents.Agent(
            name="clerk",
            model=cls.model(asked),
            instructions=instructions,
            tools=[
                *(
                    t if isinstance(t, agents.FunctionTool) else agents.function_tool(t)
                    for t in tools
                ),
                *(agents.function_tool(each, needs_approval=True) for each in guarded),
            ],
        )

        async def answer(prompt):
            return (await openai_agents.run(agent, prompt, **settings)).final_output

        return answer

    @classmethod
    def judged(cls, tool, needs_approval):
        async def judge(context, arguments, call_id):
            return needs_approval(arguments["to"])

        return cls.build([agents.function_tool(tool, needs_approval=judge)])


KITS = {"pydantic-ai": PydanticAi, "openai-agents": OpenAi}
