"""A workflow's limit, and a start key that is used again."""

import asyncio

import pytest

import tarry
from tarry.store.rules.dispatch import Admit
from tarry.store.rules.places import AskForPlace
from tarry.testing import Environment
from tests.support.composing import Note, cancellation, disturb, failure, several
from tests.support.databases import query
from tests.support.deploys import parked, release, texts
from tests.support.queues import until_nothing_is_left, until_waiting
from tests.support.waiting import result, types, until, until_status


@pytest.fixture
def job(wf):
    @wf.workflow(concurrency=1, per="tenant")
    async def job(tenant: str, token: str) -> str:
        if (text := (await Note.wait(token)).text) == "fail":
            raise ValueError(text)
        return text

    return job


async def finish(token, text=""):
    await Note(text).resume(token, wait=20)


@pytest.mark.parametrize("fates", [[], ["lose", None, "fail"]], ids=["calm", "flaky"])
async def test_runs_begin_in_order_as_their_tenants_place_comes_free(
    wf, worker, gate, store, fates
):
    @wf.step
    async def work(tenant: str) -> None:
        await gate.pass_through(tenant)

    @wf.workflow(concurrency=2, per="tenant")
    async def job(tenant: str) -> None:
        await work(tenant)

    async with several(worker, 3) as workers:
        for each in workers:
            disturb(each, Admit | AskForPlace, fates * 5)
        runs = [await tarry.start(job, tenant) for tenant in "abc" * 6]
        await gate.reached(6)
        await until_waiting(store, 12)
        assert sorted([await run.status() for run in runs]) == ["pending"] * 12 + ["running"] * 6
        gate.let_out()
        await asyncio.gather(*map(result, runs))
        await until_nothing_is_left(store)
    assert (gate.peaks, len(gate.began)) == (dict.fromkeys("abc", 2), 18)


async def test_the_most_urgent_run_gets_the_next_place(worker, job, store):
    async with worker():
        await tarry.start(job, "a", "first")
        usual = await tarry.start(job, "a", "usual")
        urgent = await tarry.start(job.with_options(priority=1), "a", "urgent")
        await until_waiting(store, 2)
        await finish("first")
        await until_status(urgent, "running")
        assert await types(usual) == ["run_created"]


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
async def test_a_run_that_is_stopped_gives_up_its_place_or_its_turn(worker, job, store, stop):
    async with worker():
        holder, waiter, last = [await tarry.start(job, "a", token) for token in "123"]
        await until_waiting(store, 2)
        for run in waiter, holder:
            await getattr(run, stop)()
            await cancellation(run)
        await finish("3", "done")
        assert await result(last) == "done"
        await until_nothing_is_left(store)


async def test_a_paused_run_keeps_its_place_and_a_paused_waiter_is_passed(worker, job, store):
    async with worker():
        holder = await tarry.start(job, "a", "1")
        waiter = await tarry.start(job.with_options(timeout="1d"), "a", "2")
        last = await tarry.start(job, "a", "3")
        await until_waiting(store, 2)
        await finish("1"), await result(holder)
        await until_status(waiter, "running")
        await waiter.pause()
        timed = await tarry.start(job.with_options(timeout="1d"), "a", "4")
        await until_waiting(store, 2)
        await timed.pause()
        assert await last.status() == "pending"
        await waiter.terminate()
        await finish("3"), await result(last)
        await timed.unpause()
        await finish("4"), await result(timed)


async def test_a_retried_run_waits_for_a_place_again(wf, worker, store, gate):
    outage = [None]

    @wf.step(max_retries=0)
    async def work(label: str) -> None:
        if outage:
            raise ConnectionError(outage.pop())
        await gate.pass_through(label)

    @wf.workflow(concurrency=1)
    async def job(label: str) -> None:
        await work(label)

    async with worker():
        await failure(failed := await tarry.start(job, "retried"))
        await tarry.start(job, "holder")
        await gate.reached()
        await failed.retry()
        await until_waiting(store, 1)
        assert await failed.status() == "pending"
        assert await gate.next(1) == ["retried"]


async def test_descendants_share_a_place_and_keep_it_and_detached_ones_do_not(wf, worker, store):
    @wf.workflow
    async def between(token: str) -> tarry.Run:
        return await tarry.start(tree, token)

    @wf.workflow(concurrency=1)
    async def tree(token: str) -> list[tarry.Run]:
        if token != "root":
            return await Note.wait(token) and []
        detached = await tarry.start(tree.with_options(detached=True), "detached")
        grandchild = await (await tarry.start(between, "grandchild")).return_value()
        await Note.wait("root")
        return [detached, grandchild]

    async with worker():
        root = await tarry.start(tree, "root")
        await tarry.get_hook_by_token("grandchild", wait=20)
        await finish("root")
        detached, _ = await result(root)
        await until_waiting(store, 1)
        assert await detached.status() == "pending"
        await finish("grandchild"), await finish("detached")
        await until_nothing_is_left(store)


