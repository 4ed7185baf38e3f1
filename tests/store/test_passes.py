"""How often the rules run for one commit never depends on how many rows they touch."""

import asyncio

import pytest

import tarry
from tarry.model import bounds
from tarry.store.rows import RunRow, ShapeRow
from tarry.store.rules.prune import Prune
from tests.hooks.support import Note, started
from tests.store.support import Apply, start, together
from tests.support.composing import cancellation, failure
from tests.support.waiting import result, until_logged

wf = tarry.Workflows()


def most_passes(store):
    """A function that gives the most passes of any commit since it was last called."""
    transact, works = store.backend.transact, []
    store.backend.transact = lambda work, done: (works.append(work), transact(work, done))

    def most():
        passes = max(work.passes for work in works)
        works.clear()
        return passes

    return most


@wf.workflow
async def child() -> None: ...


@wf.workflow
async def gathers(token: str, count: int) -> None:
    runs = await asyncio.gather(*(tarry.start(child) for _ in range(count)))
    await Note.wait(token)
    await asyncio.gather(*(run.return_value() for run in runs))


@wf.workflow
async def schedules(token: str, count: int) -> None:
    tomorrow = child.with_options(delay="1 day")
    runs = await asyncio.gather(*(tarry.start(tomorrow) for _ in range(count)))
    Note.wait(token)
    await asyncio.gather(*(run.return_value() for run in runs))


@wf.workflow
async def claims_many(token: str, count: int) -> None:
    hooks = [Note.wait(f"{token} {n}") for n in range(count)]
    await Note.wait(token)
    for hook in hooks[::2]:
        hook.dispose()
    raise ValueError


@wf.workflow
async def sends_many(token: str, count: int) -> None:
    await asyncio.gather(*(Note().post(f"{token} {n}", f"id {n}") for n in range(count)))


async def gathering_finished_children(token, count):
    run = await started(gathers, token, count)
    await Note().resume(token)
    await result(run)


async def cancelling_unstarted_children(token, count):
    run = await started(schedules, token, count)
    await run.cancel()
    await cancellation(run)


async def terminating_a_parent(token, count):
    await (await started(schedules, token, count)).terminate()


async def claiming_tokens_with_posts_then_failing_and_retrying(token, count):
    await result(await tarry.start(sends_many, token, count))
    run = await started(claims_many, token, count, hooks=count + 1)
    await Note().resume(token)
    await failure(run)
    await run.retry()
    await until_logged(run, "run_failed")


@pytest.mark.parametrize(
    "story",
    [
        gathering_finished_children,
        cancelling_unstarted_children,
        terminating_a_parent,
        claiming_tokens_with_posts_then_failing_and_retrying,
    ],
)
async def test_fan_out_takes_no_more_passes_than_a_few_rows_do(store, story):
    async with tarry.Worker(wf, store) as worker:
        most = most_passes(worker.store)
        await story("token", bounds.INBOX_PAGE_MESSAGES + 50)
        assert most() <= 5


async def test_a_rule_that_reads_rows_one_by_one_gets_them_all_in_its_second_pass(one):
    run_ids = await together(one, *(start() for _ in range(300)))
    most = most_passes(one)

    def one_by_one(tx):
        return [tx.get(ShapeRow, key) or tx.find(RunRow, "parent", key) for key in run_ids]

    assert await one.call(Apply(one_by_one)) == [[]] * 300
    assert most() == 2


async def test_a_pass_that_is_thrown_away_leaves_no_assumption_behind(one, other):
    await one.call(Apply(lambda tx: tx.add("there", ShapeRow("there", "{}"))))

    def guesses(tx):
        if tx.get(RunRow, run_id) is None:
            tx.add("there", ShapeRow("there", "wrong"))
        return tx.get(ShapeRow, "there")

    run_id = await other.call(start())  # so that it is in no cache
    assert await one.call(Apply(guesses)) == ShapeRow("there", "{}")


async def test_searches_look_at_each_row_a_few_times_and_see_this_passs_changes(one, monkeypatch):
    run_ids = await together(one, *(start() for _ in range(300)))
    looks, column = [], RunRow.parent
    counted = property(lambda row: looks.append(1) or column.__get__(row), column.__set__)

    def chain(tx):
        found = []
        for parent, run_id in zip(["root", *run_ids], run_ids, strict=False):
            if run := tx.get(RunRow, run_id):
                run.parent = parent
            found.append([row.id for row in tx.find(RunRow, "parent", parent)])
        return found

    monkeypatch.setattr(RunRow, "parent", counted)
    assert await one.call(Apply(chain)) == [[run_id] for run_id in run_ids]
    assert 300 <= len(looks) <= 10 * 300


async def test_a_dry_run_of_pruning_does_not_climb_a_chain_of_failed_parents(one):
    run_ids = await together(one, *(start() for _ in range(50)))

    def fail_in_a_chain(tx):
        for parent, run in zip([None, *run_ids], tx.get_all(RunRow, run_ids), strict=False):
            run.parent, run.status, run.ended_at = parent, "failed", 1

    await one.call(Apply(fail_in_a_chain))
    most = most_passes(one)
    assert await one.call(Prune(run_ids[-1:], 2, True)) == []
    assert await one.call(Prune(run_ids[-1:], 2, True, set(run_ids[:-1]))) == run_ids[-1:]
    assert most() <= 2


async def test_children_that_a_worker_has_no_room_for_are_not_given_to_it(wf, store):
    @wf.workflow
    async def child() -> int:
        return 1

    @wf.workflow
    async def parent() -> int:
        runs = await asyncio.gather(*(tarry.start(child) for _ in range(60)))
        return sum([await run.return_value() for run in runs])

    async with tarry.Worker(wf, store, max_steps=1) as worker:
        submit, commands = worker.tokens.flush, []

        def noting_commands(flush, done):
            commands.extend(flush.commands)
            submit(flush, done)

        worker.tokens.flush = noting_commands
        assert await (await tarry.start(parent)).return_value() == 60
    owners = [each.call.owner for each in commands if each.call.logged_as == "child_started"]
    assert len(owners) == 60
    assert 0 < owners.count(worker.store.id) <= 10  # the most busy runs, for one slot
