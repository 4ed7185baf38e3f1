"""Calling the `tarry` command, in this process or as a real one."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

from click.testing import CliRunner

from tarry.cli import main


class Tarry:
    """`await cli("show", run_id)` runs a command on one store, and checks its exit code."""

    def __init__(self, store, monkeypatch):
        self.store = store
        self._monkeypatch = monkeypatch

    def app(self, workflows):
        """The APP for these workflows."""
        self._monkeypatch.setitem(sys.modules, "deployed", SimpleNamespace(wf=workflows))
        return "deployed:wf"

    async def __call__(self, *words, code=0, stdin=None):
        ran = await asyncio.to_thread(
            CliRunner().invoke,
            main,
            words,
            input=stdin,
            env={"TARRY_STORE": self.store},
            catch_exceptions=False,
        )
        assert ran.exit_code == code, ran.output
        return ran

    async def json(self, *words, **options):
        return json.loads((await self(*words, "--json", **options)).stdout)

    async def refusal(self, *words, **options):
        """The one line that a mistake gets."""
        ran = await self(*words, code=2, **options)
        assert ran.stdout == ""
        (line,) = ran.stderr.splitlines()
        return line


@asynccontextmanager
async def process(*words, cwd, **streams):
    piped = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tarry", *words, cwd=cwd, **piped | streams
    )
    try:
        yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.communicate()
