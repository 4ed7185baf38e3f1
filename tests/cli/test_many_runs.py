"""Acting on the runs of a filter, and what the commands say of it."""

import asyncio
import os
import pty

import pytest

import tarry
from tarry.model import bounds
from tests.support.commands import process
from tests.support.composing import Note, failure, listed
from tests.support.waiting import result, until_logged
from tests.web import scenes


async def fleet(count, **attributes):
    flow = scenes.nap.with_options(attributes=attributes)
    return await asyncio.gather(*(tarry.start(flow, 3600) for _ in range(count)))


async def statuses(**filters):
    return {info.status for info in await listed(**filters)}


async def test_each_command_takes_the_matching_runs_that_it_is_for(cli, store, monkeypatch):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", 16)
    red = "--attr", "team = red"
    async with tarry.connect(store):
        reds, _ = await fleet(120, team="red"), await fleet(3, team="blue")
        await reds[0].terminate()

        dry = await cli("pause", *red, "--dry-run")
        assert set(dry.stdout.split()) == {run.run_id for run in reds[1:]}
        assert "Would pause 119 runs" in dry.stderr
        assert "would pause 119 runs, and there is no terminal" in await cli.refusal("pause", *red)
        assert await statuses() == {"pending", "cancelled"}

        for command, count, left in [
            ("pause", 119, {"paused", "cancelled"}),
            ("unpause", 119, {"pending", "cancelled"}),
            ("terminate", 119, {"cancelled"}),
            ("cancel", 0, {"cancelled"}),
            ("delete", 120, set()),
        ]:
            assert len(await cli.json(command, *red, "--yes")) == count
            assert await statuses(attributes={"team": "red"}) == left
        assert [info.status for info in await listed()] == ["pending"] * 3


async def test_failed_runs_are_listed_as_they_failed_and_retried_together(cli, store):
    async with tarry.Worker(scenes.wf, store):
        runs = [await tarry.start(scenes.fails_on, f"t{n}") for n in range(5)]
        for n in (3, 0, 4, 1, 2):
            await Note().post(f"t{n}")
            await failure(runs[n])
        first = await cli.json("runs", "--status", "failed", "--limit", "3")
        rest = await cli.json("runs", "--status", "failed", "--after", first[-1]["run_id"])
        assert [e["run_id"] for e in first + rest] == [runs[n].run_id for n in (2, 1, 4, 0, 3)]

        scenes.outages.extend(["down"] * 3)
        sagas = [await tarry.start(scenes.saga) for _ in range(3)]
        await asyncio.gather(*map(failure, sagas))
        assert "force" in (await cli("retry", "--workflow", "saga", "-y", code=1)).stderr
        await cli("retry", "--workflow", "saga", "-y", "--force")
        assert [await result(run) for run in sagas] == ["charged"] * 3
        assert "Earlier logs  0 to 0" in (await cli("show", sagas[0].run_id)).stdout
        assert "refund" in (await cli("show", sagas[0].run_id, "--log", "0")).stdout
        assert "has no log 2" in await cli.refusal("show", sagas[0].run_id, "--log", "2")


@pytest.mark.parametrize("answer", ["y", "n"])
async def test_it_asks_at_a_terminal_and_spares_what_has_changed(sqlite_store, tmp_path, answer):
    keyboard, terminal = pty.openpty()
    command = "terminate", "--status", "pending", "--store", sqlite_store
    async with tarry.connect(sqlite_store):
        first, second = await fleet(2)
        async with process(*command, cwd=tmp_path, stdin=terminal) as child:
            await child.stderr.readuntil(b"Terminate 2 runs?")
            await first.pause()
            (late,) = await fleet(1)
            os.write(keyboard, f"{answer}\n".encode())
            assert await child.wait() == (1 if answer == "y" else 130)
        ended = "cancelled" if answer == "y" else "pending"
        assert [await run.status() for run in (first, second, late)] == ["paused", ended, "pending"]
    for each in (keyboard, terminal):
        os.close(each)


