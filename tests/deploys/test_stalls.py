"""A run that no live worker's code can go on with waits, whole, for one whose code can."""

import asyncio
import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass

import pytest

import tarry
from tarry.model import bounds, holds
from tarry.model.clock import SECOND, Clock
from tarry.runtime.machine import Machine
from tarry.store.rules.flush import Flush
from tarry.store.rules.holding import Hold
from tarry.store.rules.ownership import TakeThese
from tarry.testing.virtual_clock import VirtualClock
from tarry.worker.peers import Peers
from tests.fixtures import format_1
from tests.support.composing import Latch, Note, cancellation, disturb, failure, listed, on_clock
from tests.support.databases import blank_postgres, blank_store, query  # noqa: F401
from tests.support.deploys import parked, release, row, texts, until_unowned
from tests.support.older import make_format_1
from tests.support.waiting import result, types, until, until_logged, until_status

steps, ran = tarry.Workflows(), []


@pytest.fixture(autouse=True)
def _nothing_has_run():
    ran.clear()


@steps.step
async def fee(customer: str = "a secret name") -> None:
    ran.append("fee")


@steps.step
async def audit() -> None:
    ran.append("audit")


@steps.step(max_retries=0)
async def mistyped() -> None:
    raise TypeError("in a step")


async def good():
    await fee("a secret name")
    return await texts(2)


async def inserted():
    await audit()
    return await good()


async def stalled(deploy, old=good, new=inserted):
    run = await parked(deploy, release(old))
    async with deploy(release(new), "v2"):
        await Note("one").resume("t")
        await until_status(run, "stalled")
    return run


async def test_a_stalled_run_keeps_its_token_and_its_callers_and_goes_on_after_a_rollback(deploy):
    old = release(good)

    @old.workflow
    async def parent():
        return await (await tarry.start(old.workflows["flow"])).return_value()

    async with deploy(old, "v1"):
        waiting = await tarry.start(parent)
        run = tarry.get_run((await tarry.get_hook_by_token("t", wait=20)).run_id)
    caller, before = asyncio.ensure_future(result(run)), await run.events()
    async with deploy(new := release(inserted), "v2"):
        await Note("one").resume("t")
        await until_status(run, "stalled")
        assert await Note("two").post("t", start=new.workflows["flow"].bind()) == run
    assert await run.events() == before
    info = await run.info()
    assert (info.error_code, info.error.seq) == ("REPLAY_DIVERGENCE", 2)
    assert "Build v1 last advanced it, and build v2 cannot go on." in str(info.error)
    async with deploy(old, "v3"):
        assert await caller == await result(waiting) == ["one", "two"]
    info = await run.info()
    assert (info.error, info.error_code, ran) == (None, None, ["fee"])
    assert (info.first_build, info.last_build) == ("v1", "v3")


async def test_the_log_line_says_what_and_between_which_builds_but_quotes_nothing(deploy, caplog):
    async def another_token():
        await fee("a secret name")
        return await texts(2, "secret token")

    async def another_input():
        await fee("secret too")

    for new in (another_token, another_input):
        caplog.clear()
        run = await stalled(deploy, new=new)
        (line,) = [each for each in caplog.records if "run_stalled" in each.message]
        assert line.levelno == logging.ERROR
        for part in ("At event", ".py:", "v1", "v2", f"tarry rewind {run.run_id}"):
            assert part in line.message
        assert "secret" not in line.message
        await run.terminate()


async def test_each_worker_that_joins_tries_it_once_and_mail_wakes_none(deploy, store):
    tries = []

    async def counted():
        tries.append(None)
        await inserted()

    run = await stalled(deploy, new=counted)
    async with deploy(release(counted), "v2"), deploy(release(counted), "v2") as last:
        ((arrival,),) = await query(store, "SELECT max(arrival) FROM tarry.workers")

        async def all_have_tried():
            return await row(store, run, "offered_upto") == arrival

        await until(all_have_tried)
        epoch = await row(store, run, "epoch")
        await Note("two").resume("t")
        assert await row(store, run, "wake_at") > last.store.clock.now() + 86400 * SECOND
        assert (len(tries), await row(store, run, "epoch")) == (3, epoch)
        await run.retry()
        await until(lambda: len(tries) == 5)
        await until_status(run, "stalled")


