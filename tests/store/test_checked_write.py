"""A commit that was decided with no lock held, and what may happen before it has them."""

import asyncio

import pytest

from tarry.errors import HookNotFoundError
from tarry.model import bounds
from tarry.model.clock import SECOND
from tarry.model.commands import DisposeHook
from tarry.store import reading
from tarry.store.custody import Stale
from tarry.store.postgres import checked
from tarry.store.rules.leases import Reap
from tests.store.rival import rival_on
from tests.store.support import create, flush, logged, owned_run, renewal, send, start, together
from tests.support.databases import query
from tests.support.waiting import until


@pytest.fixture(params=["blank_postgres", "pgbouncer"], ids=["direct", "pooled"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def rival(blank_postgres, one):
    async with rival_on(blank_postgres) as rival:
        yield rival


@pytest.fixture
def verdicts(monkeypatch):
    """Whether each checked write went through. What is put in `before` precedes the next."""
    write = checked.write

    class Verdicts(list):
        before = None

    async def watched(*arguments, **options):
        meanwhile, seen.before = seen.before, None
        if meanwhile:
            await meanwhile()
            seen.clear()
        version = await write(*arguments, **options)
        seen.append(version is not None)
        return version

    seen = Verdicts()
    monkeypatch.setattr(checked, "write", watched)
    return seen


def dispose(run):
    return DisposeHook(f"{run.id}.hook", "t", 0, None)


async def test_own_run_is_written_by_one_checked_statement(one, verdicts):
    run = await owned_run(one, one.id)
    verdicts.clear()
    await one.call(flush(run, create("t", "hook")))
    assert verdicts == [True]
    assert (await reading.token(one, "t")).run_id == run.id


async def test_takeover_while_the_write_waits_for_its_lock_leaves_nothing_written(
    one, rival, verdicts, blank_postgres
):
    run, neighbour = await owned_run(one, one.id), start()
    await rival.write("UPDATE tarry.runs SET owner = 'another', epoch = epoch + 1")
    verdicts.clear()
    batch = asyncio.ensure_future(together(one, flush(run, create("t", "hook")), neighbour))
    await rival.until_waited_for()
    await rival.commit()
    assert await batch == [Stale(), neighbour.run.run_id]
    assert verdicts[0] is False
    assert await query(blank_postgres, "SELECT token FROM tarry.tokens") == []
    assert (await reading.run(one, run.id)).length == run.length


async def test_takeover_that_the_owner_has_not_heard_of_makes_its_flush_stale(one, other):
    run = await owned_run(one, one.id)
    await other.call(Reap(one.id))
    assert await one.call(flush(run, create("t", "hook"))) == Stale()
    assert await reading.token(one, "t") is None


async def test_payload_accepted_just_before_a_disposal_is_logged_by_it(one, other, verdicts):
    run = await owned_run(one, one.id, token="t")
    verdicts.before = lambda: other.call(send("t", "just in time"))
    await one.call(flush(run, dispose(run)))
    assert verdicts[0] is False
    assert [event.type for event in await logged(one, run.id)][-2:] == [
        "hook_received",
        "hook_disposed",
    ]


async def test_payload_is_refused_if_the_hook_goes_between_the_look_and_the_write(
    one, other, verdicts
):
    run = await owned_run(one, one.id, token="t")
    verdicts.before = lambda: one.call(flush(run, dispose(run)))
    with pytest.raises(HookNotFoundError):
        await other.call(send("t", "late"))
    assert (await reading.run(one, run.id)).mail_end == 0


async def test_two_senders_who_looked_at_one_moment_get_a_place_each(one, other, verdicts):
    run = await owned_run(one, token="t")
    verdicts.before = lambda: other.call(send("t", "first"))
    await one.call(send("t", "second"))
    flushed = await one.call(flush(run))
    assert [each.event.resume_id for each in flushed.inbox.messages] == ["first", "second"]


async def test_token_that_is_claimed_between_the_look_and_the_write_has_one_holder(
    one, other, verdicts
):
    slow, quick = await owned_run(one, one.id), await owned_run(other, other.id)
    verdicts.before = lambda: other.call(flush(quick, create("t", "quick")))
    flushed = await one.call(flush(slow, create("t", "slow")))
    assert [event.type for event in flushed.events] == ["hook_conflict"]
    assert (await reading.token(one, "t")).run_id == quick.id


async def test_payload_that_gets_its_locks_after_a_timers_deadline_is_accepted_after_it(
    one, other, rival, monkeypatch
):
    monkeypatch.setattr(checked, "_SLACK", 3600 * SECOND)  # so only the deadline can fail it
    run = await owned_run(one, token="t")
    deadline = one.clock.now() + SECOND
    await one.call(flush(run, applied=run.length, deadline=deadline))
    assert await rival.lock("tokens", "token", "t")
    sent = asyncio.ensure_future(other.call(send("t", "id")))
    await rival.until_waited_for()
    await until(lambda: one.clock.now() > deadline + SECOND // 10)
    await rival.commit()
    await sent
    (message,) = (await one.call(flush(run))).inbox.messages
    assert message.accepted_at >= deadline


async def test_more_own_runs_than_are_remembered_are_all_written(one, monkeypatch):
    monkeypatch.setattr(bounds, "CACHED_ROWS", 4)
    await one.call(renewal(one.id))
    run_ids = await together(one, *(start(owner=one.id) for _ in range(20)))
    runs = [await reading.run(one, run_id) for run_id in run_ids]
    await together(one, *(flush(run, create(run.id, "hook")) for run in runs))
    assert [(await reading.token(one, run.id)).run_id for run in runs] == run_ids
