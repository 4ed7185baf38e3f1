"""Follows the tutorial's terminal sessions, as a reader would."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.test_docs import ROOT, blocks

PAGE = ROOT / "docs" / "tutorial.md"
TRIES = 20  # a reader looks again if the worker has not got there yet


class Reader:
    def __init__(self, folder, stack):
        self.stack = stack
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("TARRY_")}
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.terminal = {"cwd": folder, "env": self.variables, "text": True}
        self.terminal |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.worker = None
        self.worker_logs = []

    def follow(self, command, shown):
        if command.startswith(("tarry dev", "tarry worker")):
            ports = ["--port", "0", "--webhooks-port", "0"] if " dev " in command else []
            self.worker = subprocess.Popen([*shlex.split(command), *ports], **self.terminal)
            self.stack.enter_context(self.worker)
            self.stack.callback(self.worker.kill)
        elif assignment := re.fullmatch(r"(\w+)=\$\((.*)\)", command):
            self.variables[assignment[1]] = self.run(assignment[2]).strip()
        else:
            pattern = ".*".join(map(re.escape, re.sub(" +", " ", shown).split("…")))
            for _ in range(TRIES if command.startswith("tarry show") else 1):
                printed = self.run(command)
                if re.fullmatch(pattern, re.sub(" +", " ", printed), re.DOTALL):
                    return
            raise AssertionError(f"{command} printed:\n{printed}")

    def run(self, command):
        done = subprocess.run(command, shell=True, **self.terminal)
        assert bool(done.returncode) == done.stdout.startswith("Error"), done.stdout
        return done.stdout

    def stop_worker(self):
        self.worker.send_signal(signal.SIGINT)
        self.worker_logs.append(self.worker.communicate()[0])
        assert self.worker.returncode == 0


def test_the_terminal_sessions_go_as_the_page_says(tmp_path):
    (tmp_path / "expenses.py").write_text("\n\n".join(blocks(PAGE, "python")))
    steps = re.findall(
        r"stop the worker with Ctrl-C|^\$ (.*)\n((?:[^$`].*\n)*)", PAGE.read_text(), re.M
    )
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for command, shown in steps:
            if command:
                reader.follow(command, shown)
            else:
                reader.stop_worker()
        reader.stop_worker()
    assert [log.count("Please approve") for log in reader.worker_logs] == [1, 0]
    assert [log.count("run_completed") for log in reader.worker_logs] == [0, 1]
