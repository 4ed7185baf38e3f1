"""Hooks while the store fails, loses its answers, or hears from a worker that has been replaced."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest

import tarry
from tarry.actors.run import actor as run_actor
from tarry.model.commands import DisposeHook
from tarry.store import reading
from tarry.store.custody import Fence
from tarry.store.rules.flush import Flush, Flushed
from tarry.store.rules.leases import Reap
from tarry.store.rules.ownership import Take
from tarry.store.rules.releasing import Release
from tarry.store.rules.sending import Send
from tests.hooks.support import (
    FAULTS,
    Note,
    Tap,
    carries,
    is_final,
    is_flush,
    life,
    outcome,
    owner,
    received,
    started,
)
from tests.support.waiting import result, until, until_logged


@pytest.fixture
def worker(worker):
    """One that polls often, since a commit whose answer is lost rings no doorbell."""

    @asynccontextmanager
    async def polling():
        async with worker() as running:
            running.store.backend.doorbell.poll_seconds = 0.05
            running.supervisor.look_now()
            yield running

    return polling


@pytest.fixture
def chain(wf):
    @wf.workflow
    async def chain(token: str, shape: str) -> str:
        async def pause():
            if shape == "apart":
                await hook.get_conflict()
                await tarry.sleep(0.001)

        hook = Note.wait(token)
        await pause()
        hook.dispose()
        await pause()
        hook = Note.wait(token)
        if shape == "raises":
            raise KeyError("the body's own")
        return "the body's own" if shape == "returns" else (await hook).text

    return chain


def is_a_runs_write(request):
    return isinstance(request, Flush | Take | Release)


async def finish_chain(run, token, shape):
    """Drives a chain to its end, and checks that it reads as if nothing had gone wrong."""
    expected = [f"created {token}", f"disposed {token}", f"created {token}"]
    if shape in ("apart", "together"):
        await until_logged(run, "hook_created", 2)
        await Note("the body's own").resume(token)
        expected.append(f"received {token}")
    ended = await outcome(run)
    assert (ended.args[0] if shape == "raises" else ended) == "the body's own"
    assert await life(run) == [*expected, "failed" if shape == "raises" else "completed"]
    assert [event.seq for event in await run.events()] == list(range(len(await run.events())))
    assert await owner(token) == "ended"


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_at_any_write_of_a_chain_changes_nothing(worker, chain, fault):
    async with worker() as running:
        tap = Tap(running)
        for shape, least in {"apart": 4, "together": 2, "returns": 1, "raises": 1}.items():
            for write in itertools.count():
                catch, token = tap.catch(is_a_runs_write, fault, skip=write), f"{shape}{write}"
                await finish_chain(await tarry.start(chain, token, shape), token, shape)
                if catch.times:
                    break
                await catch.reached.wait()
            assert write >= least


@pytest.mark.parametrize("fault", FAULTS)
async def test_another_worker_finishes_a_chain_after_a_fault_at_any_write(worker, chain, fault):
    for shape, flushes in {"apart": 3, "together": 1, "returns": 1}.items():
        for write in range(flushes):
            token = f"{shape}{write}"
            async with worker() as crashing:
                catch = Tap(crashing).catch(is_flush, fault, skip=write, times=1000)
                run = await tarry.start(chain, token, shape)
                await catch.reached.wait()
                await crashing.supervisor.abort()
            async with worker():
                await finish_chain(run, token, shape)


async def test_a_failing_flush_backs_off_and_never_fails_the_run(worker, chain, monkeypatch):
    pauses, pause_after = [], run_actor.pause_after
    monkeypatch.setattr(run_actor, "pause_after", lambda n: pauses.append(pause_after(n)) or 0)
    async with worker() as running:
        Tap(running).catch(is_flush, "refuse", times=12)
        await finish_chain(await tarry.start(chain, "a", "together"), "a", "together")
    assert len(pauses) >= 12
    assert 0 < pauses[0] < pauses[1] < pauses[2] < pauses[11] <= 1


async def test_a_failed_final_drain_is_logged_and_still_logs_the_inbox(wf, worker, store, warned):
    @wf.workflow
    async def flow() -> str:
        async with Note.wait("a", retain="1h") as hook:
            return (await hook).text

    async with worker() as running, tarry.connect(store):
        run = await started(flow)
        async with Tap(running).catch(is_final, "refuse", times=1000) as drain:
            await Note("first").resume("a")
            await drain.reached.wait()
            await Note("late").resume("a")
        assert await result(run) == "first"
        assert await life(run) == ["created a", *["received a"] * 2, "disposed a", "completed"]
        assert (await started(flow)).run_id == await owner("a")
    assert "an injected fault" in warned("store_error")[0]


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_retry_does_not_take_back_a_token_that_it_has_freed(wf, worker, collect, fault):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a") as hook:
            await hook
        await Note.wait("go")

    async with worker() as crashing:
        run = await started(flow)
        catch = Tap(crashing).catch(carries(DisposeHook), fault, times=1000)
        await Note().resume("a")
        await catch.reached.wait()
        await crashing.supervisor.abort()
    async with worker():
        await until_logged(run, "hook_disposed")
        successor = await started(collect, "a")
    async with worker():
        await Note().resume("go")
        await result(run)
        assert (await life(run))[:4] == ["created a", "received a", "disposed a", "created go"]
        assert await owner("a") == successor.run_id


@pytest.mark.parametrize("successor_in", ["the same run", "another run"])
@pytest.mark.parametrize("held_write", [0, 1], ids=["create", "dispose"])
async def test_stale_worker_neither_revives_a_hook_nor_frees_its_successor(
    wf, worker, collect, successor_in, held_write
):
    @wf.workflow
    async def flow() -> list[str]:
        async with Note.wait("a") as hook:
            await hook.get_conflict()
        return [(await Note.wait("a" if successor_in == "the same run" else "b")).text]

    async with worker() as stale, Tap(stale).catch(is_flush, "hold", skip=held_write) as write:
        run = await tarry.start(flow)
        await write.reached.wait()
        async with worker() as fresh:
            await fresh.store.call(Reap(stale.store.id))
            await until_logged(run, "hook_created", 2)
            successor = run
            if successor_in == "another run":
                successor = await tarry.start(collect.with_options(delay="1ms"), "a")
                await until_logged(successor, "hook_created")
            before = await life(run), await tarry.get_hook_by_token("a")
            write.release()
            await until(lambda: run.run_id not in stale.supervisor.residents.by_id)
            assert (await life(run), await tarry.get_hook_by_token("a")) == before
            await Note("x").resume("a")
            assert await result(successor) == ["x"]


async def test_a_disposal_frees_only_its_own_hooks_claim(wf, worker, store, collect):
    @wf.workflow
    async def flow() -> None:
        Note.wait("a").dispose()
        await tarry.sleep("1h")

    async with worker():
        run = await started(flow)
        successor = await started(collect, "a")
    async with tarry.connect(store) as client:
        (old,) = await until_logged(run, "hook_created")
        fence = Fence.of(await reading.run(client.store, run.run_id))
        again = [DisposeHook(old.hook_id, "a", 0, None)]
        answer = await client.store.call(Flush(fence=fence, commands=again, taken_upto=0))
        assert isinstance(answer, Flushed)
        assert await owner("a") == successor.run_id


def is_send(request):
    return isinstance(request, Send)


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_resume_whose_write_fails_arrives_once(worker, store, collect, fault):
    async with worker(), tarry.connect(store) as sender:
        run, tap = await started(collect, "a", 3), Tap(sender)
        for text, resume_id in [("generated id", None), ("own id", "id"), ("last", None)]:
            catch = tap.catch(is_send, fault, times=2)
            assert (await Note(text).resume("a", resume_id)).run_id == run.run_id
            assert catch.times == 0
        assert await result(run) == ["generated id", "own id", "last"]
        assert len(await received(run)) == 3


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_sender_that_dies_mid_write_blocks_no_retry(worker, store, collect, fault):
    async with worker():
        run = await started(collect, "a", 2)
        async with tarry.connect(store) as dying:
            catch = Tap(dying).catch(is_send, fault, times=1000)
            sending = asyncio.create_task(Note("once").resume("a", "id"))
            await catch.reached.wait()
            sending.cancel()
        await Note("once").resume("a", "id")
        await Note("next").resume("a")
        assert await result(run) == ["once", "next"]


@pytest.mark.parametrize("fault", FAULTS)
async def test_payloads_keep_their_order_through_a_failed_commit(worker, collect, fault):
    sent = [str(n) for n in range(20)]
    async with worker() as running:
        run = await started(collect, "a", len(sent))
        Tap(running).catch(is_send, fault)
        await asyncio.gather(*(Note(text).resume("a") for text in sent))
        assert await result(run) == sent


async def test_a_post_whose_answer_is_lost_starts_one_run(wf, worker, store):
    @wf.workflow
    async def never_claims() -> None: ...

    async with worker(), tarry.connect(store) as sender:
        tap = Tap(sender)
        lost = tap.catch(is_send, "lose the answer")
        posting = asyncio.create_task(Note().post("a", start=never_claims.bind()))
        await lost.reached.wait()
        async with tap.catch(is_send, "hold"):
            (info,) = [info async for info in tarry.list_runs()]
            await result(tarry.get_run(info.run_id))
        await posting
        assert len([info async for info in tarry.list_runs()]) == 1
