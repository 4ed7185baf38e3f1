"""Aliases, builds, and what listings tell."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import tarry
from tarry.model import bounds
from tarry.testing import Environment
from tests.support.composing import Note, failure, listed
from tests.support.databases import query
from tests.support.deploys import parked, release, texts
from tests.support.waiting import result


def shop(step, child, parent, /, **aliases):
    wf = tarry.Workflows("shop")

    @wf.step(name=step, aliases=aliases.get(step, ()))
    async def pack(workflow: str) -> str:
        return workflow

    @wf.workflow(name=child, aliases=aliases.get(child, ()))
    async def inner() -> list[str]:
        return [await pack(tarry.get_workflow_metadata().workflow_name), *await texts(1)]

    @wf.workflow(name=parent, aliases=aliases.get(parent, ()))
    async def outer() -> list[str]:
        return await (await tarry.start(inner)).return_value()

    return wf, outer.with_options(key="order")


async def test_runs_logs_and_keys_go_on_under_old_names(deploy, cli):
    old, flow = shop("pack", "inner", "outer")
    async with deploy(old, "v1"):
        run = await tarry.start(flow)
        await tarry.get_hook_by_token("t", wait=20)
    new, flow = shop(
        "box", "child", "parent", box=["wrap", "pack"], child="inner", parent=("outer",)
    )
    assert "2 unfinished runs: none diverged" in (await cli("check", cli.app(new))).stdout
    async with deploy(new, "v2"):
        await cli("health")
        assert await tarry.start(flow) == run
        await Note("paid").resume("t")
        assert await result(run) == ["shop/inner", "paid"]
        later = await tarry.start(flow.with_options(key="later"))
        assert await tarry.start(old.workflows["outer"].with_options(key="later")) == later
        assert [each.workflow for each in await listed(workflow=flow)] == [
            "shop/parent",
            "shop/outer",
        ]


async def test_workers_from_before_and_after_a_rename_share_a_schedule(deploy, store):
    async def nightly(): ...

    renamed = tarry.Workflows()
    renamed.workflow(name="sweep", aliases=["flow"], cron="0 3 * * *")(nightly)
    async with deploy(release(nightly, cron="0 3 * * *"), "v1"), deploy(renamed, "v2"):
        assert len(await query(store, "SELECT * FROM tarry.schedules")) == 1


@pytest.mark.parametrize("kind", ["step", "workflow"])
def test_an_alias_that_is_anothers_name_or_no_name_is_refused(wf, kind):
    async def one(): ...
    async def other(): ...
    async def earlier(): ...

    define = getattr(wf, kind)
    define(aliases=["earlier"])(one)
    for aliases in (["one"], ["earlier"], ["a/b"], [""], [7], 7):
        with pytest.raises(tarry.TarryError):
            define(aliases=aliases)(other)
    with pytest.raises(tarry.UsageError, match="both go by the name 'earlier'"):
        define(earlier)
    define(other)


APP = """
import asyncio, sys, tarry
import settings
wf = tarry.Workflows()

@wf.workflow
async def flow():
    from billing.tax import rate

async def main():
    async with tarry.Worker(wf, "store.db") as worker:
        print((await worker.health()).build)

asyncio.run(main())
"""
FILES = {"app.py": APP, "settings.py": "", "billing/__init__.py": "", "billing/tax.py": "rate = 1"}


def test_the_default_build_follows_the_applications_source_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.delenv("TARRY_BUILD", raising=False)
    folders = (tmp_path / str(number) for number in range(9))

    def start(changes, *command):
        folder = next(folders)
        for name, text in (FILES | changes).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        command = [sys.executable, *(command or ["app.py"])]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)

    alike = [start({}), start({"notes.py": ""}, "-c", "import notes, app")]
    changed = [start({name: f"{FILES[name]}\n# edited"}) for name in FILES]
    alike, changed = ([each.communicate()[0] for each in group] for group in (alike, changed))
    assert alike[0] == alike[1] != ""
    assert len({*alike, *changed}) == len(FILES) + 1


async def test_a_build_is_named_by_the_setting_or_else_the_variable(wf, sqlite_store, monkeypatch):
    monkeypatch.setenv("TARRY_BUILD", "from-ci\n")
    for given, name in ((None, "from-ci"), ("v7", "v7")):
        async with tarry.Worker(wf, sqlite_store, build=given) as worker:
            assert (await worker.health()).build == name
    for bad in ({"build": ""}, {"build": "a\nb"}, {"build": 7}, {"stall_limit": "soon"}):
        with pytest.raises(tarry.TarryError):
            tarry.Worker(wf, sqlite_store, **bad)


async def test_listings_have_errors_and_narrow_by_time_and_parent(wf, worker, monkeypatch):
    monkeypatch.setattr(bounds, "LISTING_PAGE_RUNS", 2)
    monkeypatch.setattr(bounds, "LISTING_ENDINGS", 3)

    @wf.step
    async def look(run_id: str) -> tarry.RunInfo:
        return await tarry.get_run(run_id).info()

    @wf.workflow
    async def child(number: int) -> None:
        if number % 2:
            raise LookupError(number)

    @wf.workflow
    async def parent() -> str:
        runs = [await tarry.start(child, number) for number in range(7)]
        await asyncio.gather(*(run.return_value() for run in runs), return_exceptions=True)
        return repr((await look(runs[1].run_id)).error)

    async with worker():
        run = await tarry.start(parent)
        assert await result(run) == "LookupError(1)"
        await failure(await tarry.start(child, 9))
        children = await listed(parent=run.run_id)
        assert [each.error and each.error.args[0] for each in children] == [
            None,
            5,
            None,
            3,
            None,
            1,
            None,
        ]
        assert {each.error_code for each in children} == {None, "USER_ERROR"}
        assert await listed(parent=run, status="failed") == children[1::2]
        since, until = children[5].created_at, children[1].created_at
        assert await listed(since=since, until=until) == children[2:6]
        assert await listed(since=since, until=until, after=children[3]) == children[4:6]
        assert await listed(since=datetime.now(UTC) + timedelta(hours=1)) == []
        for bad in (datetime(2030, 1, 1), "yesterday"):
            with pytest.raises(tarry.UsageError, match="time zone"):
                await listed(until=bad)


async def test_in_workflow_and_is_replaying_tell_a_body_from_a_step(wf):
    seen = []

    def look(where):
        seen.append((where, tarry.in_workflow(), tarry.is_replaying()))

    @wf.step
    def step() -> None:
        look("step")

    @wf.workflow
    async def flow() -> None:
        look("body")
        await step()

    look("outside")
    async with Environment(wf):
        await (await tarry.start(flow)).return_value()
    assert seen == [
        *(("outside", False, False), ("body", True, False)),
        *(("step", False, False), ("body", True, True)),
    ]


async def test_a_blocking_client_pauses_and_rewinds(deploy, store):
    async def body():
        return await texts(1)

    run = await parked(deploy, release(body))

    def act():
        with tarry.connect_sync(store) as client:
            client.call(run.pause("why not"))
            status = client.call(run.info()).status
            client.call(run.rewind(2))
            return status, client.call(run.status())

    assert await asyncio.to_thread(act) == ("paused", "running")
