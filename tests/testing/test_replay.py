import asyncio
import base64
import json

import pytest

import tarry
from tarry.client import checking
from tarry.codec.wire import pack
from tarry.errors import ReplayDivergenceError
from tarry.store import reading
from tarry.testing import Environment, replay
from tests.support.composing import Note, cancellation, failure, listed
from tests.support.waiting import result, until_logged


def deploy(calls, amount=30, guard=False):
    app = tarry.Workflows()

    @app.step(max_retries=0)
    async def call(what: str) -> None:
        calls.append(what)
        if what == "fail" and calls.count("fail") == 1:
            raise OSError

    @app.workflow
    async def child() -> None: ...

    @app.workflow
    async def order(token: str, turn: int = 0) -> str:
        inbox = Note.wait(token)
        await call(f"{Note.wait().token} {tarry.uuid4()} {tarry.now()}")
        await (await tarry.start(child)).return_value()
        await tarry.set_attributes(turn=str(turn))
        await call(f"charge {amount if not guard or tarry.patched('price') else 30}")
        try:
            async with asyncio.timeout(86400):
                text = (await inbox).text
        except asyncio.CancelledError:
            await call("refund")
            raise
        if text == "continue":
            await tarry.continue_as_new(token, turn + 1)
        await call(text)
        return text

    return app, order


async def export(client, path, *runs, indent=None):
    rows = [await reading.run(client.store, run.run_id) for run in runs]
    lines = [json.dumps(await checking.export(client.store, row), indent=indent) for row in rows]
    path.write_text("\n".join(lines) + "\n")
    return path


async def waiting_run(order, token):
    run = await tarry.start(order, token)
    await until_logged(run, "wait_created")
    return run


async def test_runs_in_every_state_replay_without_a_step_or_a_store(worker, tmp_path):
    calls = []
    app, order = deploy(calls)
    async with worker(app) as one:
        names = ("waiting", "done", "continue", "fail", "cancel", "terminate")
        runs = {name: await waiting_run(order, name) for name in names}
        for name in ("done", "continue", "fail"):
            await Note(name).resume(name)
        await runs["cancel"].cancel()
        await runs["terminate"].terminate()
        await asyncio.gather(result(runs["done"]), failure(runs["fail"]))
        await cancellation(runs["cancel"])
        await until_logged(runs["continue"], "hook_carried")
        await until_logged(runs["continue"], "wait_created")
        pending = await tarry.start(order.with_options(delay="1h"), "pending")
        paths = [await export(one, tmp_path / "all.jsonl", pending, *await listed())]
        await runs["fail"].retry()
        await result(runs["fail"])
        paths.append(await export(one, tmp_path / "each.json", *runs.values(), indent=2))
        for run in runs.values():
            row = await reading.run(one.store, run.run_id)
            await checking.check_stored(one.store, row, order)
            with pytest.raises(ReplayDivergenceError, match=run.run_id):
                await checking.check_stored(one.store, row, deploy(calls, amount=31)[1])
    calls.clear()
    for path in paths:
        await replay(deploy(calls)[0], path)
    assert calls == []


@pytest.fixture
async def exported(tmp_path):
    app, order = deploy([])
    async with Environment(app) as env:
        run = await waiting_run(order, "t")
        return await export(env, tmp_path / "runs.jsonl", *await listed(status="completed"), run)


async def test_a_change_is_named_with_its_line_unless_it_is_patched(exported):
    with pytest.raises(ReplayDivergenceError, match=r"charge 30.*charge 31.*test_replay\.py:\d+"):
        await replay(deploy([], amount=31)[0], exported)
    await replay(deploy([], amount=31, guard=True)[0], str(exported))


async def test_a_patch_that_was_taken_is_in_the_export(tmp_path):
    app, order = deploy([], amount=31, guard=True)
    async with Environment(app) as env:
        path = await export(env, tmp_path / "run.json", await waiting_run(order, "t"))
    await replay(app, path)
    await replay(deploy([], amount=31)[0], path)
    with pytest.raises(ReplayDivergenceError):
        await replay(deploy([])[0], path)


async def test_a_workflow_that_is_gone_is_named(exported):
    with pytest.raises(ValueError, match="'child', which is not defined"):
        await replay(tarry.Workflows(), exported)


@pytest.mark.parametrize(
    "damage",
    [
        {"format": 3},
        {"events": "!"},
        {"events": "AAAA"},
        {"events": base64.b64encode(pack([])).decode()},
        {"applied": "many"},
        {"patches": 5},
        {"run_id": None},
        {"workflow": None},
    ],
    ids=str,
)
async def test_a_damaged_export_is_refused(exported, damage):
    exported.write_text(json.dumps(json.loads(exported.read_text().splitlines()[-1]) | damage))
    with pytest.raises(tarry.SerializationError, match="export"):
        await replay(deploy([])[0], exported)


@pytest.mark.parametrize(
    "spoil",
    [lambda _: b"", lambda _: b"\xff", lambda data: data[:-9], lambda data: data + b"Error: gone"],
    ids=["empty", "binary", "cut short", "trailing text"],
)
async def test_a_file_that_is_no_export_never_passes(exported, spoil):
    exported.write_bytes(spoil(exported.read_bytes()))
    with pytest.raises(tarry.SerializationError, match="not what `tarry export` prints"):
        await replay(deploy([])[0], exported)