async def test_a_run_keeps_its_place_across_continue_as_new(wf, worker, store):
    @wf.workflow(concurrency=1)
    async def job(token: str, is_first: bool) -> None:
        await Note.wait(f"{token} {is_first}")
        if is_first:
            await tarry.continue_as_new(token, False)

    async with worker():
        _, waiter = [await tarry.start(job, token, True) for token in "ab"]
        await finish("a True")
        await tarry.get_hook_by_token("a False", wait=20)
        assert await waiter.status() == "pending"


async def test_a_run_from_before_the_limit_goes_on_without_a_place(worker):
    async def body(token: str) -> list[str]:
        return await texts(1, token)

    old = await parked(lambda wf, build: worker(wf), release(body), "t")
    async with worker(limited := release(body, concurrency=1)):
        await tarry.start(limited.workflows["flow"], "holder")
        await tarry.get_hook_by_token("holder", wait=20)
        await finish("t", "through")
        assert await result(old) == ["through"]


async def test_a_per_that_raises_fails_the_run(wf, worker):
    @wf.workflow(concurrency=1, per=lambda order: order["tenant"])
    async def job(order: dict) -> None: ...

    async with worker():
        assert isinstance((await failure(await tarry.start(job, {}))).error, KeyError)


async def test_a_rate_spaces_runs_out_and_a_time_limit_counts_the_wait(wf):
    @wf.workflow(rate="2/h")
    async def job() -> int:
        return tarry.time_ns()

    async with Environment(wf):
        runs = [await tarry.start(job) for _ in range(5)]
        impatient = await tarry.start(job.with_options(timeout="90m"))
        times = [await result(run) for run in runs]
        assert [(each - times[0]) // (3600 * 10**9) for each in times] == [0, 0, 1, 1, 2]
        assert "time limit" in (await cancellation(impatient)).reason
        assert await types(impatient) == ["run_created", "run_cancelled"]


@pytest.mark.parametrize("reuse", ["never", "failed", "ended"])
@pytest.mark.parametrize("ending", ["none", "completed", "failed", "cancelled"])
async def test_a_key_is_used_again_only_after_the_endings_that_it_names(worker, job, reuse, ending):
    keyed = job.with_options(key="k", reuse=reuse)
    async with several(worker, 2) as workers:
        first = await tarry.start(keyed, "a", "t")
        if ending != "none":
            await (first.cancel() if ending == "cancelled" else finish("t", ending[:4]))
            await until_status(first, ending)
        requests = (tarry.client.runs.start_request(keyed, ("a", "t"), {}, 0) for _ in workers)
        (again,) = {
            *await asyncio.gather(
                *(w.store.call(r) for w, r in zip(workers, requests, strict=True))
            )
        }
        frees = {"never": "", "failed": "failed cancelled", "ended": "completed failed cancelled"}
        assert (again != first.run_id) == (ending in frees[reuse])
        if again != first.run_id and ending == "failed":
            with pytest.raises(tarry.EntityConflictError, match="new owner"):
                await first.retry()


async def test_a_run_that_continues_with_another_value_changes_places(wf, worker, store):
    @wf.workflow(concurrency=1, per="tenant")
    async def job(tenant: str, token: str) -> None:
        if text := (await Note.wait(token)).text:
            await tarry.continue_as_new(text, "moved")

    async with worker():
        mover, _, behind = [await tarry.start(job, *each) for each in ("a1", "b2", "a3")]
        await finish("1", "b")
        await until_status(behind, "running")
        await until_status(mover, "pending")
        for token in "2", "moved", "3":
            await finish(token)
        await until_nothing_is_left(store)


async def test_a_deploy_that_drops_per_has_waiting_runs_queued_anew(worker, store):
    async def body(tenant: str, token: str) -> None:
        await Note.wait(token)

    async with worker(old := release(body, rate="1/d", per="tenant"), build="old"):
        flow = old.workflows["flow"]
        runs = [await tarry.start(flow, t, f"{t}{n}") for n in range(2) for t in "abc"]
        await until_waiting(store, 3)
    async with worker(release(body, concurrency=1), build="new"):
        await until_waiting(store, 2)
        await until(lambda: query(store, "SELECT 1 FROM tarry.limits WHERE per IS NULL"))

        async def pending():
            return [await run.status() for run in runs].count("pending") == 2

        await until(pending)
        await until_waiting(store, 2)
