"""What is particular to pydantic-ai. The environment replays a run at every wake."""

import asyncio

import pytest
from fastmcp import FastMCP
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    FunctionToolset,
    ModelHTTPError,
    ModelRetry,
    RunContext,
    Tool,
    UserError,
)
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel as FakeModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import DynamicToolset

import tarry
from tarry.contrib.pydantic_ai import Approval, ApprovalRequest, TarryDurability
from tarry.testing import Environment
from tests.agents import provider
from tests.agents.kits import PydanticAi, script
from tests.support.composing import failure
from tests.support.waiting import result, until_logged


@pytest.fixture
async def env(wf, begin):
    async with Environment(wf) as opened:
        yield opened


def durable(model=None, **options):
    return Agent(model or FakeModel(), capabilities=[TarryDurability()], **options)


def answering(agent, **options):
    async def answer(prompt):
        output = (await agent.run(prompt, **options)).output
        await tarry.sleep(1)
        return output

    return answer


def chat_model(client):
    return OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))


async def steps(run):
    return [event.name for event in await until_logged(run, "step_started")]


async def test_model_retry_reaches_the_model_at_once(env, begin):
    def find(city: str) -> str:
        raise ModelRetry(f"{city} is no city")

    run = await begin(PydanticAi.build([find]), script([("find", {"city": "x"})]))
    assert await result(run) == "Done: x is no city"
    assert (await steps(run)).count("clerk:tool:find") == 1


async def test_a_tools_own_error_reaches_the_workflow_after_its_retries(env, begin):
    def charge() -> str:
        raise LookupError("no card")

    tool = Tool(charge, metadata={"tarry": {"max_retries": 1}})
    run = await begin(answering(durable(tools=[tool])))
    assert repr((await failure(run)).error) == "LookupError('no card')"
    assert await steps(run) == ["agent:model", "agent:tool:charge", "agent:tool:charge"]


async def test_a_tool_may_decide_that_it_needs_approval(env, begin):
    def pay(ctx: RunContext, cents: int = 500) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return f"paid {cents}"

    run = await begin(PydanticAi.build([pay]), script([("pay", {})]))
    request = await anext(run.readable(namespace="approvals", type=ApprovalRequest))
    assert request.arguments == {"cents": 500}
    await Approval(True).resume(request.token)
    assert await result(run) == "Done: paid 500"


@pytest.mark.parametrize("in_a_model", [False, True])
async def test_an_approved_call_keeps_the_default_that_was_shown(sqlite_store, in_a_model):
    def release(usual):
        class Payment(BaseModel):
            cents: int
            currency: str = usual

        def plain(cents: int, currency: str = usual) -> str:
            return f"{cents} {currency}"

        def whole(payment: Payment) -> str:
            return plain(**vars(payment))

        wf, tool = tarry.Workflows(), whole if in_a_model else plain

        @wf.workflow
        async def flow() -> str:
            prompt = script([(tool.__name__, {"cents": 5})])
            return await PydanticAi.build(guarded=[tool])(prompt)

        return wf

    async with tarry.Worker(first := release("JPY"), sqlite_store):
        run = await tarry.start(first.workflows["flow"])
        request = await anext(run.readable(namespace="approvals", type=ApprovalRequest))
        await until_logged(run, "step_completed", 2)
    async with tarry.Worker(release("USD"), sqlite_store):
        await Approval(True).resume(request.token)
        assert await result(run) == "Done: 5 JPY"


async def test_what_an_agent_in_a_tool_spends_counts_after_a_replay(env, begin):
    helper = durable()

    async def delegate(ctx: RunContext) -> str:
        return (await helper.run("go", usage=ctx.usage)).output

    async def answer(prompt):
        done = await durable(tools=[delegate]).run(prompt)
        await tarry.sleep(1)
        return done.usage.requests

    assert await result(await begin(answer)) == 3


async def test_a_stream_that_is_cut_short_is_asked_for_again(env, begin):
    run = await begin(answering(durable(chat_model(provider.client(provider.CUT)))))
    assert await result(run) == "".join(await run.readable().whole()) == "Hello there"


async def test_a_tools_bad_setting_is_named(env, begin):
    def charge() -> None: ...

    run = await begin(answering(durable(tools=[Tool(charge, metadata={"tarry": True})])))
    assert "takes a dict of step options, not True" in str((await failure(run)).error)


async def test_a_tool_may_be_part_of_the_body(env, begin):
    async def wait() -> int:
        began = tarry.now()
        await tarry.sleep("3 days")
        return (tarry.now() - began).days

    run = await begin(answering(durable(tools=[Tool(wait, metadata={"tarry": False})])))
    assert await result(run) == '{"wait":3}'