async def test_an_action_that_changes_nothing_says_so(local):
    async with tarry.connect(local.store):
        one, other = (run.run_id for run in await fleet(2))
    for command, run_id, says in [
        ("unpause", one, "was not paused"),
        ("pause", one, "paused"),
        ("pause", one, "was already paused"),
        ("cancel", one, "cancel requested"),
        ("terminate", one, "was already cancelled"),
        ("terminate", other, "terminated"),
        ("cancel", other, "was already terminated"),
    ]:
        assert (await local(command, run_id)).stdout == f"{run_id} {says}\n"
    assert [each["terminated"] for each in await local.json("runs")] == [True, False]
    assert "not both" in await local.refusal("cancel", one, "--status", "running")


async def test_resume_and_start_read_json_as_it_is_meant(cli, store):
    async with tarry.Worker(scenes.wf, store):
        coded, claim = await tarry.start(scenes.coded), await tarry.start(scenes.claim)
        for run in (coded, claim):
            await until_logged(run, "hook_created")
        skipped = await cli("resume", "code", '{"code": "abc"}', "--id", "r1", code=1)
        assert "code: Value error, a code has only digits" in skipped.stderr
        assert "only digits" in (await cli("hooks", "code", "--id", "r1", code=1)).stdout
        for due in ('"20300131"', "20300131", '"203001310900"'):
            refusal = await cli.refusal("resume", "claim", f'{{"amount": 1, "due": {due}}}')
            assert "several readings" in refusal
        await cli("resume", "claim", '{"amount": 12.50, "due": 1896048000}')
        assert "Decimal('12.50'), count=1, due=datetime.datetime(2030, 1, 31" in await result(claim)
        arguments = '{"amount": 1.10, "priority": 2}'
        started = await cli.json("start", cli.app(scenes.wf), "order", arguments, "--wait")
        assert started["result"] == "1.10 HIGH a default"


async def test_a_repeated_filter_is_refused_and_a_dry_run_is_true(local):
    async with tarry.connect(local.store):
        (run,) = await fleet(1)
    twice = await local("terminate", "--status", "pending", "--status", "paused", "--yes", code=2)
    assert "takes one value" in twice.stderr
    dry = await local("delete", run.run_id, "--dry-run")
    assert (dry.stdout, "is not one to delete" in dry.stderr) == ("", True)


async def test_a_payload_that_its_run_never_took_is_not_called_received(cli, store):
    async with tarry.Worker(scenes.wf, store):
        run = await tarry.start(scenes.chatty, "t")
        await Note().resume("t", resume_id="early", wait=20)
        await until_logged(run, "hook_received")
        await run.pause()
        assert "yet to look" in (await cli("resume", "t", "{}", "--id", "late")).stderr
        await run.terminate()
    assert "accepted for run" in (await cli("hooks", "t", "--id", "early")).stdout
    assert "never took it" in (await cli("hooks", "t", "--id", "late", code=1)).stdout


@pytest.mark.parametrize("disposes", [True, False])
async def test_nor_is_one_that_it_logged_and_left(wf, local, disposes):
    @wf.workflow
    async def flow() -> None:
        hook = Note.wait("t")
        async with Note.wait("go") as go, Note.wait("deaf"):
            await go
        await hook
        if disposes:
            hook.dispose()

    async with tarry.Worker(wf, local.store):
        run = await tarry.start(flow)
        for token, resume_id in ("t", "a"), ("t", "b"), ("t", "c"), ("deaf", "e"), ("go", "d"):
            await Note().resume(token, resume_id, wait=20)
        await result(run)
    for token, resume_id, code in ("t", "a", 0), ("t", "b", 1), ("t", "c", 1), ("go", "d", 0):
        said = await local("hooks", token, "--id", resume_id, code=code)
        assert ("never took it" in said.stdout) == bool(code)
