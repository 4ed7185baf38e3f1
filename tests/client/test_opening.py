import asyncio
import contextvars
import stat
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest
from fastapi import FastAPI

import tarry
from tarry.store import store as store_module
from tarry.store.failures import UnavailableError
from tarry.web.server import serve
from tests.support.http import listening
from tests.support.waiting import result, until


@pytest.fixture
def double(wf):
    @wf.workflow
    async def double(n: int) -> int:
        return 2 * n

    return double


async def run_ids():
    return [info.run_id async for info in tarry.list_runs()]


def outside_every_block(work):
    return asyncio.create_task(work, context=contextvars.Context())


async def test_with_no_client_open_the_error_says_how_to_open_one(double, sqlite_store):
    async with tarry.connect(sqlite_store):
        run = await tarry.start(double, 1)
    for call in (tarry.start(double, 1), run.status(), tarry.get_hook_by_token("t"), run_ids()):
        with pytest.raises(tarry.ContextError, match=r"async with tarry.connect\(store\)"):
            await call


async def test_calls_use_the_innermost_client(double, store, tmp_path):
    async with tarry.connect(store):
        outer = await tarry.start(double, 1)
        async with tarry.connect(tmp_path / "inner.db"):
            inner = await tarry.start(double, 2)
            assert await run_ids() == [inner.run_id]
            with pytest.raises(tarry.RunNotFoundError):
                await outer.status()
        assert await run_ids() == [outer.run_id]


async def test_tasks_with_clients_of_their_own_do_not_mix_and_a_stranger_is_refused(
    double, tmp_path
):
    everyone = asyncio.Barrier(3)

    async def tenant(name):
        async with tarry.connect(tmp_path / name):
            await everyone.wait()
            run = await tarry.start(double, 1)
            await everyone.wait()
            assert await run_ids() == [run.run_id]

    async with asyncio.TaskGroup() as group:
        group.create_task(tenant("a.db"))
        group.create_task(tenant("b.db"))
        await everyone.wait()
        with pytest.raises(tarry.ContextError, match="several stores"):
            await tarry.start(double, 1)
        await everyone.wait()


async def test_two_clients_of_one_store_leave_no_doubt(wf, double, store):
    async with tarry.Worker(wf, store), tarry.connect(store):
        assert await result(await outside_every_block(tarry.start(double, 4))) == 8


async def test_a_step_uses_its_own_workers_store(wf, double, sqlite_store, tmp_path):
    @wf.step
    async def launch() -> str:
        return (await tarry.start(double, 1)).run_id

    @wf.workflow
    async def flow() -> str:
        await tarry.WebhookRequest.wait("go")
        return await launch()

    async with tarry.Worker(wf, sqlite_store):
        run = await tarry.start(flow)
        release = asyncio.Event()

        async def elsewhere():
            async with tarry.connect(tmp_path / "other.db"):
                opened.set()
                await release.wait()
                return await run_ids()

        opened = asyncio.Event()
        other = asyncio.create_task(elsewhere())
        await opened.wait()
        await tarry.WebhookRequest().resume("go", wait=20)
        assert await result(run) in await run_ids()
        release.set()
        assert await other == []


async def test_a_worker_opened_in_a_lifespan_serves_every_request(wf, double, store):
    @asynccontextmanager
    async def lifespan(app):
        async with tarry.Worker(wf, store):
            yield

    api = FastAPI(lifespan=lifespan)

    @api.get("/{n}")
    async def doubled(n: int) -> int:
        return await (await tarry.start(double, n)).return_value()

    to_app, from_app = asyncio.Queue(), asyncio.Queue()
    living = asyncio.create_task(api({"type": "lifespan"}, to_app.get, from_app.put))
    await to_app.put({"type": "lifespan.startup"})
    assert (await from_app.get())["type"] == "lifespan.startup.complete"
    async with listening(partial(serve, api)) as http:
        responses = await asyncio.gather(*(http.get(f"/{n}") for n in range(5)))
    await to_app.put({"type": "lifespan.shutdown"})
    await living
    assert [response.json() for response in responses] == [0, 2, 4, 6, 8]


async def test_other_threads_with_loops_of_their_own_use_the_open_client(wf, double, store):
    async def caller(n):
        run = await tarry.start(double, n)
        value = await run.return_value()
        assert run.run_id in await run_ids()
        assert (await run.events())[-1].type == "run_completed"
        with pytest.raises(tarry.HookNotFoundError):
            await tarry.WebhookRequest().resume("nobody")
        return value

    async with tarry.Worker(wf, store):
        loop = asyncio.get_running_loop()
        threads = [loop.run_in_executor(None, asyncio.run, caller(n)) for n in range(3)]
        assert await asyncio.gather(*threads) == [0, 2, 4]


async def test_closing_a_client_ends_the_calls_that_wait_on_it(double, store):
    async with tarry.connect(store) as client:
        waiting = asyncio.create_task((await tarry.start(double, 1)).return_value())
        await until(lambda: client.store.switchboard._polled_later)
    with pytest.raises(tarry.StoreError, match="closed"):
        await asyncio.wait_for(waiting, 20)


