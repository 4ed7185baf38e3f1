import asyncio
from functools import partial

import pytest

import tarry
from tarry.model.clock import SECOND
from tarry.model.events import decode_events
from tarry.store.rules.retry import Retry
from tarry.testing.virtual_clock import VirtualClock
from tests.support.composing import Latch, Note, cancellation, disturb, failure, listed, on_clock
from tests.support.waiting import result, types, until_logged


class Service:
    """A step that fails for whatever is named in `broken`."""

    def __init__(self, wf):
        self.broken, self.calls, self.ids, self.latch = {"ship"}, [], [], Latch()

        @wf.step(max_retries=1, backoff=0)
        async def do(what: str, held: bool = False) -> str:
            self.calls.append(what)
            self.ids.append((what, tarry.get_step_metadata().step_id))
            if held:
                await self.latch.hold()
            if what in self.broken:
                raise OSError(what)
            return what

        self.do = do

    async def mend(self, run, **options):
        self.broken.clear()
        await run.retry(**options)


@pytest.fixture
def service(wf):
    return Service(wf)


@pytest.fixture
def do(service):
    return service.do


@pytest.fixture
def order(wf, do):
    @wf.workflow
    async def order() -> list[str]:
        return [await do("charge"), await do("ship"), await do("mail")]

    return order


async def failed_run(flow, *args):
    run = await tarry.start(flow, *args)
    await failure(run)
    return run


async def test_a_run_goes_on_from_its_failure_and_the_old_log_is_kept(worker, service, order):
    async with worker() as one:
        run = await failed_run(order)
        old = await run.events()
        await service.mend(run)
        assert await result(run) == ["charge", "ship", "mail"]
        assert "run_failed" not in await types(run)
        assert [(info.run_id, info.status) for info in await listed()] == [
            (run.run_id, "completed")
        ]
        rows = await one.store.read(
            "log_page", run_id=run.run_id, log=0, after=0, upto=1000, limit=1000, bytes=10**6
        )
    assert [event for *_, row in rows for event in decode_events(row)] == old
    assert service.calls == ["charge", "ship", "ship", "ship", "mail"]
    assert len(set(service.ids)) == 3


async def test_each_retry_gives_the_step_its_attempts_anew(worker, service, order):
    async with worker():
        run = await failed_run(order)
        for _ in range(2):
            await run.retry()
            await failure(run)
        assert service.calls.count("ship") == 6
        service.broken = {"mail"}
        await run.retry()
        assert "mail" in str(await failure(run))
        await service.mend(run)
        assert await result(run) == ["charge", "ship", "mail"]
    assert (service.calls.count("charge"), service.calls.count("ship")) == (1, 7)


async def test_only_a_failed_run_is_retried(wf, worker):
    @wf.workflow
    async def flow(waits: bool) -> None:
        if waits:
            await Note.wait()

    async with worker():
        completed, waiting = await tarry.start(flow, False), await tarry.start(flow, True)
        await asyncio.gather(result(completed), until_logged(waiting, "hook_created"))
        for run, status in ((completed, "completed"), (waiting, "running")):
            with pytest.raises(tarry.EntityConflictError, match=status):
                await run.retry(force=True)
        await waiting.cancel()
        await cancellation(waiting)
        with pytest.raises(tarry.EntityConflictError, match="cancelled"):
            await waiting.retry()
        with pytest.raises(tarry.RunNotFoundError):
            await tarry.get_run("nobody").retry()


async def test_a_retry_whose_answer_is_lost_revives_once(store, worker, service, order):
    async with worker():
        run = await failed_run(order)
    async with tarry.connect(store) as client:
        met = disturb(client, Retry, ["lose"])
        await service.mend(run)
        assert (met, await run.status()) == (["lose"], "running")
    async with worker():
        await result(run)
        assert await types(run, "run_retried") == ["run_retried"]


