"""Payloads that come before their hook, and runs that a payload starts."""

import asyncio

import pytest

import tarry
from tarry.store.rules.prune import Prune
from tests.hooks.support import Note, life, outcome, received, started, texts
from tests.support.waiting import result, until, until_logged


async def run_ids():
    return [info.run_id async for info in tarry.list_runs()]


async def test_early_payloads_wait_in_order_for_the_next_hook_only(worker, store, collect):
    async with tarry.connect(store):
        assert [await Note(text).post("a") for text in "wxy"] == [None] * 3
        with pytest.raises(tarry.HookNotFoundError, match="No hook"):
            await Note().resume("a")
    async with worker():
        first = await started(collect, "a", 4)
        assert (await Note("z").post("a")).run_id == first.run_id
        assert await result(first) == ["w", "x", "y", "z"]
        assert await Note("next").post("a") is None
        assert await result(await tarry.start(collect, "a")) == ["next"]


async def test_a_repeated_post_arrives_once_held_delivered_or_long_done(worker, collect):
    async def repeat():
        with pytest.raises(tarry.HookResumeConflictError):
            await Note("other").post("a", "id")
        run = await Note("x").post("a", "id")
        return run and run.run_id

    async with worker():
        await Note("x").post("a", "id")
        assert await repeat() is None
        first = await started(collect, "a", 2)
        assert await repeat() == (await Note("x").resume("a", "id")).run_id == first.run_id
        await Note("y").post("a")
        assert await result(first) == ["x", "y"]
        assert await repeat() == first.run_id
        assert (await Note("x").post("a", "id", start=collect.bind("a"))).run_id == first.run_id
        assert await run_ids() == [first.run_id]


async def test_an_expired_payload_is_warned_of_and_never_delivered(
    worker, store, collect, warned, skip_time
):
    async with tarry.connect(store):
        for text, ttl in [("gone", "1h"), ("kept", "3h"), ("gone too", "1h")]:
            await Note(text).post("private-token", text, ttl=ttl)
    skip_time("2h")
    async with worker():
        await until(lambda: len(warned("posted_payload_expired")) == 2)
        await Note("again").post("private-token", "gone")
        assert await result(await tarry.start(collect, "private-token", 2)) == ["kept", "again"]
    assert len(lines := warned("posted_payload_expired")) == 2
    assert "private-token" not in "".join(lines)


async def test_a_claim_passes_over_what_has_expired_and_the_default_is_a_week(
    worker, collect, warned, skip_time
):
    async with worker(lease="30 days"):
        await Note("old").post("a")
        skip_time("2h")
        await Note("new").post("a")
        skip_time("6d23h")
        run = await tarry.start(collect, "a")
        assert await result(run) == ["new"]
        assert len(await received(run)) == 1
    assert len(warned("posted_payload_expired")) == 1


async def test_concurrent_posts_start_one_run(worker, store, collect):
    async def post(sender):
        async with tarry.connect(store):
            posts = [Note(f"{sender}{n}").post("a", start=collect.bind("a", 12)) for n in range(4)]
            return await asyncio.gather(*posts)

    async with worker():
        runs = [run for runs in await asyncio.gather(*map(post, "xyz")) for run in runs]
        by_sender = sorted(await result(runs[0]), key=lambda text: text[0])
        assert [run.run_id for run in runs] == await run_ids() * 12
        assert by_sender == [f"{sender}{n}" for sender in "xyz" for n in range(4)]


async def test_the_token_is_reserved_until_the_started_run_claims_it(wf, worker, collect, busy):
    @wf.workflow
    async def slow() -> list[str]:
        await busy.step()
        hook = Note.wait("a")
        return texts([await hook for _ in range(3)])

    async with worker():
        await Note("x").post("a")
        run = await Note("y").post("a", start=slow.bind())
        assert (await Note("z").post("a")).run_id == run.run_id
        conflict = await outcome(await tarry.start(collect, "a"))
        assert conflict.conflicting_run_id == run.run_id
        busy.finish()
        assert await result(run) == ["x", "y", "z"]


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_a_run_that_never_claims_gives_up_the_token_and_loses_nothing(
    wf, worker, collect, ending
):
    @wf.workflow
    async def forgetful() -> None: ...

    async with worker():
        flow = forgetful.with_options(delay="1h") if ending == "cancelled" else forgetful
        first = await Note("x").post("a", start=flow.bind())
        if ending == "cancelled":
            await first.cancel()
        await until_logged(first, f"run_{ending}")
        assert await result(await Note("y").post("a", start=collect.bind("a", 2))) == ["x", "y"]


async def test_runs_that_keep_closing_handle_each_post_once(wf, worker, store):
    @wf.workflow
    async def batch() -> list[str]:
        hook = Note.wait("a")
        return texts([await hook, *await hook.close()])

    async def post(sender):
        async with tarry.connect(store):
            return [await Note(f"{sender}{n}").post("a", start=batch.bind()) for n in range(8)]

    async with worker():
        owners = await asyncio.gather(*map(post, "xy"))
        handled = {run.run_id: await result(run) for runs in owners for run in runs}
        assert sorted(await run_ids()) == sorted(handled)
    assert sum(map(len, handled.values())) == 16
    for sender, runs in zip("xy", owners, strict=True):
        assert all(f"{sender}{n}" in handled[run.run_id] for n, run in enumerate(runs))


async def test_a_workflow_posts_exactly_once(wf, worker, collect):
    @wf.workflow
    async def sender() -> list[str]:
        await Note("x").post("a")
        run = await Note("y").post("a", start=collect.bind("a", 3))
        await tarry.sleep("1ms")
        await Note("z").post("a")
        return await run.return_value()

    async with worker():
        assert await result(await tarry.start(sender)) == ["x", "y", "z"]
        assert len(await run_ids()) == 2


async def test_a_run_that_a_workflows_post_started_outlives_the_senders_cancel(wf, worker, collect):
    @wf.workflow
    async def sender() -> None:
        await Note("x").post("a", start=collect.bind("a", 2))
        await Note.wait("never")

    async with worker():
        run = await started(sender)
        await run.cancel()
        await until_logged(run, "run_cancelled")
        shared = await Note("y").resume("a", wait=20)
        assert await result(tarry.get_run(shared.run_id)) == ["x", "y"]


async def test_one_id_held_for_two_tokens_reaches_both_and_is_freed_with_the_run(wf, worker):
    @wf.workflow
    async def both() -> list[str]:
        a, b = Note.wait("a"), Note.wait("b")
        return texts([await a, await b])

    async with worker() as running:
        for round_ in "12":
            for token in "ab":
                assert await Note(token + round_).post(token, "id") is None
            run = await tarry.start(both)
            assert await result(run) == [f"a{round_}", f"b{round_}"]
            assert await running.store.call(Prune([run.run_id], 2**62)) == [run.run_id]


async def test_a_bad_post_writes_nothing(worker, collect):
    async with worker():
        for arguments, cause in [({"ttl": "soon"}, "soon"), ({"start": collect}, "bind")]:
            with pytest.raises(tarry.UsageError, match=cause):
                await Note("bad").post("a", **arguments)
        with pytest.raises(tarry.TypeValidationError):
            await Note("bad").post("a", start=collect.bind("a", "many"))
        run = await Note("good").post("a", start=collect.bind("a"))
        assert await result(run) == ["good"]
        assert await life(run) == ["created a", "received a", "disposed a", "completed"]
