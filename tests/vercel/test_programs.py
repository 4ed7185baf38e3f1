import asyncio

import pytest

import tarry
from tests.vercel import flows
from tests.vercel.programs import PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
async def test_program_behaves_as_on_vercel_workflow(name, sqlite_store):
    program, expected = PROGRAMS[name]
    async with tarry.Worker(flows.wf, sqlite_store, grace=0), asyncio.timeout(60):
        assert await program() == expected
