"""What both integrations do alike."""

import ast
import asyncio
import gc
import inspect
import os
import re
import threading
import time
import weakref
from pathlib import Path

import pytest
from msgspec import msgpack

import tarry
from tarry.contrib import openai_agents, pydantic_ai
from tarry.contrib.agents import Approval, ApprovalRequest
from tarry.testing import Environment
from tarry.testing.virtual_clock import VirtualClock
from tests.agents.app import release
from tests.agents.kits import KITS, script
from tests.support.commands import process
from tests.support.composing import MISHAPS, cancellation, on_clock, see_through
from tests.support.page import Html, mounted
from tests.support.waiting import result, until, until_logged, until_status

REFUND = [("refund", {"cents": 30})]


@pytest.fixture(params=KITS)
def kit(request):
    return KITS[request.param]


def refund(cents: int) -> str:
    return f"refunded {cents}"


async def requests(run, count=1):
    reader = run.readable(namespace="approvals", type=ApprovalRequest)
    async with asyncio.timeout(60):
        return [await anext(reader) for _ in range(count)]


@pytest.mark.parametrize("name", KITS)
async def test_an_approval_outlasts_a_kill_a_new_prompt_and_a_day(name, store, tmp_path):
    prompt = script([("lookup", {"order": 7})], REFUND)
    environment = os.environ | {"AGENT_KIT": name, "AGENT_FOLDER": str(tmp_path)}
    edited = release(name, "Be kind.", tmp_path)
    command = "worker", "tests.agents.app:wf", "--store", store
    root = Path(__file__).parents[2]
    async with tarry.connect(store), process(*command, cwd=root, env=environment):
        run = await tarry.start(edited.workflows["support"], prompt)
        (request,) = await requests(run)
        await until_logged(run, "step_completed", 4)
    assert (request.agent, request.tool, request.arguments) == ("clerk", "refund", {"cents": 30})

    tomorrow = VirtualClock(int(time.time() + 86400) * 10**6)
    async with on_clock(tomorrow, lambda **settings: tarry.Worker(edited, store, **settings)):
        await Approval(True).resume(request.token)
        assert await result(run) == "Done: order 7 cost 30; refunded 30"
        assert "".join(await run.readable().whole()) == await result(run)
        log = await run.events()
    assert (log[-1].at - log[0].at).total_seconds() > 86000
    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls == ["Be brief.", "lookup", "Be brief.", "refund", "Be kind."]


async def test_tools_of_either_kind_are_steps_that_run_side_by_side(kit, worker, begin):
    meeting = threading.Barrier(2, timeout=20)

    def plain(n: int) -> str:
        meeting.wait()
        return f"{tarry.get_step_metadata().step_name} {n}"

    async def awaited() -> str:
        return tarry.get_step_metadata().step_name

    prompt = script([("plain", {"n": 1}), ("plain", {"n": 2}), ("awaited", {})])
    async with worker():
        run = await begin(kit.build([plain, awaited]), prompt)
        assert await result(run) == (
            "Done: clerk:tool:plain 1; clerk:tool:plain 2; clerk:tool:awaited"
        )
        names = [event.name for event in await until_logged(run, "step_started")]
    assert (names[0], len(names), names[-1]) == ("clerk:model", 5, "clerk:model")


async def test_each_call_has_its_own_approval_and_a_refusal_its_reason(kit, worker, begin):
    told = []
    prompt = script([("refund", {"cents": n}) for n in (1, 2, 3)])
    async with worker():
        run = await begin(kit.build(guarded=[refund], on_approval=told.append), prompt)
        asked = {each.arguments["cents"]: each for each in await requests(run, 3)}
        for cents, answer in {3: Approval(True), 1: Approval(False, "Too little.")}.items():
            await answer.resume(asked[cents].token)
        assert await run.status() == "running"
        await Approval(False).resume(asked[2].token)
        said = (await result(run)).removeprefix("Done: ").split("; ")
    assert {"Too little.", "refunded 3"} < set(said)
    assert "refunded 2" not in said
    assert sorted(told, key=repr) == sorted(asked.values(), key=repr)


async def test_a_deploy_cannot_give_one_calls_result_to_another(kit, sqlite_store):
    paid = []

    def release(watched):
        def pay(to: str) -> str:
            paid.append(to)
            return f"paid {to}"

        wf = tarry.Workflows()
        answer = kit.judged(pay, lambda to: to == watched)

        @wf.workflow
        async def flow() -> str:
            return await answer(script([("pay", {"to": "bob"}), ("pay", {"to": "eve"})]))

        return wf

    async with tarry.Worker(first := release("bob"), sqlite_store):
        run = await tarry.start(first.workflows["flow"])
        (request,) = await requests(run)
        await until_logged(run, "step_completed", 3)
    async with tarry.Worker(release("eve"), sqlite_store):
        await Approval(True).post(request.token)
        await until_status(run, "stalled")
    assert paid == ["eve"]


async def test_a_tool_that_is_a_step_keeps_its_options(kit, wf, begin):
    @wf.step(max_retries=6)
    async def busy() -> int:
        if (attempt := tarry.get_step_metadata().attempt) < 7:
            raise tarry.RetryableError("busy")
        return attempt

    async with Environment(wf):
        assert await result(await begin(kit.build([busy]), script([("busy", {})]))) == "Done: 7"


