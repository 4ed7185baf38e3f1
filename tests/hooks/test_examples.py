import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, folder):
    """Runs an example with `folder` as its working and its temporary folder."""
    before = {path for path in EXAMPLES.iterdir() if path.name != "__pycache__"}
    done = subprocess.run(
        [sys.executable, EXAMPLES / name],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert list(folder.iterdir()) == []
    assert {path for path in EXAMPLES.iterdir() if path.name != "__pycache__"} == before
    return done.stdout


def test_approval_outlives_a_killed_worker(tmp_path):
    output = output_of("approval.py", tmp_path)
    logs = {}
    for pid, line in re.findall(r"worker (\d+) \| (\(.*\)|\w+)", output):
        logs.setdefault(pid, []).append(line)
    killed, successor = logs.values()
    assert killed == [
        "worker_started",
        "run_started",
        "hook_created",
        "step_started",
        "(emailing the manager about e17)",
        "step_completed",
        "wait_created",
    ]
    assert successor == [
        "worker_started",
        "hook_received",
        "hook_disposed",
        "wait_cancelled",
        "step_started",
        "(paying e17)",
        "step_completed",
        "run_completed",
    ]
    assert "The worker exited with -9." in output
    assert output.endswith("Result: paid e17\n")


def test_chat_inbox_answers_each_message_once_in_order(tmp_path):
    assert output_of("chat_inbox.py", tmp_path).splitlines() == [
        "answering 'hello'",
        "answering 'is it raining?'",
        "answering 'thanks'",
        "answered 3 messages",
        "too late: the hook has ended",
    ]


def test_token_lock_admits_one_deploy_at_a_time(tmp_path):
    assert output_of("token_lock.py", tmp_path).splitlines() == [
        "rolling out api v1",
        "v1 deployed",
        "meanwhile v2 refused: another deploy holds the lock, for v1",
        "rolling out api v2",
        "v2 deployed",
    ]


def test_carried_resume_survives_repeats_and_damage(tmp_path):
    assert output_of("carried_resume.py", tmp_path).splitlines() == [
        "dead letter: The resume message is damaged: its checksum does not match.",
        "delivered",
        "delivered",
        "order 42 shipped as 1Z999",
        "payloads in the log: 1",
    ]