async def test_plain_callbacks_and_a_model_as_output(env, begin):
    class Verdict(BaseModel):
        score: int

    agent = durable(output_type=Verdict, deps_type=int)
    agent.instructions(lambda ctx: f"Be {ctx.deps}.")
    agent.system_prompt(lambda: "Judge.")

    @agent.output_validator
    def add(ctx: RunContext[int], verdict: Verdict) -> Verdict:
        return Verdict(score=verdict.score + ctx.deps)

    async def answer(prompt):
        return repr(await answering(agent, deps=4)(prompt))

    assert await result(await begin(answer)) == "Verdict(score=4)"


async def test_ids_replay_alike_and_a_history_goes_on(env, begin):
    agent = durable()

    async def answer(prompt):
        first = await agent.run("one")
        await tarry.set_attributes(run=first.run_id, conversation=first.conversation_id)
        second = await agent.run("two", message_history=first.all_messages())
        await tarry.sleep(1)
        return [first.run_id, second.conversation_id, len(second.all_messages())]

    run = await begin(answer)
    said, labels = await result(run), await run.attributes()
    assert said == [labels["run"], labels["conversation"], 4]


async def test_a_dynamic_toolset_and_an_mcp_server_are_used_only_in_steps(env, begin):
    server, places = FastMCP("shop"), []

    @server.tool
    def stock() -> int:
        return 7

    class Connected(FunctionToolset):
        async def __aexit__(self, *error):
            places.append(tarry.in_workflow())

    def price() -> int:
        return 3

    agent = durable(toolsets=[MCPToolset(server, id="shop")])
    dynamic = durable(toolsets=[DynamicToolset(lambda ctx: Connected([price]), id="prices")])
    runs = [await begin(answering(agent)), await begin(answering(dynamic))]
    assert [await result(run) for run in runs] == ['{"stock":7}', '{"price":3}']
    assert "agent:tool:stock" in await steps(runs[0])
    assert set(places) == {False}


async def test_a_toolset_that_would_run_at_each_replay_is_refused(env, begin):
    def charge() -> None: ...

    run = await begin(answering(durable(), toolsets=[FunctionToolset([charge])]))
    assert isinstance((await failure(run)).error, UserError)


async def test_an_agent_in_a_tool_is_part_of_that_step(env, begin):
    helper = durable(FakeModel(custom_output_text="inner"))

    async def delegate() -> str:
        return (await helper.run("go")).output

    run = await begin(PydanticAi.build([delegate]), script([("delegate", {})]))
    assert "".join(await run.readable().whole()) == "Done: inner"
    assert len(await steps(run)) == 3


async def test_streamed_runs_and_listeners_get_the_text_too(env, begin):
    agent = durable(FakeModel(custom_output_text="one two three"))

    async def answer(prompt):
        async with agent.run_stream(prompt) as streamed:
            text = await streamed.get_output()
        async with agent.run_stream_events(prompt) as events:
            kinds = [event.event_kind async for event in events]
        await tarry.sleep(1)
        return text, kinds[-1]

    run = await begin(answer)
    assert await result(run) == ("one two three", "agent_run_result")
    assert "".join(await run.readable().whole()) == "one two three" * 2


async def test_a_model_that_does_not_stream_alike_is_asked_plainly(env, begin):
    class Shouting(WrapperModel):
        async def request(self, *args, **kwargs):
            return ModelResponse([TextPart((await super().request(*args, **kwargs)).text.upper())])

    plain = FunctionModel(lambda messages, info: ModelResponse([TextPart("a b")]))
    for model, text in (plain, "a b"), (Shouting(FakeModel(custom_output_text="a b")), "A B"):
        run = await begin(answering(durable(model)))
        assert (await result(run), await run.readable().whole()) == (text, [text])


async def test_a_provider_streams_and_is_given_the_pause_that_it_asks_for(env, begin):
    client, began = provider.client(429, headers={"retry-after": "120"}), env.now()
    run = await begin(answering(durable(chat_model(client))))
    assert await result(run) == "Hello there"
    assert await run.readable().whole() == ["Hello", " there"]
    assert (len(client.seen), (env.now() - began).seconds) == (2, 121)


@pytest.mark.parametrize(("status", "requests"), [(401, 1), (429, 4), (503, 4)])
async def test_a_providers_error_reaches_the_workflow_as_itself(env, begin, status, requests):
    client = provider.client(*[status] * 4, headers={"retry-after": "1"} if status < 500 else None)

    async def answer(prompt):
        try:
            await durable(chat_model(client)).run(prompt)
        except ModelHTTPError as error:
            await tarry.sleep(1)
            return error.status_code

    assert (await result(await begin(answer)), len(client.seen)) == (status, requests)


async def test_a_timeout_around_a_run_works(env, begin):
    async def answer(prompt):
        try:
            async with asyncio.timeout(60):
                await PydanticAi.build(guarded=[wipe])(prompt)
        except TimeoutError:
            return "too slow"

    def wipe() -> None: ...

    assert await result(await begin(answer, script([("wipe", {})]))) == "too slow"


async def test_outside_a_workflow_the_agent_is_as_it_was():
    def one() -> int:
        return 1

    assert (await durable(tools=[one]).run("go")).output == '{"one":1}'
