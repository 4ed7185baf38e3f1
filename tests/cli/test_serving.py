"""`tarry dev`, and a worker's probes, as real processes."""

import asyncio
import re
import signal
import sqlite3
from contextlib import closing, suppress

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tarry
from tests.support.commands import process
from tests.support.databases import path_of
from tests.support.postgres import free_port
from tests.support.waiting import result, until, until_logged, until_status

APP = """
import asyncio, tarry
wf = tarry.Workflows()

@wf.step(backoff=0)
async def flaky() -> None:
    if tarry.get_step_metadata().attempt == 1:
        raise OSError

@wf.step
async def endless() -> None:
    await asyncio.Event().wait()

@wf.workflow
async def job(fails: bool = False) -> str:
    await flaky()
    assert not fails
    return "first"

@wf.workflow
async def hog() -> None:
    await asyncio.gather(endless(), endless(), endless())

@wf.workflow
async def hooked() -> bytes:
    hook = tarry.webhook()
    await tarry.set_attributes(url=hook.url)
    return (await hook).body

@wf.workflow
async def strict(n: int) -> None: ...
"""


async def start(name, **arguments):
    """Once a worker has had that workflow."""

    async def attempt():
        with suppress(tarry.UsageError):
            return await tarry.start(tarry.workflow_ref(name), **arguments)

    return await until(attempt)


async def line_with(stream, pattern):
    async with asyncio.timeout(30):
        async for line in stream:
            if found := re.search(pattern, line.decode()):
                return found[0]
    raise AssertionError(f"No line has {pattern}.")


async def state_of(http, wanted):
    async def probe():
        with suppress(httpx.TransportError):
            response = await http.get("/healthz")
            return response.json()["state"] == wanted and response.status_code

    return await until(probe)


async def test_probes_tell_of_outcomes_and_of_work_that_waits(store, tmp_path):
    async def scrape():
        families = text_string_to_metric_families((await http.get("/metrics")).text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    async def has_backlog():
        return (await scrape())["tarry_backlog_queued", "", "default"] == 2

    (tmp_path / "app.py").write_text(APP)
    address = f"127.0.0.1:{free_port()}"
    command = "worker", "app:wf", "--store", store, "--health", address, "--max-steps", "1"
    async with (
        tarry.connect(store),
        httpx.AsyncClient(base_url=f"http://{address}") as http,
        process(*command, "--grace", "1h", cwd=tmp_path) as child,
    ):
        assert await state_of(http, "live") == 200
        assert (await scrape())["tarry_runs_total", "failed", "job"] == 0
        await result(await start("job"))
        await until_status(await start("job", fails=True), "failed")
        await until_status(await start("strict", n="many"), "stalled")
        await start("hog")
        await until(has_backlog)
        seen = await scrape()
        assert [seen["tarry_runs_total", each, "job"] for each in ("completed", "failed")] == [1, 1]
        assert seen["tarry_stalls_total", "strict"] == seen["tarry_stalled", "strict"] == 1
        assert seen["tarry_retries_total", "flaky"] == 2
        assert seen["tarry_step_duration_seconds_count", "completed", "flaky"] == 2
        assert seen["tarry_backlog_queued_age_seconds", "", "default"] > 0
        assert seen["tarry_backlog", "job"] == seen["tarry_backlog_age_seconds", "job"] == 0
        assert await state_of(http, "live") == 200  # a stalled run is not this process's fault
        child.terminate()
        assert await state_of(http, "draining") == 503


async def test_the_probe_answers_while_the_store_is_stuck(sqlite_store, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    address = f"127.0.0.1:{free_port()}"
    command = "worker", "app:wf", "--store", sqlite_store, "--health", address, "--lease", "1s"
    async with (
        httpx.AsyncClient(base_url=f"http://{address}") as http,
        process(*command, cwd=tmp_path),
    ):
        assert await state_of(http, "live") == 200
        with closing(sqlite3.connect(path_of(sqlite_store), timeout=20)) as stranger:
            stranger.execute("BEGIN IMMEDIATE")
            assert await state_of(http, "without a lease") == 503
            assert (await http.get("/metrics")).status_code == 200
        assert await state_of(http, "live") == 200


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
async def test_dev_serves_all_three_and_follows_the_source(sqlite_store, tmp_path, stop):
    (app := tmp_path / "app.py").write_text(APP)
    command = "dev", "app.py:wf", "--store", sqlite_store, "--port", "0", "--webhooks-port", "0"
    async with (
        process(*command, cwd=tmp_path) as child,
        tarry.connect(sqlite_store),
        httpx.AsyncClient() as http,
    ):
        link = await line_with(child.stdout, r"(?<=Web page: )http://127\S+")
        waiting = await start("hooked")
        await until_logged(waiting, "attributes_set")
        assert await result(await start("job")) == "first"

        if stop == signal.SIGINT:
            app.write_text(APP + "def broken(")
            await line_with(child.stderr, "SyntaxError")
            await line_with(child.stderr, "when you save")
            app.write_text(APP.replace("first", "later"))
            await line_with(child.stderr, "worker_started")
            assert await result(await start("job")) == "later"
        assert (await http.post((await waiting.attributes())["url"], content=b"hi")).is_success
        assert await result(waiting) == b"hi"
        assert "hooked" in (await http.get(f"{link}runs")).text

        (worker,) = psutil.Process(child.pid).children()
        child.send_signal(stop)
        await line_with(child.stderr, "worker_stopped")
        assert await child.wait() == (0 if stop == signal.SIGINT else -stop)
    await until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