@pytest.mark.parametrize("how", ["re-raised", "wrapped", "group", "deferred", "sibling"])
async def test_compensation_needs_force(wf, worker, service, do, how):
    async def guarded_sibling():
        try:
            await Note.wait("sibling")
        except asyncio.CancelledError:
            await do("refund")
            raise

    @wf.workflow
    async def saga() -> str:
        await do("charge")
        if how == "sibling":
            async with asyncio.TaskGroup() as group:
                group.create_task(guarded_sibling())
                group.create_task(do("ship"))
            return "shipped"
        try:
            if how == "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(do("ship"))
            else:
                await do("ship")
            return "shipped"
        except Exception as error:
            kept = error
            if how != "deferred":
                await do("refund")
                if how == "wrapped":
                    raise RuntimeError("no order") from None
                raise
        await do("refund")
        raise kept

    async with worker():
        run = await failed_run(saga)
        log = await run.events()
        with pytest.raises(tarry.EntityConflictError, match="force"):
            await service.mend(run)
        assert (await run.events(), await run.status()) == (log, "failed")
        await run.retry(force=True)
        if how == "sibling":
            await Note().resume("sibling")
        assert await result(run) == "shipped"
    assert service.calls == ["charge", "ship", "ship", "refund", "ship"]


async def test_a_failure_that_the_body_handled_is_not_retried(wf, worker, service, do):
    @wf.workflow
    async def flow() -> str:
        try:
            first = await do("optional")
        except tarry.FatalError:
            first = await do("fallback")
        return first + await do("ship")

    service.broken.add("optional")
    async with worker():
        run = await failed_run(flow)
        await service.mend(run)
        assert await result(run) == "fallbackship"


async def test_labelling_the_failure_needs_no_force(wf, worker, service, do):
    @wf.workflow
    async def flow() -> None:
        try:
            await do("ship")
        finally:
            await tarry.set_attributes(tried="yes")

    async with worker():
        run = await failed_run(flow)
        await service.mend(run)
        await result(run)
        assert await types(run, "attributes") == ["attributes_set"]


async def test_a_parallel_step_that_finished_after_the_failure_does_not_run_again(
    wf, worker, service, do
):
    @wf.workflow
    async def flow() -> list[str]:
        outcomes = await asyncio.gather(
            do("ship"), do("bill", held=True), do("mail", held=True), return_exceptions=True
        )
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    service.broken.add("mail")
    async with worker():
        run = await tarry.start(flow)
        await until_logged(run, "step_failed")
        service.latch.open()
        await failure(run)
        await service.mend(run)
        assert await result(run) == ["ship", "bill", "mail"]
    assert [service.calls.count(what) for what in ("ship", "bill", "mail")] == [3, 1, 3]


async def test_a_parallel_step_whose_result_was_dropped_runs_again_under_its_id(
    wf, worker, service, do
):
    @wf.workflow
    async def flow() -> list[str]:
        return await asyncio.gather(do("ship"), do("bill", held=True))

    async with worker():
        run = await failed_run(flow)
        service.latch.open()
        await service.mend(run)
        assert await result(run) == ["ship", "bill"]
    assert (service.calls.count("bill"), len(set(service.ids))) == (2, 2)


@pytest.fixture
def listener(wf, do):
    @wf.workflow
    async def listener() -> list[str]:
        async with Note.wait("t", metadata="mine") as hook:
            first = await hook
            await do("ship", held=True)
            return [note.text for note in (first, await hook, await hook)]

    return listener


async def test_hooks_are_claimed_again_and_later_payloads_delivered_again(
    worker, service, listener
):
    async with worker():
        run = await tarry.start(listener)
        hook = await Note("a").resume("t", wait=10)
        await Note("b").resume("t", resume_id="b")
        service.latch.open()
        await failure(run)
        with pytest.raises(tarry.HookNotFoundError):
            await Note("refused").resume("t")
        await service.mend(run)
        assert await Note("b").resume("t", resume_id="b") == hook
        assert await Note("c").resume("t") == hook
        assert await result(run) == ["a", "b", "c"]


async def test_a_token_with_a_new_owner_refuses_even_force(wf, worker, service, listener):
    @wf.workflow
    async def successor() -> None:
        await Note.wait("t", metadata="theirs")

    service.latch.open()
    async with worker():
        run = await tarry.start(listener)
        hook = await Note("a").resume("t", wait=10)
        await failure(run)
        other = await tarry.start(successor)
        await until_logged(other, "hook_created")
        with pytest.raises(tarry.EntityConflictError, match=other.run_id):
            await service.mend(run, force=True)
        await Note().resume("t")
        await result(other)
        await run.retry()
        assert [await Note(text).resume("t") for text in "bc"] == [hook, hook]
        assert await result(run) == ["a", "b", "c"]


