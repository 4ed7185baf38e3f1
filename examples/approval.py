"""An expense waits for approval, its worker is killed, and another worker pays it.

Run it with `python examples/approval.py`. The workers are child processes of this same file.
"""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

import tarry

wf = tarry.Workflows()


@dataclass
class Approval(tarry.BaseHook):
    approved: bool


@wf.step
async def ask_manager(expense: str) -> None:
    print(f"(emailing the manager about {expense})", flush=True)


@wf.step
async def pay(expense: str) -> str:
    print(f"(paying {expense})", flush=True)
    return f"paid {expense}"


@wf.workflow
async def reimburse(expense: str) -> str:
    async with Approval.wait(token=f"expense:{expense}") as hook:
        await ask_manager(expense)
        async with asyncio.timeout(3 * 86400):
            decision = await hook
    return await pay(expense) if decision.approved else "declined"


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = str(Path(folder) / "tarry.db")
        async with tarry.connect(store):
            print("1. Start a run, and a worker in another process.")
            run = await tarry.start(reimburse, "e17")
            async with worker_process(store) as worker:
                await relay_log(worker, until="wait_created")

                print("\n2. The run waits for its hook. Kill the worker with SIGKILL.")
                worker.kill()
                print(f"   The worker exited with {await worker.wait()}.")

            print("\n3. Approve, with no worker up. The payload is durable at once.")
            await Approval(approved=True).resume("expense:e17")
            print(f"   The run is still {await run.status()}.")

            print("\n4. A new worker replays the log and goes on. It sends no second email.")
            async with worker_process(store) as worker:
                await relay_log(worker, until="run_completed")

            print(f"\nResult: {await run.return_value()}")


@asynccontextmanager
async def worker_process(store: str) -> AsyncIterator[asyncio.subprocess.Process]:
    pipe = asyncio.subprocess.PIPE
    worker = await asyncio.create_subprocess_exec(
        sys.executable, __file__, store, stdin=pipe, stdout=pipe
    )
    try:
        yield worker
    finally:
        await worker.communicate(b"\n")


async def relay_log(worker: asyncio.subprocess.Process, until: str) -> None:
    assert worker.stdout is not None
    async for raw in worker.stdout:
        line = raw.decode().rstrip()
        print(f"   worker {worker.pid} | {line}")
        if line.startswith(until):
            return
    raise SystemExit(f"The worker stopped before it logged {until}.")


async def serve(store: str) -> None:
    """A worker that prints the lifecycle log, until its parent says stop or goes away."""
    structlog.configure(
        processors=[
            lambda _logger, _level, fields: {
                key: fields[key]
                for key in ("event", "run_id", "step", "token_hash")
                if key in fields
            },
            structlog.dev.ConsoleRenderer(colors=False, pad_event_to=15, sort_keys=False),
        ]
    )
    async with tarry.Worker(wf, store):
        await asyncio.to_thread(sys.stdin.readline)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]) if sys.argv[1:] else main())
