"""Stand-ins for closures and workflows, and waits that could never end."""

import asyncio
import threading

import pytest

import tarry
from tarry.testing import Environment, environment
from tests.support.composing import Note, failure
from tests.support.waiting import result

elsewhere = tarry.Workflows()


@elsewhere.workflow
async def ship(order: int, fast: bool = False) -> str:
    raise tarry.FatalError("The real workflow ran.")


async def test_a_name_mocks_each_closure_of_that_name(wf):
    @wf.workflow
    async def flow() -> list[int]:
        quotes = [await tarry.run_step("quote", lambda: 1 // 0, type=int) for _ in range(2)]
        return [*quotes, await tarry.run_step("other", lambda: 3)]

    async with Environment(wf) as env:
        env.mock("quote", iter(["1", 2]).__next__)
        assert await result(await tarry.start(flow)) == [1, 2, 3]


@pytest.mark.parametrize("is_served", [True, False], ids=["its own", "another's"])
@pytest.mark.parametrize(
    "child", [ship, tarry.workflow_ref("ship", type=str)], ids=["code", "name"]
)
async def test_a_fake_is_a_childs_body(wf, child, is_served):
    @wf.workflow
    async def parent() -> str:
        return await (await tarry.start(child, order=7)).return_value()

    async def fake(order, fast=False):
        await tarry.sleep("2 days")
        return f"shipped {order}"

    async with Environment([wf, elsewhere] if is_served else wf) as env:
        began = env.now()
        env.mock(child, fake)
        assert await result(await tarry.start(parent)) == "shipped 7"
        assert (env.now() - began).days == 2
        env.mock(child, lambda order, fast=False: 1 // 0)
        assert "division" in str((await failure(await tarry.start(parent))).error.error)


async def test_awaiting_a_run_that_no_worker_has_is_an_error(wf):
    @wf.workflow
    async def parent(depth: int) -> str:
        child = tarry.start(parent, depth - 1) if depth else tarry.start(ship, 1)
        return await (await child).return_value()

    async with Environment(wf):
        for run in (await tarry.start(ship, 1), await tarry.start(parent, 2)):
            with pytest.raises(tarry.UsageError, match="lacks the workflow ship"):
                await result(run)
            with pytest.raises(tarry.UsageError, match="lacks the workflow ship"):
                await run.readable().whole()


async def test_so_is_asking_such_a_run(wf):
    async with Environment(wf):
        with pytest.raises(tarry.UsageError, match="lacks the workflow ship"):
            await Note().ask("shipping", start=ship.bind(1))


async def test_a_parent_may_time_out_on_such_a_child_or_not_wait_for_it(wf):
    @wf.workflow
    async def impatient() -> str:
        try:
            return await asyncio.wait_for((await tarry.start(ship, 1)).return_value(), 60)
        except TimeoutError:
            return (await Note.wait("then")).text

    async with Environment(wf):
        waiting = asyncio.ensure_future(result(await tarry.start(impatient)))
        await Note("gave up").resume("then", wait=20)
        assert await waiting == "gave up"


def test_an_environment_whose_loop_has_stopped_says_so(wf):
    env, loop = Environment(wf), asyncio.new_event_loop()
    loop.run_until_complete(env.__aenter__())
    try:
        for call in (tarry.start(ship, 1), env.advance("1 day"), env.settle()):
            with pytest.raises(tarry.ContextError, match="another event loop"):
                asyncio.run(call)
    finally:
        loop.run_until_complete(env.__aexit__(None, None, None))
        loop.close()


async def test_another_loop_is_served_unless_the_test_blocks_its_own(wf, monkeypatch):
    monkeypatch.setattr(environment, "_BLOCKED_SECONDS", 0.5)
    outcomes = []

    @wf.workflow
    async def flow() -> None: ...

    def request():
        try:
            outcomes.append(asyncio.run(tarry.start(flow)))
        except tarry.ContextError as error:
            outcomes.append(error)

    async with Environment(wf):
        await asyncio.to_thread(request)
        blocking = threading.Thread(target=request)
        blocking.start()
        blocking.join()
    assert [type(each) for each in outcomes] == [tarry.Run, tarry.ContextError]