async def test_a_payload_for_a_hook_made_after_the_failure_reaches_its_successor(
    wf, worker, service, do
):
    @wf.workflow
    async def flow() -> str:
        try:
            await do("ship")
        finally:
            note = await Note.wait("after")
        return note.text

    async with worker():
        run = await tarry.start(flow)
        await Note("once").resume("after", resume_id="id", wait=10)
        await failure(run)
        await service.mend(run)
        assert await result(run) == "once"
        await Note("once").resume("after", resume_id="id")
        assert await types(run, "hook") == ["hook_created", "hook_received"]


async def test_a_hook_that_was_closed_on_the_way_out_is_claimed_again(wf, worker):
    bugs = ["one"]

    @wf.workflow
    async def flow() -> str:
        hook = Note.wait("t")
        try:
            await hook
            if bugs:
                raise ValueError("bug")
            return (await hook).text
        finally:
            await hook.close()

    async with worker():
        run = await tarry.start(flow)
        await Note().resume("t", wait=10)
        await failure(run)
        bugs.clear()
        await run.retry()
        await Note("again").resume("t")
        assert await result(run) == "again"


async def test_a_run_that_failed_on_a_conflict_claims_the_token_now_free(wf, worker):
    @wf.workflow
    async def flow() -> str:
        return (await Note.wait("t")).text

    async with worker():
        owner = await tarry.start(flow)
        await until_logged(owner, "hook_created")
        run = await failed_run(flow)
        await Note().resume("t")
        await result(owner)
        await run.retry()
        await Note("mine").post("t")
        assert await result(run) == "mine"


async def test_a_timer_that_fired_stays_fired(wf, worker):
    @wf.workflow
    async def flow() -> None:
        await asyncio.wait_for(Note.wait("t"), 0.001)

    async with worker():
        run = await failed_run(flow)
        await run.retry()
        assert isinstance((await failure(run)).error, TimeoutError)
        assert await types(run, "wait") == ["wait_created", "wait_completed"]


async def test_a_refused_resume_is_made_again(wf, worker):
    @wf.workflow
    async def receiver() -> str:
        return (await Note.wait("t")).text

    @wf.workflow
    async def sender() -> None:
        await Note("hello").resume("t")

    async with worker():
        run = await failed_run(sender)
        other = await tarry.start(receiver)
        await until_logged(other, "hook_created")
        await run.retry()
        assert await asyncio.gather(result(run), result(other)) == [None, "hello"]


async def test_a_parent_waits_again_for_its_children_and_starts_none_twice(
    wf, worker, service, order
):
    @wf.workflow
    async def slow() -> str:
        return (await Note.wait("slow")).text

    @wf.workflow
    async def parent() -> list[object]:
        children = [await tarry.start(order), await tarry.start(slow)]
        return await asyncio.gather(*(child.return_value() for child in children))

    async with worker():
        run = await tarry.start(parent)
        child = tarry.get_run((await failure(run)).error.run_id)
        other = await Note("meanwhile").resume("slow", wait=10)
        await result(tarry.get_run(other.run_id))
        await service.mend(child)
        await run.retry()
        assert await result(run) == [["charge", "ship", "mail"], "meanwhile"]
        assert len(await listed()) == 3


async def test_a_failure_after_continue_as_new_keeps_carried_hooks(wf, worker, service, do):
    @wf.workflow
    async def flow(first: bool) -> list[str]:
        if first:
            await Note.wait("t")
            await tarry.continue_as_new(False)
        await do("ship")
        hook = Note.wait("t")
        return [(await hook).text, (await hook).text]

    async with worker():
        run, *_ = await asyncio.gather(*(Note(t).post("t", start=flow.bind(True)) for t in "ab"))
        await failure(run)
        await service.mend(run)
        await Note("c").resume("t")
        assert await result(run) == ["b", "c"]


