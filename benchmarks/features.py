"""Times each public call at a usual size and at ten times that, to show that its cost is level.

python benchmarks/features.py [--store POSTGRES_URL] [NAME ...]
"""

import argparse
import asyncio
import logging
import sys
import tempfile
import time
import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import feature_flows as flows
import uvloop
from feature_flows import Note

import tarry

sys.path.insert(0, str(Path(__file__).parent / "engines"))
from harness import Setup, check, each
from tarry_peer import fresh_store

CASES = {}


def case(size):
    """Registers a case. It gets n and the store's URL, and may return the seconds that count."""

    def register(function):
        CASES[function.__name__.replace("_", " ")] = size, function
        return function

    return register


@asynccontextmanager
async def empty_store(postgres):
    with tempfile.TemporaryDirectory() as folder:
        async with fresh_store(Setup(Path(folder), postgres, {})) as store:
            yield store


async def finish(flow, *args):
    return await (await tarry.start(flow, *args)).return_value()


async def listening(n):
    token = uuid.uuid4().hex
    run = await tarry.start(flows.listener, token, n)
    await tarry.get_hook_by_token(token, wait=30)
    return token, run


def of_one_run(name, size, flow, arguments):
    async def run(n, store):
        check(await finish(flow, *arguments(n)), n)

    CASES[name] = size, run


of_one_run("steps in a row", 1000, flows.in_a_row, lambda n: [n])
of_one_run("sync steps in a row", 500, flows.in_a_row, lambda n: [n, True])
of_one_run("steps at once", 10_000, flows.at_once, lambda n: [n, "plain"])
of_one_run("sync steps at once", 1000, flows.at_once, lambda n: [n, "blocking"])
of_one_run("limited steps at once", 1000, flows.at_once, lambda n: [n, "limited"])
of_one_run("children at once", 1000, flows.children, lambda n: [n])
of_one_run("depth of a child tree", 200, flows.child_tree, lambda n: [n])
of_one_run("timers in one run", 2000, flows.many_timers, lambda n: [n])
of_one_run("hooks in a same-token chain", 1000, flows.token_chain, lambda n: [f"chain{n}", n])
of_one_run("continue_as_new", 200, flows.generations, lambda n: [n])
of_one_run("set_attributes", 300, flows.labelling, lambda n: [n])


def of_sending(name, send):
    async def run(n, store):
        token, run = await listening(n)
        for _ in range(n):
            await send(token)
        check(await run.return_value(), n)

    CASES[name] = 500, run


async def carried(token):
    await tarry.deliver((await Note(1).message(token)).to_bytes())


async def asked(token):
    check(await Note(1).ask(token), 1)


of_sending("resume", lambda token: Note(1).resume(token))
of_sending("resume with an id", lambda token: Note(1).resume(token, uuid.uuid4().hex))
of_sending("post to a live hook", lambda token: Note(1).post(token))
of_sending("message and deliver", carried)
of_sending("ask", asked)


@case(1000)
async def post_ahead_of_the_hook(n, store):
    await each(n, lambda _: Note(1).post(f"early{n}"))
    check(await finish(flows.listener, f"early{n}", n), n)


@case(1000)
async def live_hooks_in_one_run(n, store):
    run = await tarry.start(flows.many_hooks, f"many{n}", n)
    await each(n, lambda i: Note(1).resume(f"many{n}:{i}", wait=60))
    check(await run.return_value(), n)


@case(10_000)
async def stream_chunks(n, store):
    run = await tarry.start(flows.streaming, n)
    check([index async for index, _ in run.readable()], list(range(n)))


@case(5)
async def MiB_of_one_value(n, store):
    check(await finish(flows.big_value, bytes(n * 2**20)), n * 2**20)


@case(300)
async def resume_by_the_sync_client(n, store):
    token, run = await listening(n)

    def send():
        with tarry.connect_sync(store) as client:
            for _ in range(n):
                client.call(Note(1).resume(token))

    await asyncio.to_thread(send)
    check(await run.return_value(), n)


@case(500)
async def start_by_another_client(n, store):
    async def one(_):
        check(await finish(flows.in_a_row, 1), 1)

    async with tarry.connect(store):
        await each(n, one)


@case(500)
async def keyed_start(n, store):
    await each(n, lambda i: finish(flows.in_a_row.with_options(key=f"{n}:{i}"), 1))


def of_parked_runs(name, act):
    async def run(n, store):
        runs, prefix = {}, uuid.uuid4().hex

        async def park(i):
            runs[i] = await tarry.start(flows.park, f"{prefix}:{i}")
            await tarry.get_hook_by_token(f"{prefix}:{i}", wait=60)

        await each(n, park)
        began = time.perf_counter()
        await each(n, lambda i: act(runs[i], f"{prefix}:{i}"))
        return time.perf_counter() - began

    CASES[name] = 300, run


async def stopped(run, stop):
    await stop()
    with suppress(tarry.RunCancelledError):
        await run.return_value()
    check(await run.status(), "cancelled")


of_parked_runs("status", lambda run, _: run.status())
of_parked_runs("events", lambda run, _: run.events())
of_parked_runs("get_hook_by_token", lambda _, token: tarry.get_hook_by_token(token))
of_parked_runs("cancel", lambda run, _: stopped(run, run.cancel))
of_parked_runs("terminate", lambda run, _: stopped(run, run.terminate))


@case(200)
async def fail_and_retry(n, store):
    async def one(_):
        run = await tarry.start(flows.broken)
        with suppress(tarry.WorkflowRunFailedError):
            await run.return_value()
        await run.retry()

    await each(n, one)


async def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--store", help="URL of a PostgreSQL server; SQLite if left out")
    parser.add_argument("names", nargs="*", help="only the cases whose name holds one of these")
    arguments = parser.parse_args()
    logging.disable()
    print("| | n | µs each at n | µs each at 10 n |\n|---|--:|--:|--:|")
    for name, (size, run) in CASES.items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        costs = []
        async with empty_store(arguments.store) as store, tarry.Worker(flows.wf, store):
            for n in (max(size // 100, 1), size, 10 * size):  # the first warms up
                began = time.perf_counter()
                seconds = await run(n, store) or time.perf_counter() - began
                costs.append(f"{seconds / n * 1e6:,.0f}")
        print(f"| {name} | {size:,} | {costs[1]} | {costs[2]} |", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
