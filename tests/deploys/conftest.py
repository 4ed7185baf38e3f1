import pytest

import tarry
from tests.support.commands import Tarry


@pytest.fixture
async def deploy(worker, store):
    """`async with deploy(workflows, "v2"):` is a worker that lets runs stall. A client is open."""
    async with tarry.connect(store):
        yield lambda workflows, build, **settings: worker(
            workflows, build=build, **{"stall_limit": "7 days"} | settings
        )


@pytest.fixture
def cli(store, monkeypatch):
    return Tarry(store, monkeypatch)