def deploy(body, ids):
    app = tarry.Workflows()

    @app.step
    async def do(what: str) -> str:
        ids.append(tarry.get_step_metadata().step_id)
        return what

    @app.workflow
    async def flow() -> object:
        return await body(do)

    return app, flow


async def test_a_diverged_run_goes_on_after_a_rollback_with_its_payloads(worker):
    def body(what):
        async def run(do):
            hook = Note.wait("t")
            return [await do(what), (await hook).text]

        return run

    ids = []
    good, flow = deploy(body("good"), ids)
    async with worker(good):
        run = await tarry.start(flow)
        await until_logged(run, "step_completed")
    async with worker(deploy(body("bad"), ids)[0]):
        await Note("kept").resume("t")
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
    async with worker(good):
        await run.retry()
        assert await result(run) == ["good", "kept"]
    assert len(ids) == 1


def waiting_an_hour_on(token):
    async def body(do):
        try:
            async with asyncio.timeout(3600):
                return (await Note.wait(token)).text
        except TimeoutError:
            return "timed out"

    return deploy(body, [])


async def test_a_cancel_that_a_diverged_run_could_not_act_on_holds_after_a_retry(worker):
    good, flow = waiting_an_hour_on("t")
    async with worker(good):
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
    async with worker(waiting_an_hour_on("bad")[0]) as bad:
        await run.cancel(reason="before the rollback")
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
        await bad.supervisor.stop()
        await run.retry()
        await Note("too late").resume("t")
    async with worker(good):
        assert (await cancellation(run)).reason == "before the rollback"


@pytest.mark.parametrize(
    ("made", "accepted", "expected"),
    [(3599, 3599, "payload"), (3601, 3601, "timed out"), (3599, 3601, "timed out")],
    ids=["in time", "late", "made in time and delivered late"],
)
async def test_a_payload_and_a_timer_keep_their_order_through_a_divergence(
    worker, made, accepted, expected
):
    clock = VirtualClock(begin := 10**6 * SECOND)
    good, flow = waiting_an_hour_on("t")
    async with on_clock(clock, partial(worker, good)) as first:
        run = await tarry.start(flow)
        await until_logged(run, "hook_created")
        await first.supervisor.stop()
        clock.move_to(begin + made * SECOND)
        message = await Note("payload").message("t")
        clock.move_to(begin + accepted * SECOND)
        await tarry.deliver(message)
    clock.move_to(begin + 7200 * SECOND)
    async with on_clock(clock, partial(worker, waiting_an_hour_on("bad")[0])):
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
    async with on_clock(clock, partial(worker, good)):
        await run.retry()
        assert await result(run) == expected


async def test_a_mended_body_does_not_reuse_the_step_id_of_the_compensation(worker):
    async def buggy(do):
        await do("charge")
        try:
            raise KeyError("bug")
        finally:
            await do("refund")

    async def mended(do):
        await do("charge")
        return await do("ship")

    ids = []
    app, flow = deploy(buggy, ids)
    async with worker(app):
        run = await failed_run(flow)
    async with worker(deploy(mended, ids)[0]):
        await run.retry(force=True)
        assert await result(run) == "ship"
    assert len(set(ids)) == len(ids) == 3


async def test_a_log_of_many_rows_is_copied_whole(wf, worker, service, do):
    @wf.workflow
    async def flow() -> int:
        done = await asyncio.gather(*(do(str(n)) for n in range(300)))
        return len([*done, await do("ship")])

    async with worker():
        run = await failed_run(flow)
        await service.mend(run)
        assert await result(run) == 301
    assert len(service.calls) == 303


async def test_a_hook_that_a_retry_makes_again_can_pass_its_token_on(wf, worker, service, do):
    @wf.workflow
    async def flow() -> str:
        hook = Note.wait("t")
        try:
            await asyncio.wait_for(hook, 0.01)
        except TimeoutError:  # where the failure begins
            hook.dispose()
            hook = Note.wait("t")
            await do("ship")
        hook.dispose()
        return (await Note.wait("t")).text

    async with worker():
        run = await tarry.start(flow)
        await failure(run)
        await service.mend(run, force=True)
        await until_logged(run, "hook_created", 3)
        await Note("third").resume("t")
        assert await result(run) == "third"
