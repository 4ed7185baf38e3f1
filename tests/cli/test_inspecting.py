import json
from dataclasses import dataclass

import tarry
import tarry.testing
from tests.support.waiting import result, until_logged

wf = tarry.Workflows()
HOSTILE = "a\x1b[2J\x9b\r\nforged\u202e[bold]x[/bold]"
ESCAPED = r"a\x1b[2J\x9b\r\nforged\u202e[bold]x[/bold]"


@dataclass
class Note(tarry.BaseHook):
    text: str


@wf.workflow
async def listen(token: str) -> str:
    async with Note.wait(token=token, metadata={"for": token}) as hook:
        return (await hook).text


@wf.workflow
async def fail(message: str):
    raise ValueError(message)


async def listening(token, **options):
    run = await tarry.start(listen.with_options(**options), token)
    await tarry.get_hook_by_token(token, wait=20)
    return run


async def failed(message, **options):
    run = await tarry.start(fail.with_options(**options), message)
    await until_logged(run, "run_failed")
    return run


async def test_runs_filters_and_pages(cli, store):
    async with tarry.Worker(wf, store):
        first = await listening("a", attributes={"team": "red"}, key="k")
        second = await listening("b", attributes={"team": "blue"})
        third = await failed("no", attributes={"team": "red"})

    async def listed(*words):
        return [tarry.get_run(each["run_id"]) for each in await cli.json("runs", *words)]

    assert await listed() == [third, second, first]
    assert await listed("--status", "failed") == [third]
    assert await listed("--workflow", "listen") == [second, first]
    assert await listed("--attr", "team=red", "--status", "running") == [first]
    assert await listed("--key", "k") == [first]
    assert await listed("--workflow", "other") == []
    assert await listed("--after", third.run_id, "--limit", "1") == [second]
    ran = await cli("runs", "--limit", "2")
    assert [line.split()[0] for line in ran.stdout.splitlines()[1:]] == [
        third.run_id,
        second.run_id,
    ]
    assert f"--after {second.run_id}" in ran.stderr


async def test_a_run_id_may_be_a_unique_prefix_in_either_case(cli, store):
    async with tarry.connect(store):
        ids = [(await tarry.start(fail, "x")).run_id for _ in range(2)]
    shared = ids[0][: next(n for n in range(26) if ids[0][n] != ids[1][n])]
    assert (await cli.json("show", ids[1][: len(shared) + 1].lower()))["run_id"] == ids[1]
    ambiguous = await cli.refusal("show", shared)
    assert ids[0] in ambiguous and ids[1] in ambiguous
    for pattern in ("%", "0_", "Z"):
        assert "There is no run" in await cli.refusal("show", pattern)
    assert "empty" in await cli.refusal("show", " ")


async def test_show_says_what_a_run_waits_for_and_what_has_arrived(local):
    async with tarry.Worker(wf, local.store):
        run = await listening("order:7")
    assert "a payload for the token order:7" in (await local("show", run.run_id)).stdout
    await local("resume", "order:7", '{"text": "paid"}', "--id", "evt_9")
    shown = (await local("show", run.run_id)).stdout
    assert "a worker that has listen" in shown
    assert 'hook_received order:7 resume_id="evt_9" payload={"text": "paid"}' in shown


async def test_show_cuts_long_values_for_people_and_never_for_programs(local):
    async with tarry.Worker(wf, local.store):
        run = await listening("t")
        await Note("x" * 1000).resume("t")
        await result(run)
    assert "x" * 1000 not in (await local("show", run.run_id)).stdout
    assert "x" * 1000 in (await local("show", run.run_id, "--full")).stdout
    shown = await local.json("show", run.run_id, "--from", "1", "--limit", "2")
    assert shown["result"] == "x" * 1000
    assert [event["seq"] for event in shown["events"]] == [1, 2]


async def test_hooks_says_who_holds_a_token_and_whether_a_payload_arrived(cli, store):
    async with tarry.Worker(wf, store):
        run = await listening("order:1")
        await listening("user:1")
        await Note("early").post("order:2", resume_id="evt_2")
    await cli("resume", "order:1", '{"text": "hi"}', "--id", "evt_1")
    listed = await cli.json("hooks", "--prefix", "order:")
    assert [(each["token"], each["state"], each["run_id"]) for each in listed] == [
        ("order:1", "live", run.run_id),
        ("order:2", "held", None),
    ]
    assert '{"text": "early"}' in (await cli("hooks", "order:2")).stdout
    assert run.run_id in (await cli("hooks", "order:1", "--id", "evt_1")).stdout
    assert "is held" in (await cli("hooks", "order:2", "--id", "evt_2")).stdout
    assert "not arrived" in (await cli("hooks", "order:1", "--id", "evt_2", code=1)).stdout
    assert "No hook has claimed" in await cli.refusal("hooks", "order:3")


async def test_health_exits_1_while_runs_have_no_worker(cli, store):
    async with tarry.Worker(wf, store) as worker:
        await listening("t")
        assert worker.store.id in (await cli("health")).stdout
    assert "No live worker can take the runs of: listen" in (await cli("health", code=1)).stdout


async def test_an_export_has_a_line_for_each_run_and_replays(local, tmp_path):
    async with tarry.Worker(wf, local.store):
        ids = [(await listening("t")).run_id, (await failed("no")).run_id]
    exported = (await local("export", *ids)).stdout
    assert [json.loads(line)["run_id"] for line in exported.splitlines()] == ids
    (tmp_path / "runs.jsonl").write_text(exported)
    await tarry.testing.replay(wf, tmp_path / "runs.jsonl")


async def test_users_text_cannot_steer_the_terminal_or_forge_a_line(local):
    async with tarry.Worker(wf, local.store):
        waiting = await listening(HOSTILE, attributes={HOSTILE: HOSTILE}, key=HOSTILE)
        broken = await failed(HOSTILE)
    await local("cancel", waiting.run_id, "--reason", HOSTILE)
    for words in (
        ["runs"],
        ["hooks"],
        ["hooks", HOSTILE],
        ["show", waiting.run_id],
        ["show", broken.run_id, "--full"],
    ):
        lines = (await local(*words)).stdout_bytes.decode().split("\n")
        assert any(ESCAPED in line for line in lines)
        assert all(line.isprintable() and not line.startswith("forged") for line in lines)
        assert (await local(*words, "--json")).stdout.removesuffix("\n").isprintable()
    assert (await local.json("hooks"))[0]["token"] == HOSTILE
    assert (await local.refusal("runs", HOSTILE)).isprintable()
