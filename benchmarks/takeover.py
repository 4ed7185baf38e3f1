"""How long a run waits for a second `tarry worker` after its own is signalled.

python benchmarks/takeover.py STORE
"""

import asyncio
import random
import signal
import statistics
import sys
import time
import uuid
from pathlib import Path

import soak_load

import tarry

APP = f"{Path(__file__).with_name('soak_load.py')}:wf"
ROUNDS = 5


async def start_worker(store):
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tarry", "worker", APP, "--store", store),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    await until_logged(worker, "worker_started")
    return worker


async def until_logged(worker, event):
    async for line in worker.stdout:
        if event in line.decode():
            return
    raise SystemExit(f"The worker ended without logging {event}.")


async def take_over(store, owner, how):
    """The seconds from the signal to the run's result, and the worker that is left."""
    token = uuid.uuid4().hex
    run = await tarry.start(soak_load.approval, token)
    await tarry.get_hook_by_token(token, wait=30)
    heir = await start_worker(store)
    await asyncio.sleep(random.uniform(0, 2.5))  # to anywhere between two renewals of the lease
    began = time.monotonic()
    owner.send_signal(how)
    if how == signal.SIGTERM:
        await until_logged(owner, "worker_stopped")  # or it might finish the run itself
    await soak_load.Note(21).resume(token)
    soak_load.expect("result", await run.return_value(), 42)
    seconds = time.monotonic() - began
    await owner.wait()
    return seconds, heir


async def main(store):
    async with tarry.connect(store):
        worker = await start_worker(store)
        for how in (signal.SIGTERM, signal.SIGKILL):
            times = []
            for _ in range(ROUNDS):
                seconds, worker = await take_over(store, worker, how)
                times.append(seconds)
            print(f"{how.name}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
        worker.terminate()
        await worker.wait()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
