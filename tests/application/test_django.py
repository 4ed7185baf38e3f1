"""The Django example, as real processes."""

import asyncio
import json
import os
import shutil
import sys
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import httpx
import pytest

from tests.application.drivers import sql
from tests.hooks.test_examples import EXAMPLES
from tests.support import postgres
from tests.support.http import caller
from tests.support.waiting import until

MORE_STEPS = """

@wf.step(max_retries=0)
def count_in_a_thread() -> int:
    return Order.objects.count()


@wf.step(max_retries=0, process=True)
def count_in_a_process() -> int:
    return Order.objects.count()


@wf.step(max_retries=0)
async def count_on_the_loop() -> int:
    return await Order.objects.acount()


@wf.workflow
async def count() -> list[int]:
    return [await step() for step in (count_in_a_thread, count_in_a_process, count_on_the_loop)]
"""


class Project:
    def __init__(self, folder, environment):
        self.folder, self.environment = folder, os.environ | environment
        shutil.copytree(EXAMPLES / "django_shop", folder)

    @asynccontextmanager
    async def running(self, *words, **streams):
        command = [sys.executable, "manage.py", *words]
        child = await asyncio.create_subprocess_exec(
            *command, cwd=self.folder, env=self.environment, **streams
        )
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                child.terminate()
            await child.wait()

    async def manage(self, *words):
        async with self.running(*words, stdout=asyncio.subprocess.PIPE) as child:
            printed, _ = await child.communicate()
        assert child.returncode == 0
        return printed.decode()


@pytest.fixture
def on_postgres(other_postgres):
    parts = urlsplit(other_postgres)
    server = {"PGHOST": parts.hostname, "PGPORT": str(parts.port), "PGUSER": parts.username}
    return server | {"PGDATABASE": parts.path[1:], "TARRY_STORE": "tarry.db"}


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "store_in_the_same_database"])
async def test_order_is_charged_and_shipped(request, tmp_path, kind):
    environment = (
        {"TARRY_STORE": "tarry.db"} if kind == "sqlite" else request.getfixturevalue("on_postgres")
    )
    if kind == "store_in_the_same_database":
        environment["TARRY_STORE"] = request.getfixturevalue("other_postgres")
    project, port = Project(tmp_path / "project", environment), postgres.free_port()
    await project.manage("migrate")
    await project.manage("makemigrations", "--check", "--dry-run")

    async def place_order():
        with suppress(httpx.ConnectError):
            return (await http.post("/orders", data={"cents": 2350})).json()

    async def is_shipped():
        return (await http.get("/orders/1")).json() == {"charges": 1, "tracking": "1Z999"}

    async with project.running("runserver", "--noreload", f"{port}"), caller(port) as http:
        placed = await until(place_order)
        for _ in range(2):
            await http.post("/orders/1/shipped", data={"tracking": "1Z999"})
        async with project.running(
            "tarry", "worker", "shop.workflows:wf", "--settings=shop.settings"
        ):
            await until(is_shipped)
    (listed,) = json.loads(await project.manage("tarry", "runs", "--json"))
    assert (listed["run_id"], listed["status"]) == (placed["run"], "completed")
    assert await project.manage("tarry", "outbox", "refused", "--json") == "[]\n"
    assert "worker" in await project.manage("tarry", "--help")


async def test_steps_get_no_connection_that_has_gone_stale(tmp_path, on_postgres, other_postgres):
    project = Project(tmp_path / "project", on_postgres)
    with (project.folder / "shop/workflows.py").open("a") as source:
        source.write(MORE_STEPS)
    await project.manage("migrate")
    async with project.running("tarry", "worker", "shop.workflows:wf"):
        for _ in range(2):
            printed = await project.manage("tarry", "start", "shop.workflows:wf", "count", "--wait")
            assert printed.splitlines()[1] == "[0, 0, 0]"
            ended = await sql(
                other_postgres,
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE datname = current_database() AND query LIKE 'SELECT COUNT%'",
            )
            assert len(ended) >= 3
