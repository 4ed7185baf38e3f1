"""What becomes of a payload: it is durable, logged once, and delivered in order."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from ulid import ULID

import tarry
from tarry.model.commands import DisposeHook
from tarry.store.rules.flush import Flush
from tarry.store.rules.prune import Prune
from tarry.store.rules.releasing import Release
from tests.hooks.support import (
    Note,
    Tap,
    carries,
    is_final,
    is_flush,
    life,
    received,
    started,
    texts,
)
from tests.support.waiting import result, types, until_logged


async def test_a_payload_sent_with_no_worker_up_wakes_the_run(worker, store, collect):
    async with worker():
        run = await started(collect, "a")
    async with tarry.connect(store):
        hook = await Note("kept").resume("a", "id")
        assert await life(run) == ["created a"]
    async with worker():
        assert await result(run) == ["kept"]
        (event,) = await received(run)
    assert (event.token, event.resume_id, event.hook_id) == ("a", "id", hook.hook_id)
    assert (hook.token, hook.run_id) == ("a", run.run_id)


@pytest.mark.parametrize("during", [Flush, Release])
async def test_a_payload_that_lands_as_the_run_goes_to_rest_wakes_it(
    worker, store, collect, during
):
    async with worker(max_resident=0) as running, tarry.connect(store):
        tap = Tap(running)
        run = await started(collect, "a", 2)
        async with tap.catch(lambda request: type(request) is during, "hold") as write:
            await Note("first").resume("a")
            await write.reached.wait()
            await Note("second").resume("a")
        assert await result(run) == ["first", "second"]


async def test_a_payload_is_in_the_log_before_anything_follows_from_it(wf, worker):
    @wf.step
    async def look() -> list[str]:
        run = tarry.get_run(tarry.get_step_metadata().run_id)
        return [event.resume_id for event in await received(run)]

    @wf.workflow
    async def flow() -> list[str]:
        await Note.wait("a")
        return await look()

    async with worker():
        run = await tarry.start(flow)
        await Note().resume("a", "id", wait=20)
        assert await result(run) == ["id"]


async def test_wait_holds_a_resume_until_the_hook_is_there(worker, store, collect):
    async with worker():
        with pytest.raises(tarry.HookNotFoundError) as missing:
            await Note().resume("a", wait="10ms")
        assert (missing.value.token, missing.value.reason) == ("a", "unknown")
        async with tarry.connect(store):
            early = [asyncio.create_task(Note(text).resume("a", wait=20)) for text in "xyz"]
            run = await tarry.start(collect, "a", 3)
            assert {hook.run_id for hook in await asyncio.gather(*early)} == {run.run_id}
            assert await result(run) == ["x", "y", "z"]


async def test_a_workflows_wait_is_not_used_up_while_no_worker_is_up(
    wf, worker, collect, skip_time
):
    @wf.workflow
    async def sender() -> None:
        await tarry.sleep("1h")
        await Note("x").resume("a", wait="1h")

    async with worker():
        run = await tarry.start(sender)
        await until_logged(run, "wait_created")
    skip_time("1 day")
    async with worker():
        await until_logged(run, "resume_sent")
        receiver = await tarry.start(collect, "a")
        assert (await result(run), await result(receiver)) == (None, ["x"])


async def test_shortening_a_workflows_wait_does_not_diverge_a_run_that_waited_longer(
    wf, worker, collect
):
    def deploy(wait):
        app = tarry.Workflows()

        @app.workflow
        async def sender() -> str:
            await Note().resume("a", wait=wait)
            return (await Note.wait("go")).text

        return app, sender

    app, sender = deploy("1h")
    async with worker([wf, app]):
        run = await tarry.start(sender)
        await until_logged(run, "resume_sent", 2)
        await tarry.start(collect, "a")
        await until_logged(run, "hook_created")
    async with worker(deploy("1ms")[0]):
        await Note("done").resume("go")
        assert await result(run) == "done"


async def test_one_id_sent_every_way_at_once_arrives_once(worker, store, collect):
    async def send(message):
        async with tarry.connect(store):
            return await asyncio.gather(
                tarry.deliver(message.to_bytes()),
                Note("x").resume("a", "id"),
                tarry.deliver(message),
            )

    async with worker():
        run = await started(collect, "a", 4)
        message = await Note("x").message("a", "id")
        answers = await asyncio.gather(*(send(message) for _ in range(3)))
        assert len({hook.hook_id for hooks in answers for hook in hooks}) == 1
        for resume_id in ("another id", None, None):
            await Note("x").resume("a", resume_id)
        assert await result(run) == ["x"] * 4
        ids = [event.resume_id for event in await received(run)]
        assert (ids[:2], len(set(ids)), len(ids)) == (["id", "another id"], 4, 4)


async def test_a_repeated_id_must_be_a_true_repeat(wf, worker, collect):
    @wf.workflow
    async def flow() -> list[str]:
        a, b = Note.wait("a"), Note.wait("b")
        return texts([await a, await b])

    async with worker():
        run, other = await started(flow, hooks=2), await started(collect, "c")
        await Note("x").resume("a", "id")
        with pytest.raises(tarry.HookResumeConflictError, match="another payload"):
            await Note("y").resume("a", "id")
        with pytest.raises(tarry.HookResumeConflictError, match="another token"):
            await Note("x").resume("b", "id")
        await Note("another run's").resume("c", "id")
        await Note("z").resume("b")
        assert (await result(run), await result(other)) == (["x", "z"], ["another run's"])


async def test_a_true_repeat_changes_nothing_however_late(wf, worker, collect):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a") as hook:
            await hook
        await Note.wait("go")

    async def repeat():
        assert await Note("x").resume("a", "id") == first
        with pytest.raises(tarry.HookResumeConflictError):
            await Note("y").resume("a", "id")
        with pytest.raises(tarry.HookNotFoundError) as gone:
            await Note("x").resume(first, "new id")
        assert gone.value.reason == "ended"
        assert len([each for each in await received(run) if each.token == "a"]) == 1

    async with worker():
        run = await started(flow)
        first = await Note("x").resume("a", "id")
        await until_logged(run, "hook_disposed")
        await repeat()
        with pytest.raises(tarry.HookNotFoundError, match="has ended"):
            await Note("x").resume("a")
        await Note().resume("go")
        await result(run)
        await repeat()
        successor = await started(collect, "a")
        await repeat()
        await Note("the successor's").resume("a")
        assert await result(successor) == ["the successor's"]


async def test_an_id_is_free_again_once_its_run_is_pruned(worker, collect):
    async with worker() as running:
        first = await started(collect, "a")
        await Note("x").resume("a", "id")
        await result(first)
        assert await running.store.call(Prune([first.run_id], 2**62)) == [first.run_id]
        second = await started(collect, "a")
        await Note("y").resume("a", "id")
        assert await result(second) == ["y"]


async def test_a_payload_is_dated_when_it_was_made_and_time_never_goes_back(
    wf, worker, store, skip_time
):
    @wf.workflow
    async def flow() -> list[datetime]:
        hook, times = Note.wait("a"), [tarry.now()]
        for _ in range(4):
            await hook
            times.append(tarry.now())
        return times

    long_ago, far_ahead = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
    async with worker():
        run = await started(flow)
    async with tarry.connect(store):
        message = await Note().message("a")
        skip_time("1h")
        generated = await Note().message("a")
        await Note().resume("a", str(ULID.from_datetime(far_ahead)))
        await tarry.deliver(generated)
        await tarry.deliver(message.to_bytes())
        await Note().resume("a", str(ULID.from_datetime(long_ago)))
    skip_time("1h")
    async with worker():
        times = await result(run)
        dates = [event.at for event in await received(run)]
    assert dates[1:] == [
        *(ULID.from_str(each.resume_id).datetime for each in (generated, message)),
        long_ago,
    ]
    assert dates[1] <= dates[0] < dates[1] + timedelta(minutes=30)
    assert times[1:] == [dates[0]] * 4


async def test_payloads_that_come_while_the_body_is_busy_wait_in_order(wf, worker, busy):
    sent = [str(n) for n in range(300)]

    @wf.workflow
    async def flow() -> list[str]:
        hook = Note.wait("a")
        await busy.step()
        return [(await hook).text for _ in sent]

    async with worker():
        run = await tarry.start(flow)
        await busy.begun()
        await asyncio.gather(*(Note(text).resume("a") for text in sent))
        busy.finish()
        assert await result(run) == sent


async def test_tasks_that_share_a_hook_each_get_another_payload(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        hook = Note.wait("a")

        async def take():
            return await hook

        return texts(await asyncio.gather(take(), take(), take()))

    async with worker():
        run = await started(flow)
        await asyncio.gather(*(Note(text).resume("a") for text in "xyz"))
        assert await result(run) == ["x", "y", "z"]


async def test_an_await_that_is_cancelled_or_times_out_consumes_nothing(wf, worker):
    @wf.workflow
    async def flow() -> list[str]:
        hook = Note.wait("a")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(hook, 0.001)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await hook
        cancelled = asyncio.ensure_future(hook)
        await asyncio.sleep(0)
        cancelled.cancel()
        Note.wait("ready")
        return texts([await hook, await hook])

    async with worker():
        run = await started(flow, hooks=2)
        for text in "xy":
            await Note(text).resume("a")
        assert await result(run) == ["x", "y"]


@pytest.mark.parametrize("closed_by", ["disposal", "the end"])
async def test_a_payload_accepted_as_its_hook_closes_is_logged_first_and_warned_of(
    wf, worker, store, warned, closed_by
):
    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("a")
        await Note.wait("go")
        if closed_by == "disposal":
            hook.dispose()
            await tarry.sleep("1ms")

    async with worker() as running, tarry.connect(store):
        run = await started(flow, hooks=2)
        closing = carries(DisposeHook) if closed_by == "disposal" else is_final
        async with Tap(running).catch(closing, "hold") as write:
            await Note("buffered").resume("a")
            await Note().resume("go")
            await write.reached.wait()
            await Note("late").resume("a")
        await result(run)
        disposal = ["disposed a"] if closed_by == "disposal" else []
        payloads = ["received a", "received go", "received a"]
        assert (await life(run))[2:] == [*payloads, *disposal, "completed"]
    (warning,) = warned("payloads_not_taken")
    assert "count=2" in warning


async def test_terminating_a_run_logs_its_inbox(worker, store, collect, warned):
    async with worker():
        run = await started(collect, "a")
    async with tarry.connect(store):
        await Note().resume("a")
        await run.terminate()
        assert await life(run) == ["created a", "received a", "cancelled"]
    assert len(warned("payloads_not_taken")) == 1


async def test_senders_that_race_a_disposal_are_each_logged_or_refused(wf, worker, store, warned):
    @wf.workflow
    async def flow() -> None:
        async with Note.wait("a") as hook:
            for _ in range(5):
                await hook

    async def send_until_refused(name):
        accepted = []
        async with tarry.connect(store):
            with pytest.raises(tarry.HookNotFoundError):
                while True:
                    await Note().resume("a", resume_id := f"{name}{len(accepted)}")
                    accepted.append(resume_id)
        return accepted

    async with worker():
        run = await started(flow)
        senders = await asyncio.gather(*map(send_until_refused, "xy"))
        await result(run)
        logged = [event.resume_id for event in await received(run)]
        assert [[each for each in logged if each[0] == name] for name in "xy"] == senders
        assert (await life(run))[-2:] == ["disposed a", "completed"]
    assert len(warned("payloads_not_taken")) == (len(logged) > 5)


@pytest.fixture
def patient(wf):
    @wf.workflow
    async def patient(token: str) -> str:
        hook = Note.wait(token)
        for attempt in ("first", "second"):
            try:
                return f"{attempt} {(await asyncio.wait_for(hook, 3600)).text}"
            except TimeoutError:
                continue
        return "never"

    return patient


async def test_what_happened_with_no_worker_up_is_applied_in_order(
    worker, store, patient, skip_time
):
    async with worker():
        early, late, silent = [await started(patient, each) for each in ("early", "late", "silent")]
    async with tarry.connect(store):
        backdated = await Note("late").message("late")
        skip_time("59m")
        await Note("early").resume("early")
        skip_time("2m")
        await tarry.deliver(backdated)
    skip_time("3 days")
    async with worker():
        assert (await result(early), await result(late)) == ("first early", "second late")
        await until_logged(silent, "wait_created", 2)
        await Note("in time").resume("silent")
        assert await result(silent) == "second in time"


async def test_a_payload_beats_a_timer_that_falls_due_before_the_worker_hears_of_it(
    worker, store, patient, skip_time
):
    async with worker(lease="1 day") as running, tarry.connect(store):
        run = await started(patient, "a")
        async with Tap(running).catch(lambda request: True, "hold") as write:
            await Note("x").resume("a")
            await write.reached.wait()
            skip_time("2h")
        assert await result(run) == "first x"


async def test_a_cancelled_timer_wakes_nothing(wf, worker, collect, skip_time):
    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("a")
        await asyncio.wait_for(hook, 3600)
        await hook

    async with worker():
        run = await started(flow)
        await Note().resume("a")
        await until_logged(run, "hook_received")
    skip_time("2h")
    async with worker() as running:
        tap = Tap(running)
        await until_logged(
            await tarry.start(collect.with_options(delay="1ms"), "b"), "hook_created"
        )
        assert run.run_id not in running.supervisor.residents.by_id
        assert run.run_id not in [each.fence.run_id for each in filter(is_flush, tap.requests)]
        await Note().resume("a")
        await result(run)
        assert await types(run, "wait") == ["wait_created", "wait_cancelled"]