async def test_a_worker_that_joins_as_the_stall_is_being_written_still_tries_it(
    deploy, monkeypatch
):
    run, latch, read_all = await parked(deploy, release(good)), Latch(), Peers.read_all

    async def slow_to_come_back(peers):
        rows = await read_all(peers)
        await latch.hold()
        return rows

    monkeypatch.setattr(Peers, "read_all", slow_to_come_back)
    async with deploy(release(inserted), "v2"):
        await Note("one").resume("t")
        await Note("two").resume("t")
        await latch.reached()
        async with deploy(release(good), "v1") as joined:
            joined.store.backend.doorbell.poll_seconds = 0.02
            latch.open()
            assert await result(run) == ["one", "two"]


async def test_a_run_with_nothing_to_do_is_no_longer_stalled_once_it_replays(deploy):
    async def napper():
        await fee()
        await tarry.sleep("1 day")

    async with deploy(old := release(napper), "v1"):
        run = await tarry.start(old.workflows["flow"])
        await until_logged(run, "wait_created")
    await run.pause()
    await run.unpause()
    async with deploy(release(inserted), "v2"):
        await until_status(run, "stalled")
    async with deploy(old, "v1"):
        await until_status(run, "running")


async def test_payloads_timers_and_a_cancel_then_apply_in_the_order_they_happened(deploy):
    clock = VirtualClock(Clock().now())

    async def timed():
        await fee()
        hook, seen = Note.wait("t"), []
        try:
            async with asyncio.timeout(3600):
                async for note in hook:
                    seen.append(note.text)
        except TimeoutError:
            seen += ["timeout", (await hook).text]
        try:
            await hook
        finally:
            ran.append(seen)

    def on(wf, build):
        return on_clock(clock, lambda **settings: deploy(wf, build, **settings))

    run = await parked(on, release(timed))
    async with on(release(inserted), "v2"):
        await Note("early").resume("t")
        await until_status(run, "stalled")
        clock.move_to(clock.now() + 7200 * SECOND)
        await Note("late").resume("t")
        await run.cancel()
        assert await run.status() == "stalled"
    async with on(release(timed), "v1"):
        await cancellation(run)
    assert ran[-1] == ["early", "timeout", "late"]


async def test_past_the_limit_from_its_first_stall_it_fails_and_can_be_retried(deploy, store):
    clock, day = VirtualClock(Clock().now()), 86400 * SECOND

    def on(wf, build):
        return on_clock(clock, lambda **settings: deploy(wf, build, **settings))

    run = await stalled(on)
    fails_at = await row(store, run, "wake_at")
    assert fails_at == clock.now() + 7 * day
    clock.move_to(clock.now() + 6 * day)
    async with on(release(inserted), "v3"):

        async def has_tried():
            return "v3" in str((await run.info()).error)

        await until(has_tried)
        assert await row(store, run, "wake_at") == fails_at
        await Note("two").resume("t")
        clock.move_to(fails_at)
        while not await until_due(clock, run):
            await asyncio.sleep(0.01)
        assert (await failure(run)).error_code == "REPLAY_DIVERGENCE"
    await run.retry()
    async with on(release(good), "v1"):
        assert await result(run) == ["one", "two"]


async def until_due(clock, run):
    clock.skip(clock.now())
    return await run.status() == "failed"


async def test_terminate_does_not_wait(deploy):
    run = await stalled(deploy)
    await run.terminate()
    assert await types(run, "hook_received") == ["hook_received"]
    assert ((await run.info()).error, await run.status()) == (None, "cancelled")
    with pytest.raises(tarry.HookNotFoundError):
        await Note().resume("t")


async def name_error():
    return nothing  # noqa: F821


async def attribute_error():
    return Note().txet


async def type_error():
    return len(7)


async def import_error():
    from tarry import nothing  # noqa: F401


async def bad_call():
    await audit(7)


async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(name_error())
        group.create_task(type_error())


async def while_handling_a_steps_failure():
    try:
        await mistyped()
    except tarry.FatalError as error:
        return error.mesage


async def with_work_asked_for():
    Note.wait("another")
    await asyncio.gather(audit(), attribute_error())


async def value_error():
    raise ValueError


async def in_a_mixed_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(name_error())
        group.create_task(value_error())


async def a_steps_own_error():
    try:
        await mistyped()
    except tarry.FatalError as error:
        raise error.__cause__ from None


async def after_a_clean_up():
    try:
        await attribute_error()
    finally:
        await audit()


def then(mistake):
    async def body():
        async with Note.wait("t") as hook:
            first = await hook
            if mistake is not None:
                await mistake()
        return first.text

    return body


@pytest.mark.parametrize(
    "mistake",
    [
        name_error,
        attribute_error,
        type_error,
        import_error,
        bad_call,
        in_a_group,
        with_work_asked_for,
    ],
)
async def test_another_builds_slip_stalls_the_run_and_records_nothing(deploy, mistake):
    run = await stalled(deploy, then(None), then(mistake))
    assert (await types(run))[-1] == "hook_created"
    assert (await run.info()).error_code == "USER_ERROR"
    async with deploy(release(then(None)), "v1"):
        assert (await result(run), ran) == ("one", [])


