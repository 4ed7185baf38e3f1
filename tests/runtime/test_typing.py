import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """\
from dataclasses import dataclass
from typing import assert_type

import tarry

wf = tarry.Workflows()

@dataclass
class Approval(tarry.BaseHook):
    approved: bool

@wf.step
async def bare(n: int) -> str: return ""

@wf.step(max_retries=1)
async def with_options(n: int) -> str: return ""

@wf.step
def blocking(n: int) -> str: return ""

class Mailer:
    @wf.step
    async def send(self, to: str) -> int: return 1

    @wf.step
    def render(self, to: str) -> str: return ""

@wf.workflow(name="other")
async def flow(n: int, *, label: str = "") -> bytes:
    assert_type(await bare(1), str)
    assert_type(await with_options(n=1), str)
    assert_type(await blocking(1), str)
    assert_type(await Approval.wait("t"), Approval)
    assert_type(await Mailer().send("a"), int)
    assert_type(await Mailer().render("a"), str)
    await Mailer().send(1)  # arg-type
    await bare("1")  # arg-type
    await with_options(1, 2)  # call-arg
    await blocking(None)  # arg-type
    await tarry.sleep([1])  # arg-type
    return b""

async def main() -> None:
    assert_type(await (await tarry.start(flow, 1, label="a")).return_value(), bytes)
    await tarry.start(flow, "1")  # arg-type
    await tarry.start(flow)  # call-arg
    await tarry.start(flow.with_options(key="k"), 1, label=2)  # arg-type
    await tarry.start(bare, 1)  # arg-type
    flow.bind("1")  # arg-type
    for event in await tarry.get_run("id").events():
        if event.type == "step_started":
            assert_type(event.attempt, int)
            print(event.payload)  # attr-defined
        elif event.type == "hook_received":
            assert_type(event.resume_id, str)
        elif event.type == "child_started":
            assert_type(event.answer, bytes)

def outside() -> str:
    text: str = blocking(1)
    blocking(2)
    return text + blocking(3)
"""


def test_a_wrong_argument_to_start_or_a_step_is_a_type_error(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    cache = Path(__file__).parents[2] / ".mypy_cache" / "program"
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={cache}", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = re.findall(r"^program.py:(\d+): error: .*\[(.*)\]$", done.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert found == expected, done.stdout + done.stderr


@pytest.mark.skipif(not shutil.which("pyright"), reason="pyright is not installed")
def test_pyright_finds_the_same_lines(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = ["pyright", "--pythonpath", sys.executable, "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = {*map(int, re.findall(r"program.py:(\d+):\d+ - error", done.stdout))}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if "# " in line}, done.stdout + done.stderr
