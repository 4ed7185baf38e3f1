"""Steady load while workers are killed."""

import asyncio
import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import tarry
from tarry.store.rules.flush import Flush
from tests.processes import app
from tests.processes.app import Note
from tests.processes.cluster import Trap
from tests.support.waiting import result, until

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_kill_storm_loses_nothing_and_repeats_nothing(store):
    storm = subprocess.run(
        [sys.executable, SOAK, store, "--kills", "12"], capture_output=True, text=True, timeout=110
    )
    assert storm.returncode == 0, storm.stdout + storm.stderr
    assert "12 kills" in storm.stdout
    assert " 0 faults" in storm.stdout


SLACK = 5000  # microseconds, as each process reads the server's clock for itself


async def kill_workers_as_they_write(cluster, flushes):
    """Each worker dies in the middle, or at the end, of its nth flush."""
    for count, moment in zip(flushes, itertools.cycle(["during", "after"]), strict=False):
        await (await cluster.victim(trap=Trap(Flush, count, moment))).exit_code()


async def send_without_pause(token, count):
    for value in [*range(count), "end"]:
        await Note(value).resume(token, wait=20 if value == 0 else None)


async def test_payloads_cross_a_hundred_continuations_and_kills_in_order(cluster):
    run = await tarry.start(app.collect_across_logs, "inbox", [], 1)
    sender = cluster.client(send_without_pause, "inbox", 300)
    await kill_workers_as_they_write(cluster, [10, 15, 20, 25])
    await cluster.worker()
    await sender.answer()
    assert await result(run, 60) == (list(range(300)), 101)


async def post_until_told(process, senders):
    async def post(sender):
        sent = []
        while not (app.folder / "gate").exists() or not sent:
            value = f"{process}.{sender}.{len(sent)}"
            owner = await Note(value).post("shared", start=app.take_a_few.bind("shared"))
            sent.append((value, owner.run_id))
            await asyncio.sleep(0.05 + sender / 100)
        return sent

    return list(itertools.chain(*await asyncio.gather(*map(post, range(senders)))))


async def test_fifty_senders_start_one_owner_at_a_time_and_each_payload_is_handled_once(cluster):
    senders = [cluster.client(post_until_told, process, 10) for process in range(5)]
    await asyncio.gather(*(kill_workers_as_they_write(cluster, [3, 7, 5]) for _ in range(2)))
    app.open_gate()
    await cluster.worker()
    sent = dict(itertools.chain(*[await sender.answer() for sender in senders]))

    runs = [tarry.get_run(info.run_id) async for info in tarry.list_runs()]
    handled = [(value, run.run_id) for run in runs for value in await result(run)]
    assert len(runs) > 3
    assert sorted(handled) == sorted(sent.items())
    lifetimes = []
    for run in runs:
        events = {event.type: event for event in await run.events()}
        assert "hook_conflict" not in events
        lifetimes.append((events["run_created"].at, events["hook_disposed"].at))
    # Each process reads the server's clock for itself, so the order is judged on SQLite alone.
    if cluster.store.startswith("sqlite"):
        for (_, freed), (reserved, _) in itertools.pairwise(sorted(lifetimes)):
            assert freed <= reserved


async def test_four_workers_never_exceed_a_limit_of_three(cluster):
    await asyncio.gather(*(cluster.worker() for _ in range(4)))
    runs = [await tarry.start(app.crowd, 3) for _ in range(8)]
    await app.until_recorded("entered", 3)
    app.open_gate()
    await asyncio.gather(*map(result, runs))
    while len({entry["pid"] for entry in app.recorded("entered")}) < 4:
        runs = await asyncio.gather(*(tarry.start(app.crowd, 2) for _ in range(4)))
        await asyncio.gather(*map(result, runs))
    changes = [1 if each["what"] == "entered" else -1 for each in app.recorded("entered", "left")]
    assert max(itertools.accumulate(changes)) == 3


async def test_limits_hold_for_each_tenant_across_four_workers_that_are_killed(cluster):
    workers = await asyncio.gather(*(cluster.victim() for _ in range(4)))
    runs = await asyncio.gather(*(tarry.start(app.tenants_job, each) for each in "abc" * 20))
    for place in range(6):
        await app.until_recorded("entered", 30 * (place + 1))
        await workers[place].kill()
        workers.append(await cluster.victim())
    await asyncio.gather(*(result(run, 60) for run in runs))
    for tenant in "abc":
        entries = [each for each in app.recorded("entered", "left") if each["tenant"] == tenant]
        last_of = {each["pid"]: place for place, each in enumerate(entries)}
        inside, peak = Counter(), 0
        for place, each in enumerate(entries):
            inside[each["pid"]] += 1 if each["what"] == "entered" else -1
            peak = max(peak, sum(n for pid, n in inside.items() if last_of[pid] >= place))
        assert peak == 2
        assert sum(each["what"] == "entered" for each in entries) <= 80
    spans = []
    for run in runs[::3]:
        times = {event.type: event.time for event in await run.events()}
        spans += (times["run_started"] + SLACK, 1), (times["run_completed"] - SLACK, -1)
    assert max(itertools.accumulate(change for _, change in sorted(spans))) == 2


async def test_killed_workers_permits_come_back(cluster):
    holder = await cluster.victim()
    run = await tarry.start(app.crowd, 3)
    await app.until_recorded("entered", 3)
    await holder.kill()
    heir = await cluster.worker()
    await until(lambda: sum(entry["pid"] == heir.pid for entry in app.recorded("entered")) == 3)
    app.open_gate()
    await result(run)