async def test_a_slip_in_handling_a_steps_failure_stalls_with_that_failure_recorded(deploy):
    run = await stalled(deploy, then(None), then(while_handling_a_steps_failure))
    assert (await types(run))[-1] == "step_failed"
    assert type((await run.info()).error) is AttributeError


@pytest.mark.parametrize(
    ("mistake", "build", "settings"),
    [
        *((each, "v2", {}) for each in (value_error, in_a_mixed_group, mistyped)),
        *((each, "v2", {}) for each in (a_steps_own_error, after_a_clean_up)),
        (attribute_error, "v1", {}),
        (attribute_error, "v2", {"stall_limit": 0}),
    ],
)
async def test_any_other_failure_fails_the_run(deploy, mistake, build, settings):
    run = await parked(deploy, release(then(None)))
    async with deploy(release(then(mistake)), build, **settings):
        await Note().resume("t")
        assert (await failure(run)).error_code == "USER_ERROR"


async def test_a_childs_slip_fails_its_parent_and_its_unreadable_result_stalls_it(deploy):
    def family(returns):
        async def body():
            await Note.wait("t")
            return await tarry.get_run((await tarry.start(child)).run_id, returns).return_value()

        wf = release(body)

        @wf.workflow
        async def child():
            return "text" if returns else len(7)

        return wf

    run = await parked(deploy, family(str))
    async with deploy(family(None), "v2"):
        await Note().resume("t")
        assert type((await failure(run)).error.error) is TypeError
    run = await parked(deploy, family(str))
    async with deploy(family(int), "v2"):
        await Note().resume("t")
        await until_status(run, "stalled")
    async with deploy(family(str), "v1"):
        assert await result(run) == "text"


async def test_a_run_that_format_1_began_counts_as_another_builds(blank_store):  # noqa: F811
    await make_format_1(blank_store)
    typo = tarry.Workflows()

    @typo.workflow
    async def waiting(token: str) -> str:
        return (await format_1.waiting(token)).uper()

    async with tarry.Worker(typo, blank_store):
        (info,) = await listed(key="unread")
        run = tarry.get_run(info.run_id)
        await until_status(run, "stalled")
        assert (await run.info()).first_build is None
    async with tarry.Worker(format_1.wf, blank_store):
        assert await result(run) == "sent while down"


@pytest.mark.parametrize("mishap", [None, "fail", "lose"])
async def test_steps_that_are_running_finish_once_and_are_recorded(deploy, store, mishap):
    latch, wf = Latch(), tarry.Workflows()

    @wf.step(max_retries=0)
    async def slow(number: int) -> int:
        await latch.hold()
        return number

    def beside_steps(mistake):
        async def body():
            hook = Note.wait("t")
            await hook
            charging = asyncio.gather(slow(1), slow(2))
            await hook
            if mistake:
                await type_error()
            return await charging

        return release(body)

    run = await parked(deploy, beside_steps(False))
    async with deploy(beside_steps(True), "v2") as bad:
        disturb(bad, Hold, itertools.cycle([mishap, mishap, None]))
        await Note().resume("t")
        await latch.reached(2)
        await Note().resume("t")
        await until_status(run, "stalled")
        with pytest.raises(tarry.EntityConflictError, match="is running"):
            await run.rewind(2, force=True)
        latch.open()
        await until_unowned(store, run)
        assert await types(run, "step_") == ["step_started"] * 2 + ["step_completed"] * 2
    async with deploy(beside_steps(False), "v1"):
        assert (await result(run), latch.arrivals) == ([1, 2], 2)


@pytest.mark.parametrize("mishap", [None, "lose"])
async def test_a_step_whose_start_was_committed_and_that_never_began_loses_no_attempt(
    deploy, mishap
):
    wf = tarry.Workflows()

    @wf.step(max_retries=0)
    async def once() -> str:
        return "ran"

    def racing(mistake):
        async def body():
            await Note.wait("t")
            step = asyncio.ensure_future(once())
            await Note.wait("other").get_conflict()
            if mistake:
                await type_error()
            return await step

        return release(body)

    run = await parked(deploy, racing(False))
    await Note().resume("t")
    bad = deploy(racing(True), "v2")
    async with bad:
        disturb(bad, Flush, [mishap])
        await until_status(run, "stalled")
    async with deploy(racing(False), "v1"):
        assert await result(run) == "ran"


@dataclass
class Order:
    number: int


