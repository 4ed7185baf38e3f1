import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import tarry
from tests.support.waiting import result, types, until

wf = tarry.Workflows(namespace="shop")


@dataclass
class Approval(tarry.BaseHook):
    approved: bool
    note: str = ""
    by: datetime | None = None


@wf.workflow
async def approve(token: str) -> Approval:
    async with Approval.wait(token=token) as hook:
        return await hook


@wf.workflow
async def echo(first: Decimal, /, *rest: int, flag: bool = False, **others: str):
    return [first, rest, flag, others]


@wf.workflow
async def doomed():
    raise ValueError("out of stock")


async def test_start_resume_and_show(cli, store):
    async with tarry.Worker(wf, store):
        run_id = (await cli("start", cli.app(wf), "approve", '{"token": "t"}')).stdout.strip()
        payload = '{"approved": true, "by": "2030-01-02T03:04:05Z"}'
        assert (await cli("resume", "t", payload, "--wait", "20s")).stdout == f"{run_id}\n"
        decision = await result(tarry.get_run(run_id, Approval))
    assert decision == Approval(True, "", datetime(2030, 1, 2, 3, 4, 5, tzinfo=UTC))
    shown = await cli.json("show", run_id)
    assert (shown["status"], shown["result"]["approved"]) == ("completed", True)
    assert "hook_received" in [event["type"] for event in shown["events"]]


async def test_start_waits_for_the_result_and_binds_every_kind_of_parameter(local):
    given = '{"first": 19.99, "rest": [1, 2], "flag": true, "colour": "red"}'
    async with tarry.Worker(wf, local.store):
        ran = await local("start", local.app(wf), "shop/echo", given, "--wait")
    assert json.loads(ran.stdout.splitlines()[1]) == ["19.99", [1, 2], True, {"colour": "red"}]


async def test_waiting_for_a_run_that_fails_exits_1(local):
    async with tarry.Worker(wf, local.store):
        ran = await local("start", local.app(wf), "doomed", "--wait", code=1)
        ended = await local.json("start", local.app(wf), "doomed", "--wait", code=1)
    assert "failed with ValueError: out of stock" in ran.stderr
    assert (ended["status"], ended["error"]["message"]) == ("failed", "out of stock")


async def test_start_options_reach_the_run(local):
    words = ("start", local.app(wf), "doomed", "--key", "k", "--attr", "a=b=c", "--delay", "1h")
    first = await local.json(*words)
    assert await local.json(*words) == first
    shown = await local.json("show", first["run_id"])
    assert (shown["key"], shown["attributes"]) == ("k", {"a": "b=c"})
    assert [wait["kind"] for wait in shown["waiting_for"]] == ["start"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_json_comes_from_a_file_or_standard_input(local, tmp_path, encoding):
    data = '{"token": "Zoë"}\r\n'.encode(encoding)
    (tmp_path / "given.json").write_bytes(data)
    for source in ("@given.json", "-"):
        started = await local.json("start", local.app(wf), "approve", source, stdin=data)
        assert (await local.json("show", started["run_id"]))["arguments"] == {"token": "Zoë"}


async def test_json_in_a_legacy_encoding_is_refused(local):
    data = '{"token": "Zoë"}'.encode("cp1252")
    assert "not UTF-8" in await local.refusal("start", local.app(wf), "approve", "-", stdin=data)


async def test_a_file_app_imports_its_neighbours_and_keeps_its_prints_off_the_output(
    local, tmp_path
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text("import tarry\nwf = tarry.Workflows()")
    (tmp_path / "code" / "signal.py").write_text(
        "from neighbour import wf\nprint('loading')\n@wf.workflow\nasync def flow(): ...\n"
        "if __name__ == '__main__': raise SystemExit(9)"
    )
    assert "run_id" in await local.json("start", "code/signal.py:wf", "flow")


async def test_a_payload_that_does_not_fit_is_refused_and_the_run_keeps_waiting(cli, store):
    async with tarry.Worker(wf, store):
        run = await tarry.start(approve, "t")
        await tarry.get_hook_by_token("t", wait=20)
        for payload, cause in [
            ("{}", "payload.approved is missing"),
            ("true", "not an object"),
            ('{"approved": "perhaps"}', "payload.approved is not a valid boolean"),
            ('{"approved": true, "ntoe": "x"}', "no field 'ntoe'"),
            ('{"approved": true, "by": "01/02/2030"}', "payload.by"),
        ]:
            assert cause in await cli.refusal("resume", "t", payload)
        assert await types(run, "hook") == ["hook_created"]


async def test_a_resume_id_makes_the_command_safe_to_repeat(local):
    words = ("resume", "t", '{"approved": true}', "--id", "evt_1", "--wait", "1h")
    async with tarry.Worker(wf, local.store):
        run = await tarry.start(approve, "t")
        first = await local.json(*words)
        await result(run)
        assert await local.json(*words) == first
        assert (await types(run)).count("hook_received") == 1
    assert "another payload" in await local.refusal("resume", "t", "{}", "--id", "evt_1")
    assert "has ended" in await local.refusal("resume", "t", "{}")


async def test_resume_waits_for_a_hook_that_is_not_there_yet(local, monkeypatch):
    from tarry.client import sending

    waiting, real = [], sending.get_hook_by_token
    monkeypatch.setattr(sending, "get_hook_by_token", lambda *a: waiting.append(a) or real(*a))
    async with tarry.Worker(wf, local.store):
        resuming = asyncio.ensure_future(
            local("resume", "t", '{"approved": false}', "--wait", "20")
        )
        await until(lambda: waiting)
        run = await tarry.start(approve, "t")
        await resuming
        assert await result(run) == Approval(False)
