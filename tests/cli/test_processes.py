import asyncio
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

import tarry
from tarry.store import reading
from tests.support.commands import process
from tests.support.waiting import until

APP = """
import asyncio, logging, os, time
import structlog, tarry

wf = tarry.Workflows()

@wf.step
async def slow(card: str):
    try:
        1 / 0
    except ZeroDivisionError:
        structlog.get_logger().exception("own\\x1b[2J\\nforged")
        logging.getLogger("app").exception("standard")
    open("begun", "w").close()
    while not os.path.exists("finish"):
        await asyncio.sleep(0.01)
    return type(asyncio.get_running_loop()).__module__

@wf.workflow
async def patient(card: str):
    return await slow(card)

@wf.step
def stuck():
    open("begun", "w").close()
    time.sleep(600)

@wf.workflow
async def blocked():
    await stuck()

@wf.workflow
async def called_back():
    async with tarry.webhook() as hook:
        return (await hook).json()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


async def until_draining(cli):
    async def probe():
        async with tarry.connect(cli.store) as client:
            return any(row.draining for row in await reading.workers(client.store))

    await until(probe)


@pytest.mark.parametrize(("form", "stop"), [("json", signal.SIGTERM), ("console", signal.SIGINT)])
async def test_a_signal_lets_running_steps_finish_and_logs_hold_no_values(
    local, folder, form, stop
):
    started = await local.json("start", "app:wf", "patient", '{"card": "4242-secret"}')
    async with process(
        "worker", "app:wf", "--log-format", form, "--grace=1m", cwd=folder
    ) as worker:
        await until((folder / "begun").exists, 60)
        worker.send_signal(stop)
        await until_draining(local)
        (folder / "finish").touch()
        logged = (await worker.communicate())[1].decode()
    assert worker.returncode == 0
    events = (await local.json("show", started["run_id"]))["events"]
    assert [e["details"]["result"] for e in events if e["type"] == "step_completed"] == ["uvloop"]
    assert "worker_stopped" in logged
    assert logged.count("ZeroDivisionError") == 2
    assert "4242-secret" not in logged and "\x1b" not in logged and "\nforged" not in logged
    if form == "json":
        lines = {line["event"]: line for line in map(json.loads, logged.splitlines())}
        assert lines["step_completed"]["run_id"] == started["run_id"]
        assert lines["standard"]["level"] == "error"


async def test_a_step_stuck_in_its_thread_does_not_keep_the_worker_alive(local, folder):
    await local("start", "app.py:wf", "blocked")
    async with process("worker", "app.py:wf", "--grace", "0", cwd=folder) as worker:
        await until((folder / "begun").exists, 60)
        worker.terminate()
        assert await asyncio.wait_for(worker.wait(), 30) == 0


async def test_a_second_signal_ends_the_worker_at_once(local, folder):
    await local("start", "app:wf", "patient", '{"card": ""}')
    async with process("worker", "app:wf", "--grace", "1h", cwd=folder) as worker:
        await until((folder / "begun").exists, 60)
        worker.send_signal(signal.SIGINT)
        await until_draining(local)
        worker.send_signal(signal.SIGINT)
        assert await worker.wait() == -signal.SIGINT
    assert [each["state"] for each in (await local.json("health", code=1))["workers"]] == ["dead"]


ABRUPT = """
import asyncio, contextlib, os, sys, tarry

@contextlib.asynccontextmanager
async def lifespan():
    if os.path.exists("misconfigured"):
        sys.exit(7)
    try:
        yield
    finally:
        await asyncio.sleep(0.01)
        print("closed")

wf = tarry.Workflows(lifespan=lifespan)
"""


async def test_a_lifespan_that_exits_sets_the_workers_exit_code(local, folder):
    (folder / "abrupt.py").write_text(ABRUPT)
    (folder / "misconfigured").touch()
    async with process("worker", "abrupt:wf", cwd=folder) as worker:
        _, errors = await worker.communicate()
    assert (worker.returncode, errors) == (7, b"")


async def test_a_worker_serves_webhooks(local, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    started = await local.json("start", "app:wf", "called_back")
    async with process("worker", "app:wf", "--webhooks", address, cwd=folder) as worker:
        (hook,) = await until(lambda: local.json("hooks"), 60)
        async with httpx.AsyncClient(trust_env=False) as http, tarry.connect(local.store):

            async def post():
                with suppress(httpx.ConnectError):
                    return await http.post(f"http://{address}/{hook['token']}", json=[7])

            assert (await until(post)).status_code == 202
            assert await tarry.get_run(started["run_id"]).return_value() == [7]
        worker.terminate()
        assert hook["token"].encode() not in (await worker.communicate())[1]
    assert worker.returncode == 0


async def test_ui_prints_a_link_that_works_and_needs_a_store(local, folder):
    async with process("ui", "--port", "0", cwd=folder) as refused:
        assert b"There is no store" in (await refused.communicate())[1]
    await local("start", "app:wf", "blocked")
    async with process("ui", "--port", "0", cwd=folder) as ui:
        link = re.search(r"http://127\.0\.0\.1:\S+", (await ui.stdout.readline()).decode())[0]
        async with httpx.AsyncClient(trust_env=False, follow_redirects=True) as http:
            assert "blocked" in (await http.get(link)).text
        ui.terminate()
        assert await ui.wait() == 0


@pytest.mark.parametrize(
    ("words", "stream", "sign"),
    [(["runs"], "stdout", b"\x1b[1mRUN"), (["check", "app:wf"], "stderr", b"Replaying")],
)
async def test_a_terminal_gets_colour_and_progress(local, folder, monkeypatch, words, stream, sign):
    monkeypatch.setenv("TERM", "xterm")
    await local("start", "app:wf", "blocked")
    assert sign not in (await local(*words)).output_bytes
    screen, terminal = pty.openpty()
    try:
        async with process(*words, cwd=folder, **{stream: terminal}) as child:
            assert await child.wait() == 0
        os.write(terminal, b"\n")
        assert sign in os.read(screen, 2**16)
    finally:
        os.close(screen)
        os.close(terminal)


def test_help_loads_no_extras():
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tarry", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = set(re.findall(r"\| +(\w+)", ran.stderr))
    assert "worker" in ran.stdout and "click" in loaded
    heavy = {"asyncpg", "starlette", "uvicorn", "jinja2", "opentelemetry", "uvloop"}
    assert not loaded & (heavy | {"rich", "structlog", "pydantic"})
