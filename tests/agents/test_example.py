"""The support agent's page in Chromium, while its worker and its server are killed."""

import asyncio
import os
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support import browsing
from tests.support.commands import process

pytestmark, browser = browsing.MARKS, browsing.browser
EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agent"
DOOMED = """
import asyncio
import support_agent
from support_agent import wf

async def words(text):
    for word in "I am <b>very</b> sorry".split():
        yield word + " "
    await asyncio.Event().wait()

support_agent.words = words
"""


@asynccontextmanager
async def server(listening, environment):
    fd = listening.fileno()
    command = sys.executable, "-m", "uvicorn", "support_agent:app", "--fd", str(fd)
    child = await asyncio.create_subprocess_exec(*command, env=environment, pass_fds=[fd])
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


@pytest.mark.parametrize("is_away", [False, True], ids=["connected", "reconnecting"])
async def test_the_page_ends_with_the_text_once(browser, sqlite_store, tmp_path, is_away):
    (tmp_path / "doomed.py").write_text(DOOMED)
    environment = os.environ | {"PYTHONPATH": str(EXAMPLE), "TARRY_STORE": sqlite_store}

    def worker(module):
        return process("worker", f"{module}:wf", cwd=tmp_path, env=environment)

    with socket.create_server(("127.0.0.1", 0)) as listening:
        async with await browser.new_context() as context, server(listening, environment) as first:
            tab, problems = await context.new_page(), []
            tab.on("pageerror", problems.append)
            async with worker("doomed"):
                await tab.goto(f"http://127.0.0.1:{listening.getsockname()[1]}/")
                await tab.get_by_label("Your question").fill("My cup is broken.")
                await tab.get_by_role("button", name="Ask").click()
                await expect(tab.locator("#text")).to_have_text("I am <b>very</b> sorry")
            if is_away:
                first.kill()
            async with worker("support_agent"), server(listening, environment):
                await tab.get_by_role("button", name="Yes").click()
                await expect(tab.get_by_role("status")).to_have_text("Done.")
                await expect(tab.locator("#text")).to_have_text(
                    "I am sorry about that. Let me ask for a refund. You have 1200 cents back."
                )
    assert problems == []
