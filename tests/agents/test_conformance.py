"""pydantic-ai's own suite for durable engines."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import tarry
from tarry.contrib.pydantic_ai import TarryDurability
from tests.support.waiting import result


class Engine:
    """It recovers a run by rewinding it, so that a new body replays the part of the log kept."""

    name = "tarry"

    def __init__(self, wf):
        @wf.workflow
        async def converse(prompt: str) -> str:
            return (await self.agent.run(prompt)).output

        self.converse = converse

    def durability(self):
        return TarryDurability()

    async def run(self, agent, prompt):
        self.agent = agent
        return await self._outcome(await tarry.start(self.converse, prompt))

    async def recover(self, run, *, after=None):
        run = tarry.get_run(run.id)
        log = await run.events()
        if after is None:
            cut = log[-1].seq
        else:
            done = [event.seq for event in log if event.type == "step_completed"]
            cut = done[after - 1] + 1 if after else 2
        await run.rewind(cut, force=True)
        return await self._outcome(run)

    async def _outcome(self, run):
        try:
            output = await result(run)
        except tarry.WorkflowRunFailedError as failed:
            output = failed.error
        log = await run.events()
        units, failed = (
            [event.name.partition(":")[2] for event in log if event.type == kind]
            for kind in ("step_completed", "step_failed")
        )
        return EngineRun(run.run_id, output, units, failed=failed)


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    async def engine(self, wf, sqlite_store):
        engine = Engine(wf)
        async with tarry.Worker(wf, sqlite_store, stall_limit=0, grace=0):
            yield engine