async def test_a_worker_can_be_opened_again_but_not_twice_at_once(wf, double, sqlite_store):
    worker = tarry.Worker(wf, sqlite_store)
    for n in range(2):
        async with worker:
            with pytest.raises(tarry.ContextError, match="already open"):
                await worker.__aenter__()
            assert await result(await tarry.start(double, n)) == 2 * n


@pytest.mark.parametrize(
    ("given", "variable", "file"),
    [
        (None, None, "tarry.db"),
        (None, "sqlite:///set.db", "set.db"),
        ("sqlite:///relative.db", "set.db", "relative.db"),
        ("sqlite:///{folder}/absolute.db", "", "absolute.db"),
        ("plain.db", "", "plain.db"),
    ],
)
async def test_each_way_to_name_a_store(tmp_path, monkeypatch, given, variable, file):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TARRY_STORE", raising=False)
    if variable is not None:
        monkeypatch.setenv("TARRY_STORE", variable)
    async with tarry.connect(given and given.format(folder=tmp_path)):
        assert [path.name for path in tmp_path.glob("*.db")] == [file]
    assert stat.S_IMODE((tmp_path / file).stat().st_mode) == 0o600


@pytest.mark.parametrize("blank", ["", " \n"])
async def test_an_empty_variable_is_refused_and_makes_no_file(tmp_path, monkeypatch, blank):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TARRY_STORE", blank)
    with pytest.raises(tarry.StoreError, match="TARRY_STORE is set, but empty"):
        await tarry.connect().__aenter__()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("mysql://localhost/x", "scheme 'mysql'"),
        ("sqlite://two.db", "three slashes"),
        (":memory:", "must be a file"),
        ("missing/x.db", "missing"),
    ],
)
async def test_a_wrong_store_is_named_and_leaves_nothing(tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tarry.StoreError, match=cause):
        await tarry.connect(given).__aenter__()
    with pytest.raises(tarry.ContextError, match="No tarry client"):
        await run_ids()
    assert list(tmp_path.iterdir()) == []


async def test_a_lifespan_that_fails_leaves_no_client_open(sqlite_store):
    @asynccontextmanager
    async def lifespan():
        raise OSError("no pool")
        yield

    with pytest.raises(OSError, match="no pool"):
        await tarry.Worker(tarry.Workflows(lifespan=lifespan), sqlite_store).__aenter__()
    with pytest.raises(tarry.ContextError, match="No tarry client"):
        await run_ids()


async def test_health_follows_the_work_the_store_and_the_workers_life(wf, store, monkeypatch):
    began, go_on = asyncio.Event(), asyncio.Event()

    @wf.step
    async def hold() -> None:
        began.set()
        await go_on.wait()

    @wf.workflow
    async def flow() -> None:
        await hold()

    async def unreachable(query, parameters):
        raise UnavailableError("down")

    worker = tarry.Worker(wf, store)
    with pytest.raises(tarry.ContextError, match="not open"):
        await worker.health()
    async with worker:
        run = await tarry.start(flow)
        await began.wait()
        health = await worker.health()
        assert (health.healthy, health.workflows, health.resume_version) == (True, ["flow"], 1)
        assert (health.resident_runs, health.running_steps) == (1, 1)
        go_on.set()
        await result(run)
        with monkeypatch.context() as patch:
            patch.setattr(store_module, "PATIENCE_SECONDS", 0)
            patch.setattr(worker.store.backend, "read", unreachable)
            assert not (await worker.health()).healthy
        health = await worker.health()
        assert (health.healthy, health.running_steps) == (True, 0)
    assert not (await worker.health()).healthy


async def test_a_worker_whose_lease_has_lapsed_is_not_healthy(wf, sqlite_store):
    async with tarry.Worker(wf, sqlite_store, lease="50ms") as worker:
        worker.supervisor._supervising.cancel()

        async def is_unhealthy():
            return not (await worker.health()).healthy

        assert await until(is_unhealthy)


def test_importing_tarry_loads_nothing_heavy_and_configures_nothing():
    program = """
import logging, sys, tarry
heavy = "asyncpg click jinja2 opentelemetry pydantic rich starlette structlog uvicorn".split()
print([name for name in [*heavy, "tarry.testing", "tarry.web"] if name in sys.modules])
print(logging.root.handlers, logging.getLogger("tarry").handlers, logging.getLogger("tarry").level)
print(tarry.testing.Environment.__name__, tarry.web.webhooks.__name__, tarry.web.ui.__name__)
print(hasattr(tarry, "other"), hasattr(tarry.web, "other"))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n[] [] 0\nEnvironment webhooks tarry.web.ui\nFalse False\n", (
        done.stderr
    )


def test_a_client_left_open_on_a_loop_that_has_ended_is_named_as_the_cause(tmp_path):
    script = (
        "import asyncio, tarry\n"
        "asyncio.run(tarry.connect('left.db').__aenter__())\n"
        "asyncio.run(tarry.get_hook_by_token('t'))"
    )
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"ContextError: A tarry client was left open" in ended.stderr
