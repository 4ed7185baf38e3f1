"""What every backend must do. A new one joins by way of the `store` fixture."""

import asyncio
from functools import cache
from typing import get_args, get_type_hints

import pytest
from msgspec.structs import astuple

import tarry
from tarry.model import events
from tarry.model.commands import DisposeHook
from tarry.model.durations import Span
from tarry.store import reading
from tarry.store.custody import Fence, Stale
from tarry.store.rows import RunRow, ShapeRow
from tarry.store.rules.leases import Reap
from tarry.store.rules.ownership import Retake
from tarry.store.rules.releasing import Release
from tarry.store.waking.notices import Replied
from tests.store.support import (
    HOUR,
    Apply,
    create,
    flush,
    logged,
    owned_run,
    renewal,
    send,
    start,
    take,
    together,
)
from tests.support.databases import TABLES
from tests.support.waiting import until

hints_of = cache(get_type_hints)
AWKWARD = "'; --\"\\ %_ $1 :name {a,b} NULL é\U0001f600\n"


def sample_row(table, number, version):
    def value(place, hint):
        kinds, salt = (hint, *get_args(hint)), number + (place >= table.key_width) * version
        if type(None) in kinds and salt % 3 == 0:
            return None
        if int in kinds:
            return (-1) ** salt * (2**62 + salt)
        return bytes([0, 255, salt]) * (salt % 4) if bytes in kinds else f"{AWKWARD}{salt}"

    hints = hints_of(table)
    return table(*(value(place, hints[name]) for place, name in enumerate(table.__struct_fields__)))


@pytest.mark.parametrize("count", [1, 3, 131])
async def test_rows_of_every_table_come_back_as_written(one, other, count):
    @cache
    def rows(version):
        made = [sample_row(table, n, version) for table in TABLES for n in range(count)]
        return {(type(row), row.key_of(astuple(row))): row for row in made}

    keys = {table: [key for kind, key in rows(0) if kind is table] for table in TABLES}

    def load(tx):
        return [row for table in TABLES for row in tx.get_all(table, keys[table])]

    def write(version):
        def rule(tx):
            load(tx)
            for (table, key), row in rows(version or 0).items():
                tx.delete(table, key) if version is None else tx.add(key, row)

        return Apply(rule)

    for version in (0, 1, None):
        await one.call(write(version))
        expected = [] if version is None else list(rows(version).values())
        assert await other.call(Apply(load)) == expected


async def test_keys_that_differ_only_in_case_space_or_accents_are_different(one):
    tokens = ["a", "A", "a ", "\u00e9", "e\u0301", "1", "01", "1.0", "x" * 1024]
    run = await owned_run(one)
    answer = await one.call(flush(run, *(create(token, token) for token in tokens)))
    assert [event.type for event in answer.events] == ["hook_created"] * len(tokens)
    assert [(await reading.token(one, token)).hook_id for token in tokens] == tokens


async def test_requests_that_arrive_together_share_a_commit_in_order(one):
    run = await owned_run(one, token="t")
    before, one.halves_bursts = one.commits, False
    await together(one, *(send("t", f"id-{n}") for n in range(200)))
    assert one.commits == before + 1
    inbox = (await one.call(Retake("w", run.id))).inbox
    assert [each.event.resume_id for each in inbox.messages] == [f"id-{n}" for n in range(200)]


async def test_refused_or_broken_request_spares_its_batch_and_leaves_no_trace(one, other):
    def half_done(tx):
        tx.add("half", ShapeRow("half", "{}"))
        raise KeyError

    first, last = start(), start()
    answers = await together(one, first, send("nobody", "id"), Apply(half_done), last)
    assert [answers[0], answers[3]] == [first.run.run_id, last.run.run_id]
    assert [type(each) for each in answers[1:3]] == [tarry.HookNotFoundError, tarry.StoreError]
    assert await other.call(Apply(lambda tx: tx.get(ShapeRow, "half"))) is None
    assert (await reading.run(other, last.run.run_id)).status == "pending"


async def test_cancelled_caller_does_not_take_its_batch_down(one):
    transact = one.backend.transact

    def cancel_one_meanwhile(work, done):
        transact(work, done)
        calls[0].cancel()

    one.backend.transact = cancel_one_meanwhile
    calls = [asyncio.ensure_future(one.call(start())) for _ in range(3)]
    for run_id in await asyncio.gather(*calls[1:]):
        assert (await reading.run(one, run_id)).id == run_id
    assert calls[0].cancelled()


async def test_cancelled_reader_does_not_disturb_the_next(one):
    run_id = await one.call(start())
    reads = [asyncio.ensure_future(reading.run(one, run_id)) for _ in range(2)]
    await asyncio.sleep(0)
    reads[0].cancel()
    assert (await reads[1]).id == run_id


async def test_two_writers_never_lose_each_others_changes(one, other):
    run_id = await one.call(start())

    def count(tx):
        tx.get(RunRow, run_id).applied += 1

    async def keep_counting(store):
        for _ in range(40):
            await store.call(Apply(count))

    await asyncio.gather(keep_counting(one), keep_counting(other))
    assert (await reading.run(one, run_id)).applied == 80


