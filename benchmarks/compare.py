"""Runs tarry and whichever peers are installed, and writes a table and a chart.

    python benchmarks/compare.py [--postgres URL] [--peers-python PATH] [--out FOLDER]

Each driver in engines/ checks every result, and fails rather than report a wrong one.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import distance
import report

HERE = Path(__file__).parent
WORKLOADS = ("approvals", "steps", "fanout", "inbox", "wake", "parked")
LOOPBACK_ONLY = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
CAN_COMPILE = shutil.which("cc") and sys.platform == "linux"
NEAR, FAR = "on loopback", "1 ms away"


@dataclass
class Entrant:
    name: str
    driver: str
    sizes: tuple[int, ...]  # for each workload, enough for a second or a few; 0 leaves it out
    needs: str = "tarry"
    options: list[str] = field(default_factory=list)
    server: str | None = None  # PostgreSQL, NEAR or FAR
    slow_fsync: bool = False


PLAIN_LOOP = ["--tune", "loop=asyncio"]
ELSEWHERE = ["--tune", "workers=1"]
ENTRANTS = [
    Entrant("tarry", "tarry", (10_000, 10_000, 50_000, 10_000, 100, 100_000)),
    Entrant("tarry, worker elsewhere", "tarry", (10_000, 0, 0, 3000, 100, 0), options=ELSEWHERE),
    Entrant("tarry, PostgreSQL", "tarry", (8000, 8000, 50_000, 5000, 100, 0), server=NEAR),
    Entrant("tarry, 1 ms away", "tarry", (8000, 1500, 50_000, 1500, 100, 0), server=FAR),
    Entrant(
        "tarry, 1 ms away, worker elsewhere",
        "tarry",
        (6000, 0, 0, 400, 100, 0),
        options=ELSEWHERE,
        server=FAR,
    ),
    Entrant("tarry, ordinary", "ordinary", (5000, 5000, 20_000, 4000, 100, 0), options=PLAIN_LOOP),
    Entrant(
        "tarry, ordinary, PostgreSQL",
        "ordinary",
        (3000, 3000, 20_000, 2000, 100, 0),
        options=PLAIN_LOOP,
        server=NEAR,
    ),
    Entrant("Restate", "restate", (2000, 3000, 2000, 1000, 60, 2000), "restate"),
    Entrant("DBOS", "dbos", (300, 1500, 1500, 400, 60, 500), "dbos"),
    Entrant("DBOS, PostgreSQL", "dbos", (400, 1500, 2000, 400, 60, 0), "dbos", server=NEAR),
    Entrant("DBOS, 1 ms away", "dbos", (300, 700, 1500, 150, 60, 0), "dbos", server=FAR),
    Entrant("duroxide", "duroxide", (200, 200, 300, 150, 60, 1000), "duroxide"),
    Entrant("vercel-workflow", "vercel", (100, 100, 60, 60, 40, 0), "vercel.workflow"),
    Entrant("floor", "floor", (20_000, 20_000, 50_000, 20_000, 100, 0), "aiosqlite"),
    Entrant("tarry, slow fsync", "tarry", (6000, 800, 0, 0, 0, 0), slow_fsync=True),
    Entrant("DBOS, slow fsync", "dbos", (100, 300, 0, 0, 0, 0), "dbos", slow_fsync=True),
]


def command(entrant: Entrant, peers_python: str, servers: dict[str, str]) -> list[str] | None:
    """How to run its driver, or None if something that it needs is missing."""
    is_own = entrant.needs in ("tarry", "aiosqlite")
    python = sys.executable if is_own else peers_python
    probe = subprocess.run([python, "-c", f"import {entrant.needs}"], capture_output=True)
    if probe.returncode or (entrant.server and entrant.server not in servers):
        return None
    if entrant.slow_fsync and not CAN_COMPILE:
        return None
    words = [python, str(HERE / "engines" / f"{entrant.driver}_peer.py"), *entrant.options]
    words += ["--timeout", "300", *(["--store", servers[entrant.server]] if entrant.server else [])]
    if entrant.driver == "restate":  # its server asks GitHub for news unless it has no network
        has_server = "RESTATE_SERVER" in os.environ
        return [*LOOPBACK_ONLY, *words, "--tune", "partitions=1"] if has_server else None
    return words


def measure(entrant: Entrant, words: list[str], workload: str, size: int, shim: Path) -> dict:
    environment = dict(os.environ)
    if entrant.slow_fsync:
        if not shim.exists():
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-o", shim, HERE / "slow_fsync.c"], check=True
            )
        environment["LD_PRELOAD"] = str(shim)
    if entrant.driver == "restate" and workload in ("inbox", "wake"):
        words = [*words, "--tune", "send=oneway"]
    done = subprocess.run(
        [*words, workload, str(size)], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{entrant.name} failed on {workload}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--postgres", help="URL of a local server, on which databases may be created"
    )
    parser.add_argument("--peers-python", default=sys.executable, help="where the peers are")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    parser.add_argument("--out", type=Path, default=HERE / "results")
    arguments = parser.parse_args()

    with ExitStack() as stack:
        servers = {NEAR: arguments.postgres} if arguments.postgres else {}
        if servers and CAN_COMPILE:
            servers[FAR] = stack.enter_context(distance.far_away(arguments.postgres)).url
        commands = {each.name: command(each, arguments.peers_python, servers) for each in ENTRANTS}
        if absent := [name for name, words in commands.items() if words is None]:
            print("Left out, as not installed or not given:", "; ".join(absent), file=sys.stderr)
        shim = Path(stack.enter_context(tempfile.TemporaryDirectory()), "shim.so")
        samples: dict[str, dict[str, list]] = {name: {} for name in commands if commands[name]}
        # Round by round, so that a slow spell of the machine falls on all alike.
        for round_number in range(arguments.rounds):
            for entrant in ENTRANTS:
                for workload, size in zip(WORKLOADS, entrant.sizes, strict=True):
                    is_done = round_number and workload in ("wake", "parked")
                    if (words := commands[entrant.name]) and size and not is_done:
                        sample = measure(entrant, words, workload, size, shim)
                        samples[entrant.name].setdefault(workload, []).append(sample)
                        print(entrant.name, json.dumps(sample), file=sys.stderr)
    figures = {
        name: {load: statistics.median(s["value"] for s in runs) for load, runs in loads.items()}
        for name, loads in samples.items()
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "samples.json").write_text(json.dumps(samples, indent=1))
    tables = f"{report.table(figures)}\n{report.leads(figures)}"
    (arguments.out / "table.md").write_text(tables)
    (arguments.out / "chart.svg").write_text(report.chart(figures))
    print(tables)


if __name__ == "__main__":
    main()