async def test_a_tool_that_is_made_for_one_run_is_freed(kit, wf, sqlite_store):
    alive = weakref.WeakSet()

    @wf.workflow
    async def flow() -> str:
        def own() -> int:
            return 1

        alive.add(own)
        return await kit.build([own])(script([("own", {})]))

    async with tarry.Worker(wf, sqlite_store):
        assert await result(await tarry.start(flow)) == "Done: 1"
        await until(lambda: gc.collect() >= 0 and not alive)


async def test_an_approval_is_a_form_on_the_page(kit, wf, sqlite_store, begin):
    async with tarry.Worker(wf, sqlite_store), mounted() as site:
        run = await begin(kit.build(guarded=[refund]), script(REFUND))
        await requests(run)
        page = Html(await site.get(f"/runs/{run.run_id}"))
        assert all(word in page.text for word in ("refund", "cents", "approved", "reason"))


async def test_an_approval_that_does_not_come_in_time_is_a_refusal(kit, wf, begin):
    async def notify(request):
        told.append(request.tool)

    told = []
    answer = kit.build(guarded=[refund], approval_timeout="2 days", on_approval=notify)
    async with Environment(wf) as env:
        began = env.now()
        assert await result(await begin(answer, script(REFUND))) == (
            "Done: Nobody approved this in time."
        )
        assert ((env.now() - began).days, told) == (2, ["refund"])


async def test_a_cancel_ends_the_wait_and_frees_the_token(kit, worker, begin):
    async with worker():
        run = await begin(kit.build(guarded=[refund]), script(REFUND))
        (request,) = await requests(run)
        await run.cancel()
        await cancellation(run)
        with pytest.raises(tarry.HookNotFoundError):
            await Approval(True).resume(request.token)


async def test_a_failed_request_is_retried_and_so_is_a_tool_that_asks(kit, wf, begin):
    def flaky(instructions):
        if tarry.get_step_metadata().attempt < 6:
            raise ConnectionError

    def busy() -> int:
        if (attempt := tarry.get_step_metadata().attempt) < 3:
            raise tarry.RetryableError("busy", retry_after="1h")
        return attempt

    answer = kit.build([busy], asked=flaky, model_step={"max_retries": 5})
    async with Environment(wf):
        assert await result(await begin(answer, script([("busy", {})]))) == "Done: 3"


@pytest.mark.parametrize(("stream", "names"), [("chat", ["chat"]), (False, [])])
async def test_the_text_may_go_to_another_stream_or_none(kit, wf, begin, stream, names):
    async with Environment(wf):
        run = await begin(kit.build(stream=stream))
        assert (await result(run), await run.list_streams()) == ("Done: ", names)


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_the_text_is_there_once_after_mishaps(kit, wf, sqlite_store, begin, mishap):
    async with tarry.connect(sqlite_store):
        run = await begin(kit.build([refund]), script(REFUND, REFUND))
        await see_through(mishap, lambda: tarry.Worker(wf, sqlite_store, grace=0), run)
        assert "".join(await run.readable().whole()) == "Done: refunded 30; refunded 30"


async def test_a_waiting_conversation_leaves_memory(kit, wf, sqlite_store):
    class Held:
        pass

    alive, answer = weakref.WeakSet(), kit.build(guarded=[refund])

    @wf.workflow
    async def flow() -> str:
        alive.add(held := Held())
        return await answer(script(REFUND)) + repr(held)

    async with tarry.Worker(wf, sqlite_store, max_resident=0):
        await requests(await tarry.start(flow))
        await until(lambda: gc.collect() >= 0 and not alive)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"on_approval": "me"}, "on_approval takes a function"),
        ({"approval_timeout": "soon"}, "soon"),
        ({"model_step": {"retries": 1}}, "model_step has no option 'retries'"),
        ({"stream": ""}, "stream namespace"),
    ],
)
async def test_a_bad_setting_is_named(kit, settings, says):
    with pytest.raises(tarry.TarryError, match=says):
        await kit.build(**settings)("[]")


async def test_each_turn_adds_as_much_to_the_log_however_long_the_history(kit, wf, sqlite_store):
    def echo(text: str) -> int:
        return len(text)

    answer = kit.build([echo], stream=False)

    @wf.workflow
    async def flow(turns: int) -> None:
        await answer(script(*[[("echo", {"text": f"{n:03}" * 300})] for n in range(turns)]))

    sizes = []
    async with tarry.Worker(wf, sqlite_store):
        for turns in (1, 5, 9):
            await result(run := await tarry.start(flow, turns))
            sizes.append(len(msgpack.encode(await run.events())))
    assert sizes[2] - sizes[1] == pytest.approx(sizes[1] - sizes[0], rel=0.05)
    assert sizes[2] < 9 * 900 * 4


@pytest.mark.parametrize("module", [pydantic_ai, openai_agents])
def test_an_integration_uses_no_private_name_of_its_framework(module):
    nodes = [*ast.walk(ast.parse(inspect.getsource(module)))]
    imports = [each for each in nodes if isinstance(each, ast.ImportFrom)]
    names = [part for each in imports for part in each.module.split(".")]
    names += [alias.name for each in imports for alias in each.names]
    attributes = [each for each in nodes if isinstance(each, ast.Attribute)]
    own = {each.attr for each in attributes if isinstance(each.ctx, ast.Store)}
    own |= {each.name for each in nodes if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)}
    names += [each.attr for each in attributes if each.attr not in own]
    assert [name for name in names if re.match("_[a-z]", name)] == []