async def test_contested_token_gets_one_owner(one, other):
    ours, theirs = await owned_run(one, "a"), await owned_run(other, "b")
    for token in map(str, range(10)):
        ours, theirs = await reading.run(one, ours.id), await reading.run(one, theirs.id)
        answers = await asyncio.gather(
            one.call(flush(ours, create(token, "ours"))),
            other.call(flush(theirs, create(token, "theirs"))),
        )
        outcomes = sorted(answer.events[0].type for answer in answers)
        assert outcomes == ["hook_conflict", "hook_created"]


async def test_contested_start_key_makes_one_run(one, other):
    for key in map(str, range(10)):
        first, second = await asyncio.gather(one.call(start(key=key)), other.call(start(key=key)))
        assert first == second


async def test_resume_id_is_claimed_once_whoever_sends_it(one, other):
    run = await owned_run(one, token="t")
    await asyncio.gather(one.call(send("t", "id")), other.call(send("t", "id")))
    with pytest.raises(tarry.HookResumeConflictError):
        await other.call(send("t", "id", "another payload"))
    assert (await reading.run(one, run.id)).mail_end == 1


async def test_request_whose_answer_was_lost_can_be_repeated(one):
    run = await owned_run(one, token="t")
    for request in (start(), send("t", "id", id_is_new=True)):
        answer = await one.call(request)
        request.repeated = True
        assert await one.call(request) == answer
    assert (await reading.run(one, run.id)).mail_end == 1


async def test_each_due_run_goes_to_one_worker(one, other):
    due = await together(one, *(start() for _ in range(40)))
    await one.call(start(delay=Span(HOUR)))
    await together(one, renewal("a"), renewal("b"))
    shares = await asyncio.gather(one.call(take("a", 25)), other.call(take("b", 25)))
    rest = await one.call(take("a"))
    assert sorted(each.run.id for share in (*shares, rest) for each in share) == sorted(due)


async def test_worker_that_is_not_a_member_takes_nothing(one):
    await one.call(start())
    assert await one.call(take("stranger")) == []


async def test_writes_under_an_old_epoch_change_nothing(one, other):
    stale = await owned_run(one, "a", token="t")
    await together(other, Reap("a"), renewal("b"))
    (taken,) = await other.call(take("b"))
    before = await logged(one, stale.id)

    dispose = DisposeHook(f"{stale.id}.hook", "t", 0, None)
    late = flush(stale, dispose, facts=[events.RunStarted(0, 0)])
    assert await one.call(late) == Stale()
    await one.call(Release(Fence.of(stale), None))
    assert await one.call(Retake("a", stale.id)) == Stale()

    assert await reading.run(one, stale.id) == taken.run
    assert await logged(one, stale.id) == before
    assert (await reading.token(one, "t")).live


async def test_only_the_lease_that_was_seen_is_reaped_and_its_worker_learns_of_it(one, other):
    run = await owned_run(one, "a")
    renewed = await one.call(renewal("a", lease=-1))
    await other.call(Reap("a", renewed.before))
    assert (await reading.run(one, run.id)).owner == "a"
    await other.call(Reap("a", renewed.until))
    assert (await reading.run(one, run.id)).owner is None
    assert (await one.call(renewal("a"))).before is None


async def test_run_released_with_unread_mail_is_due_at_once(one, other):
    run = await owned_run(one, token="t")
    await other.call(send("t", "id"))
    await one.call(Release(Fence.of(run), None))
    (taken,) = await other.call(take("w"))
    assert [each.event.resume_id for each in taken.inbox.messages] == ["id"]


async def test_long_log_reads_back_in_order(one, other):
    run = await owned_run(one)
    facts = [events.StepCompleted(0, 0, op, "step", wire) for op, wire in enumerate([b"x"] * 5000)]
    facts[100].result = bytes(3 * 2**20)
    await one.call(flush(run, facts=facts))
    assert (await logged(other, run.id))[1:] == facts


async def test_notices_reach_another_process_after_the_commit(one, other):
    heard = []
    keys = [f"{n:026}" for n in range(600)]  # more than one message holds
    for key in keys:
        other.switchboard.listen(Replied, key, heard.append)
    if other.backend.is_distant:  # it makes up a notice for each, once it can hear them
        await until(lambda: len(heard) == len(keys))
        heard.clear()
    await one.call(Apply(lambda tx: [tx.notify(Replied(key, b"secret")) for key in keys]))
    await until(lambda: len(heard) >= len(keys))
    assert sorted(heard, key=lambda each: each.key) == [Replied(key, None) for key in keys]


async def test_closing_finishes_what_was_submitted_and_refuses_the_rest(one, other):
    request, answers = start(), []
    one.submit(request, answers.append)
    await one.close()
    assert answers == [(await reading.run(other, request.run.run_id)).id]
    with pytest.raises(tarry.StoreError, match="closed"):
        await one.call(start())