async def test_a_run_whose_arguments_no_longer_fit_stalls_before_it_begins(deploy):
    async def old(order: Order):
        return order.number

    async def retyped(order: int): ...
    async def longer(order: Order, country: str): ...

    for new in (retyped, longer):
        run, doomed = [await tarry.start(release(old).workflows["flow"], Order(7)) for _ in "ab"]
        async with deploy(release(new), "v2"):
            await until_status(run, "stalled")
            await until_status(doomed, "stalled")
            await doomed.cancel()
            assert await doomed.status() == "cancelled"
        async with deploy(release(old), "v1"):
            assert await result(run) == 7


@pytest.mark.parametrize("table", ["log", "mail"])
async def test_a_log_that_cannot_be_read_stalls_its_own_run_alone(deploy, store, cli, table):
    async def body(token):
        return await texts(1, token)

    damaged, healthy = [await parked(deploy, release(body), t, token=t) for t in "ab"]
    for token in "ab":
        await Note(token).resume(token)
    column, where = table.replace("log", "events").replace("mail", "event"), damaged.run_id
    await query(store, f"CREATE TABLE kept_{where} AS SELECT * FROM tarry.{table}")
    of_the_run = f"WHERE run_id = '{where}'"
    await query(store, f"UPDATE tarry.{table} SET {column} = substr({column}, 1, 9) {of_the_run}")
    async with deploy(release(body), "v1"):
        assert await result(healthy) == ["b"]
        await until_status(damaged, "stalled")
        assert "cannot be read" in (await cli("show", damaged.run_id)).stdout
        await query(store, f"DELETE FROM tarry.{table} {of_the_run}")
        await query(store, f"INSERT INTO tarry.{table} SELECT * FROM kept_{where} {of_the_run}")
        await query(store, f"DROP TABLE kept_{where}")
        await damaged.retry()
        assert await result(damaged) == ["a"]


async def test_a_divergence_across_pythons_names_both_versions(deploy, store, cli):
    run = await parked(deploy, release(good))
    await query(store, "UPDATE tarry.runs SET python = '3.9'")
    checked = (await cli("check", cli.app(release(inserted)), code=1)).stdout
    async with deploy(release(inserted), "v1"):
        await Note().resume("t")
        await until_status(run, "stalled")
    for message in (str((await run.info()).error), checked):
        assert "Python 3.9" in message and f"Python {holds.PYTHON}" in message


async def test_a_joining_worker_tries_a_few_at_a_time_and_serves_healthy_runs_between(
    deploy, store, monkeypatch
):
    monkeypatch.setattr(bounds, "STALLED_RUNS", 2)

    async def old(token):
        await fee()
        return await texts(1, token)

    async def new(token):
        await audit()

    crowd, wf = 40, release(old)
    async with deploy(wf, "v1"):
        runs = [await tarry.start(wf.workflows["flow"], str(n)) for n in range(crowd)]
        for number in range(crowd):
            await tarry.get_hook_by_token(str(number), wait=20)
    async with deploy(release(new), "v2"):
        for number, run in enumerate(runs):
            await Note().resume(str(number))
            await until_status(run, "stalled")
    order, init = [], Machine.__init__

    def noted(machine, workflow, run_id, *args, **kwargs):
        order.append(run_id)
        init(machine, workflow, run_id, *args, **kwargs)

    monkeypatch.setattr(Machine, "__init__", noted)
    healthy = await tarry.start(wf.workflows["flow"], "healthy")
    async with deploy(wf, "v1") as joined:
        disturb(joined, TakeThese, ["lose", "fail"])
        assert await asyncio.gather(*map(result, runs)) == [[""]] * crowd
    assert order.index(healthy.run_id) < crowd // 2


async def test_a_hook_that_times_out_under_the_bad_build_is_not_lost_either(deploy):
    async def patient(has_typo):
        with suppress(TimeoutError):
            await asyncio.wait_for(Note.wait("t"), 0.05)
        return await type_error() if has_typo else "timed out"

    async def old():
        await Note.wait("go")
        return await patient(False)

    async def new():
        await Note.wait("go")
        return await patient(True)

    run = await parked(deploy, release(old), token="go")
    async with deploy(release(new), "v2"):
        await Note().resume("go")
        await until_status(run, "stalled")
    async with deploy(release(old), "v1"):
        assert await result(run) == "timed out"


async def test_a_run_that_has_begun_and_whose_arguments_no_longer_fit_names_the_argument(deploy):
    async def old(extra=1):
        return await texts(1)

    run = await stalled(deploy, old, good)
    error = (await run.info()).error
    assert "no parameter 'extra'" in str(error) and error.seq is None
