"""A request that the database keeps refusing fails alone."""

import asyncio

import pytest

import tarry
from tarry.actors.run import actor
from tarry.model.events import decode_event
from tarry.store import reading
from tarry.store.failures import RefusedError, UnavailableError
from tests.hooks.support import Note, life, outcome, owner, started
from tests.store.support import owned_run, send, start, together
from tests.support.databases import query, refuse_rows
from tests.support.waiting import result


@pytest.fixture
def store(blank_store):
    return blank_store


@pytest.mark.parametrize("refused", [{0}, {20}, {3, 4, 17}, set(range(21))], ids=len)
async def test_the_others_in_its_commit_go_through_in_order(one, store, refused):
    run = await owned_run(one, token="t")
    await refuse_rows(store, "resumes", "NEW.resume_id LIKE 'bad%'")
    ids = [f"bad {n}" if n in refused else f"good {n}" for n in range(21)]
    answers = await together(one, *(send("t", resume_id) for resume_id in ids))
    assert {n for n, answer in enumerate(answers) if isinstance(answer, RefusedError)} == refused
    assert "refused by the test" in str(answers[min(refused)])
    mail = await query(store, "SELECT event FROM tarry.mail ORDER BY seq")
    good = [resume_id for resume_id in ids if resume_id.startswith("good")]
    assert [decode_event(event).resume_id for (event,) in mail] == good
    assert (await reading.run(one, run.id)).mail_end == len(good)


async def test_an_outage_in_the_middle_of_a_split_fails_all_that_is_left(one):
    fates, answers = [RefusedError(), UnavailableError()], []
    one.backend.transact = lambda work, done: one.soon(done, fates.pop(0))
    for _ in range(4):
        one.submit(start(), answers.append)
    await one.close()
    assert [type(answer) for answer in answers] == [UnavailableError] * 4


async def test_a_run_whose_flush_is_refused_waits_and_holds_up_no_other(wf, worker, store):
    @wf.workflow
    async def flow(token: str) -> str:
        return (await Note.wait(token)).text

    async with worker():
        await refuse_rows(store, "tokens", "NEW.token = 'bad'")
        runs = await asyncio.gather(*(tarry.start(flow, token) for token in ("a", "bad", "b")))
        for token in "ab":
            await Note(token).resume(token, wait=20)
        assert [await result(run) for run in runs[::2]] == ["a", "b"]
        assert (await runs[1].status(), await life(runs[1])) == ("pending", [])


@pytest.mark.parametrize("raises", [False, True])
async def test_a_final_drain_that_keeps_failing_is_left_out_and_the_run_ends(
    wf, worker, store, monkeypatch, caplog, raises
):
    begun, finish = asyncio.Event(), asyncio.Event()

    @wf.step
    async def work() -> None:
        begun.set()
        await finish.wait()

    @wf.workflow
    async def flow() -> str:
        Note.wait("retained", retain="1h")
        async with Note.wait("disposed", retain="1h"):
            await work()
        Note.wait("bad")
        if raises:
            raise KeyError("the body's own")
        return "the body's own"

    @wf.workflow
    async def rival(token: str) -> bool:
        return await Note.wait(token).get_conflict() is not None

    monkeypatch.setattr(actor, "pause_after", lambda failures: 0)
    async with worker():
        await refuse_rows(store, "tokens", "NEW.token = 'bad'")
        run = await started(flow, hooks=2)
        await begun.wait()
        await Note().resume("disposed")
        finish.set()
        ended = await outcome(run)
        assert (ended.args[0] if raises else ended) == "the body's own"
        assert (await life(run))[2:] == ["received disposed", "failed" if raises else "completed"]
        assert (await run.events())[-1].untaken == 1
        assert await owner("bad") == "unknown"
        held = [await result(await tarry.start(rival, each)) for each in ("retained", "disposed")]
        assert held == [True, False]
    assert "refused by the test" in caplog.text
    assert f"hook_events_dropped run_id='{run.run_id}'" in caplog.text
