"""A worker or a sender that is killed or paused at an exact point of a write."""

import asyncio
import random
import signal

import pytest

import tarry
from tarry.store.rules.flush import Flush
from tarry.store.rules.sending import Send
from tests.processes import app
from tests.processes.app import Note
from tests.processes.cluster import SHORT_LEASE, Trap
from tests.support.waiting import result, types, until_logged

LIFECYCLE = ["hook_created", "hook_received", "hook_disposed"]


@pytest.mark.parametrize("moment", ["during", "after"])
@pytest.mark.parametrize("flush", [1, 2, 3])
async def test_hook_chain_is_written_once_wherever_its_worker_dies(cluster, flush, moment):
    doomed = await cluster.victim(trap=Trap(Flush, flush, moment))
    await Note("a").post("chain")
    run = await tarry.start(app.hold, "chain", 2)
    if flush == 3:  # the first two create, and then dispose and create
        await until_logged(run, "hook_created", 2)
        await Note("b").resume("chain", resume_id="b")
    assert await doomed.exit_code() == -signal.SIGKILL
    await cluster.worker()
    await until_logged(run, "hook_created", 2)
    await Note("b").resume("chain", resume_id="b")
    assert await result(run) == ["a", "b"]
    assert await types(run, "hook") == 2 * LIFECYCLE


async def test_two_workers_that_start_from_the_same_log_write_it_once(cluster):
    stale = await cluster.worker(lease=SHORT_LEASE, trap=Trap(Flush, 1, "before", signal.SIGSTOP))
    run = await tarry.start(app.hold, "token")
    await stale.until_stopped()
    current = await cluster.worker()
    await Note(1).resume("token", wait=20)
    assert await result(run) == [1]
    before = await run.events()

    stale.go_on()  # its claim of the token is on its way to the store
    await stale.until_warned("lease_lost")
    assert await run.events() == before
    with pytest.raises(tarry.HookNotFoundError):
        await tarry.get_hook_by_token("token")

    current.terminate()
    await current.exit_code()
    assert await result(await tarry.start(app.where)) == stale.pid


@pytest.mark.parametrize("successor_in", ["the same run", "another run"])
async def test_paused_worker_cannot_free_its_tokens_successor(cluster, successor_in):
    stale = await cluster.worker(lease=SHORT_LEASE, trap=Trap(Flush, 2, "before", signal.SIGSTOP))
    run = await tarry.start(app.hold, "token", 2 if successor_in == "the same run" else 1)
    first = await Note("a").resume("token", wait=20)
    await stale.until_stopped()  # just ahead of disposing
    current = await cluster.worker()
    await until_logged(run, "hook_disposed")
    heir = run
    if successor_in == "another run":
        await result(run)
        heir = await tarry.start(app.hold, "token")
    successor = await tarry.get_hook_by_token("token", wait=20)
    assert successor.hook_id != first.hook_id
    before = await run.events()

    stale.go_on()
    await stale.until_warned("lease_lost")
    assert await tarry.get_hook_by_token("token") == successor
    assert await run.events() == before
    await Note("b").resume("token")
    assert (await result(heir))[-1] == "b"
    assert {entry["pid"] for entry in app.recorded("quick")} == {current.pid}


@pytest.mark.parametrize("moment", ["before", "during", "after"])
async def test_killed_sender_leaves_nothing_that_blocks_its_retry(cluster, moment):
    async with tarry.Worker(app.wf, cluster.store):
        run = await tarry.start(app.collect, "inbox")
        await tarry.get_hook_by_token("inbox", wait=20)
        sender = cluster.client(Note(1).resume, "inbox", "id", trap=Trap(Send, 1, moment))
        assert await sender.exit_code() == -signal.SIGKILL
        await Note(2).resume("inbox")
        await Note(1).resume("inbox", "id")
        await Note("end").resume("inbox")
        assert await result(run) == ([1, 2] if moment == "after" else [2, 1])


async def resume_and_die(token):
    await Note("kept").resume(token)
    signal.raise_signal(signal.SIGKILL)


async def test_acknowledged_payload_outlives_its_sender_and_its_worker(cluster):
    worker = await cluster.victim()
    run = await tarry.start(app.hold, "token")
    await tarry.get_hook_by_token("token", wait=20)
    await worker.kill()
    assert await cluster.client(resume_and_die, "token").exit_code() == -signal.SIGKILL
    await cluster.worker()
    assert await result(run) == ["kept"]


async def send_all(messages, seed):
    chance = random.Random(seed)
    app.record("ready")
    await app.until_open()
    for number in chance.sample(range(len(messages)), len(messages)):
        if chance.random() < 0.5:
            await tarry.deliver(messages[number])
        else:
            await Note(number).resume("inbox", resume_id=f"id-{number}")


async def test_one_id_from_many_processes_is_received_once(cluster):
    await cluster.worker()
    run = await tarry.start(app.collect, "inbox")
    hook = await tarry.get_hook_by_token("inbox", wait=20)
    messages = [(await Note(n).message(hook, resume_id=f"id-{n}")).to_bytes() for n in range(25)]
    senders = [cluster.client(send_all, messages, seed // 2) for seed in range(4)]
    await app.until_recorded("ready", 4)
    app.open_gate()
    await asyncio.gather(*(sender.answer() for sender in senders))
    await Note("end").resume("inbox")
    assert sorted(await result(run)) == list(range(25))
    assert len(await types(run, "hook_received")) == 26
