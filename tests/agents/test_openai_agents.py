"""What is particular to the OpenAI Agents SDK. The environment replays a run at every wake."""

import asyncio

import agents
import openai
import pytest
from agents import Agent, function_tool
from agents.mcp import MCPServer
from agents.testing import ScriptedModel, assistant_message, function_call
from mcp import types
from pydantic import BaseModel

import tarry
from tarry.contrib import openai_agents
from tarry.contrib.openai_agents import Approval, ApprovalRequest
from tarry.testing import Environment
from tests.agents import provider
from tests.agents.kits import OpenAi, script
from tests.support.composing import failure
from tests.support.waiting import result, until, until_logged


class Order(BaseModel):
    cents: int


@pytest.fixture
async def env(wf, begin):
    async with Environment(wf) as opened:
        yield opened


def answering(agent, **options):
    async def answer(prompt):
        output = (await openai_agents.run(agent, prompt, **options)).final_output
        await tarry.sleep(1)
        return output

    return answer


def clerk(*tools, **options):
    return Agent(name="clerk", model=OpenAi.model(), tools=[*tools], **options)


def saying(*outputs):
    made = [assistant_message(each) if isinstance(each, str) else each for each in outputs]
    return ScriptedModel([[each] for each in made])


async def steps(run):
    return [event.name for event in await until_logged(run, "step_started")]


async def approve(run):
    request = await anext(run.readable(namespace="approvals", type=ApprovalRequest))
    await Approval(True).resume(request.token)
    return request


async def test_a_tools_error_goes_to_its_handler_at_once(env, begin):
    @function_tool(failure_error_function=lambda context, error: repr(error))
    def find() -> str:
        raise LookupError("no order")

    run = await begin(answering(clerk(find)), script([("find", {})]))
    assert await result(run) == "Done: LookupError('no order')"
    assert (await steps(run)).count("clerk:tool:find") == 1


async def test_the_model_is_shown_what_it_would_be_without_tarry(env, begin):
    class Plain:
        def __str__(self):
            return "plain"

    def typed() -> Order:
        return Order(cents=1)

    def untyped():
        return [Order(cents=2)]

    def mistyped() -> int:
        return {"cents": "3"}

    def unstorable() -> Plain:
        return Plain()

    def rich():
        return [agents.ToolOutputText(text="a"), agents.ToolOutputImage(file_id="f")]

    async def by_hand(context, arguments):
        return {"tool": context.tool_name}

    class Callable:
        def __call__(self, cents: int = 4) -> int:
            return cents

    tools = [*map(function_tool, (typed, untyped, mistyped, unstorable, rich))]
    tools += [agents.FunctionTool("by_hand", "", {}, by_hand)]
    tools += [function_tool(Callable(), name_override="object")]
    prompt = script([(tool.name, {}) for tool in tools])
    config = {"tracing_disabled": True}
    plainly = await openai_agents.run(clerk(*tools), prompt, run_config=config)
    assert "rror" not in plainly.final_output
    run = await begin(answering(clerk(*tools)), prompt)
    assert await result(run) == plainly.final_output
    assert len(await steps(run)) == 2 + len(tools)


async def test_a_policy_judges_the_arguments_that_the_tool_gets(env, begin):
    async def is_large(context, arguments, call_id):
        return arguments.get("cents", 0) > 100

    @function_tool(needs_approval=is_large, strict_mode=False)
    def pay(context: agents.RunContextWrapper, cents: int = 5000) -> str:
        return f"{context.context} paid {cents}"

    prompt = script([("pay", {"cents": 5})], [("pay", {})])
    run = await begin(answering(clerk(pay), context="shop"), prompt)
    assert (await approve(run)).arguments == {}
    assert await result(run) == "Done: shop paid 5; shop paid 5000"


async def test_handoffs_may_go_round_and_the_last_agent_go_on(env, begin):
    paid = []

    @function_tool(needs_approval=True)
    def pay() -> None:
        paid.append(1)

    front = Agent(
        name="front", model=saying(function_call("transfer_to_till", {}, call_id="1"), "bye")
    )
    back = function_call("transfer_to_front", {}, call_id="3")
    till = Agent(name="till", model=saying(function_call("pay", {}, call_id="2"), "paid", back))
    till.tools, till.handoffs, front.handoffs = [pay], [agents.handoff(front)], [till]

    async def answer(prompt):
        first = await openai_agents.run(front, prompt)
        then = [*first.to_input_list(), {"role": "user", "content": "thanks"}]
        return first.final_output, await answering(first.last_agent)(then)

    run = await begin(answer)
    assert (await approve(run)).agent == "till"
    assert (await result(run), paid) == (("paid", "bye"), [1])
    assert " ".join(await steps(run)) == (
        "front:model till:model till:ask:pay till:tool:pay till:model till:model front:model"
    )


async def test_an_agent_as_a_tool_is_one_step_unless_its_tool_is_part_of_the_body(env, begin):
    @function_tool(needs_approval=True)
    def wipe() -> str:
        return "wiped"

    def helper():
        return Agent(name="helper", model=OpenAi.model(), tools=[wipe])

    @function_tool
    async def delegate(input: str) -> str:
        return (await openai_agents.run(helper(), input)).final_output

    as_tool, wiping = helper().as_tool("delegate", ""), script([("wipe", {})])
    run = await begin(answering(clerk(as_tool)), script([("delegate", {"input": "[]"})]))
    assert await run.readable().whole() == ["Done: Done: "]

    prompt = script([("delegate", {"input": wiping})])
    refused = await failure(await begin(answering(clerk(as_tool)), prompt))
    assert "cannot wait for an approval" in str(refused.error)

    run = await begin(answering(clerk(delegate), per_tool={"delegate": False}), prompt)
    await approve(run)
    assert await result(run) == "".join(await run.readable().whole()) == "Done: Done: wiped"


