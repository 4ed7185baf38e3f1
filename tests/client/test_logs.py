import asyncio
import logging
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

import pytest
import structlog
from structlog.testing import LogCapture

import tarry
from tarry.model.ids import short_hash
from tarry.runtime.machine import Machine
from tarry.worker.jobs.intake import Intake
from tests.support.http import listening
from tests.support.waiting import result, types, until, until_logged


@dataclass
class Note(tarry.BaseHook):
    text: str


@pytest.fixture
def entries():
    """What an application that has configured structlog gets."""
    capture = LogCapture()
    structlog.configure(processors=[capture])
    yield capture.entries
    structlog.reset_defaults()


@pytest.fixture
def flow(wf):
    @wf.step
    async def shout(text: str) -> str:
        tarry.logger.info("in_step")
        return text.upper()

    @wf.workflow
    async def flow() -> str:
        tarry.logger.bind(part="body").info("asked %s", "once")
        async with Note.wait("the-token") as hook:
            note = await hook
        await tarry.sleep(0)
        return await shout(note.text)

    return flow


async def finished(flow):
    run = await tarry.start(flow)
    await until_logged(run, "hook_created")
    await Note("hi").resume("the-token")
    await result(run)
    return run


async def test_structlog_gets_each_event_once_under_its_name(flow, worker, entries, caplog):
    caplog.set_level(logging.DEBUG, "tarry")
    async with worker():
        run = await finished(flow)
        events = await run.events()
    about_run = [entry for entry in entries if entry.get("run_id") == run.run_id]
    own = [entry for entry in about_run if entry["event"] in ("asked once", "in_step")]
    lifecycle = [entry for entry in about_run if entry not in own]
    assert [entry["event"] for entry in lifecycle] == [event.type for event in events]
    assert {entry["workflow"] for entry in about_run} == {"flow"}
    assert {entry["log_level"] for entry in about_run} == {"debug", "info"}
    assert [(entry.get("part"), entry.get("step")) for entry in own] == [
        ("body", None),
        (None, "shout"),
    ]
    assert [
        (entry["hook_id"], entry["token_hash"]) for entry in lifecycle if "hook" in entry["event"]
    ] == [(events[2].hook_id, short_hash("the-token"))] * 3
    assert [record for record in caplog.records if record.name == "tarry"] == []


async def test_standard_logging_gets_one_line_for_each_event(wf, flow, sqlite_store, caplog):
    caplog.set_level(logging.DEBUG, "tarry")
    async with tarry.Worker(wf, sqlite_store):
        run = await finished(flow)
        logged = await types(run)
    lines = [line for line in caplog.messages if f"run_id='{run.run_id}' workflow='flow'" in line]
    names = [line.partition(" run_id=")[0] for line in lines]
    assert [name for name in names if name not in ("asked once", "in_step")] == logged
    assert (names.count("asked once"), names.count("in_step")) == (1, 1)


def test_a_users_text_cannot_forge_a_line(caplog):
    tarry.logger.warning("a\nb\x1b[2J", field="c\nd")
    assert caplog.messages == [r'"a\nb\u001b[2J"' + r" field='c\nd'"]


UNCONFIGURED = """
import asyncio, structlog, tarry

wf = tarry.Workflows()

@wf.workflow
async def divide(by: int) -> float:
    tarry.logger.info("dividing")
    return 1 / by

async def main():
    async with tarry.Worker(wf):
        for by in (1, 0):
            run = await tarry.start(divide, by)
            await asyncio.gather(run.return_value(), return_exceptions=True)
    assert not structlog.is_configured()

asyncio.run(main())
"""


def test_with_no_logging_set_up_it_is_quiet_below_warnings(sqlite_store):
    done = subprocess.run(
        [sys.executable, "-c", UNCONFIGURED],
        env={"TARRY_STORE": sqlite_store},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    (line,) = [line for line in done.stderr.splitlines() if not line.startswith("loop_blocked")]
    assert line.startswith("run_failed ") and "error='ZeroDivisionError'" in line


@pytest.mark.parametrize("through", ["logging", "structlog"])
async def test_no_value_token_or_password_is_logged_at_any_level(
    wf, store, request, caplog, capfd, through
):
    caplog.set_level(logging.DEBUG)
    entries = request.getfixturevalue("entries") if through == "structlog" else []
    if store.startswith("postgres"):
        store += ("&" if "?" in store else "?") + "password=SECRET"

    @wf.step(max_retries=1, backoff=0)
    async def fail(text: str) -> None:
        raise ValueError(text)

    @wf.step
    def echo(text: str) -> str:
        return text

    @wf.workflow
    async def flow(text: str) -> str:
        async with Note.wait("SECRET token", text) as hook, tarry.webhook() as web:
            Note.wait("SECRET token")  # conflicts
            hook.reply(await hook, await echo(text))
            with suppress(tarry.FatalError):
                await fail(text)
            await web
        return text

    @wf.workflow
    async def doomed(text: str) -> None:
        raise KeyError(text)

    async with tarry.Worker(wf, store), listening(tarry.web.serve_webhooks) as http:
        run = await tarry.start(flow, "SECRET argument")
        generated = (await until_logged(run, "hook_created", 2))[1].token
        await Note("SECRET payload").ask("SECRET token", resume_id="SECRET id")
        await Note("SECRET never taken").resume("SECRET token")
        await http.post(f"/{generated}?SECRET", content=b"SECRET", headers={"x": "SECRET"})
        await result(run)
        failed = await tarry.start(doomed.with_options(key="SECRET key"), "SECRET")
        await asyncio.gather(result(failed), return_exceptions=True)
    ours = [each for each in caplog.records if not each.name.startswith(("httpx", "httpcore"))]
    text = f"{[logging.Formatter().format(each) for each in ours]} {entries} {capfd.readouterr()}"
    for event in ("hook_conflict", "step_retrying", "step_failed", "not_taken", "run_failed"):
        assert event in text
    assert "SECRET" not in text
    assert generated not in text


@pytest.mark.parametrize(
    ("broken", "event"),
    [((Intake, "serve"), "job_failed"), ((Machine, "advance"), "run_set_aside")],
)
async def test_an_internal_error_is_logged_without_its_message_or_locals(
    wf, flow, sqlite_store, entries, monkeypatch, broken, event
):
    value = "SECRET"

    def break_down(*arguments):
        raise KeyError(value)

    monkeypatch.setattr(*broken, break_down)
    async with tarry.Worker(wf, sqlite_store, grace=0):
        await tarry.start(flow)
        entry, *_ = await until(lambda: [each for each in entries if each["event"] == event])
        monkeypatch.undo()
    assert "exc_info" not in entry and value not in str(entry)
    assert entry["error"] == "KeyError" and "in break_down" in entry["traceback"]