async def test_what_an_agent_in_a_tool_spends_counts_after_a_replay(env, begin):
    agent = clerk(Agent(name="helper", model=OpenAi.model()).as_tool("delegate", ""))

    async def answer(prompt):
        done = await openai_agents.run(agent, prompt)
        await tarry.sleep(1)
        return done.context_wrapper.usage.requests

    assert await result(await begin(answer, script([("delegate", {"input": "[]"})]))) == 3


@pytest.mark.parametrize(
    ("per_tool", "says"),
    [
        ({"delgate": {}}, "'delgate', which is no tool of clerk"),
        ({"delegate": {"retries": 1}}, "has no option 'retries'"),
        ({"delegate": False}, "cannot be part of the body"),
    ],
)
async def test_a_mistake_in_per_tool_is_named(env, begin, per_tool, says):
    agent = clerk(Agent(name="helper", model=OpenAi.model()).as_tool("delegate", ""))
    assert says in str((await failure(await begin(answering(agent, per_tool=per_tool)))).error)


async def test_a_tools_own_timeout_stops_it(wf, sqlite_store, begin):
    stopped = asyncio.Event()

    @function_tool(timeout=0.2)
    async def slow() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async def answer(prompt):
        return (await openai_agents.run(clerk(slow), prompt)).final_output

    async with tarry.Worker(wf, sqlite_store):
        assert "timed out" in await result(await begin(answer, script([("slow", {})])))
        await until(stopped.is_set)


@pytest.mark.parametrize(("trips", "text"), [(True, []), (False, ["the code is 7"])])
async def test_text_waits_until_guardrails_have_passed_it(env, begin, trips, text):
    @agents.output_guardrail
    async def secret(context, agent, output):
        return agents.GuardrailFunctionOutput(None, trips)

    agent = Agent(name="a", model=saying("the code is 7"), output_guardrails=[secret])
    run = await begin(answering(agent))
    await (failure if trips else result)(run)
    assert await run.readable().whole() == text


async def test_a_session_is_read_and_written_in_steps(env, begin):
    session = agents.SQLiteSession("s")
    agent = Agent(name="a", model=saying("first", "second"))

    async def answer(prompt):
        return [await answering(agent, session=session)(text) for text in ("one", "two")]

    assert await result(await begin(answer)) == ["first", "second"]
    assert len(await session.get_items()) == 4
    assert len(agent.model.last_call.input) == 3
    session.close()


async def test_an_mcp_server_is_called_in_steps(env, begin):
    class Shop(MCPServer):
        name, calls = "shop", []
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, run_context=None, agent=None):
            self.calls.append(tarry.in_workflow())
            return [types.Tool(name="stock", inputSchema={"type": "object"})]

        async def call_tool(self, tool_name, arguments, meta=None):
            self.calls.append(tarry.get_step_metadata().step_name)
            return types.CallToolResult(content=[types.TextContent(type="text", text="seven")])

    agent = clerk(mcp_servers=[Shop(require_approval="always")])
    run = await begin(answering(agent), script([("stock", {})]))
    await approve(run)
    assert "seven" in await result(run)
    assert [each for each in Shop.calls if each] == ["clerk:tool:stock"]


async def test_a_provider_found_by_name_streams_and_counts_its_tokens(env, begin):
    client = provider.client(503)
    named = agents.OpenAIProvider(openai_client=client, use_responses=False)

    async def answer(prompt):
        config = agents.RunConfig(model_provider=named)
        done = await openai_agents.run(Agent(name="a", model="m"), prompt, run_config=config)
        await tarry.sleep(1)
        return done.final_output, done.context_wrapper.usage.total_tokens

    run = await begin(answer)
    assert await result(run) == ("Hello there", 5)
    assert (await run.readable().whole(), len(client.seen)) == (["Hello", " there"], 2)


async def test_a_providers_refusal_reaches_the_workflow_at_once(env, begin):
    client = provider.client(401)
    agent = Agent(name="a", model=agents.OpenAIChatCompletionsModel("m", client))

    async def answer(prompt):
        try:
            await openai_agents.run(agent, prompt)
        except openai.AuthenticationError as error:
            await tarry.sleep(1)
            return error.status_code

    assert (await result(await begin(answer)), len(client.seen)) == (401, 1)


@pytest.mark.parametrize("is_generator", [True, False])
async def test_a_model_that_cannot_stream_is_asked_plainly(env, begin, is_generator):
    async def generator(*args, **kwargs):
        raise NotImplementedError
        yield

    async def coroutine(*args, **kwargs):
        raise NotImplementedError

    model = saying("a b")
    model.stream_response = generator if is_generator else coroutine
    run = await begin(answering(Agent(name="a", model=model)))
    assert (await result(run), await run.readable().whole()) == ("a b", ["a b"])


async def test_a_tool_that_would_run_at_each_replay_is_refused(env, begin):
    run = await begin(answering(clerk(agents.LocalShellTool(executor=print))))
    assert "LocalShellTool, which each replay would run again" in str((await failure(run)).error)
