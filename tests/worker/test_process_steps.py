import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

import tarry
from tarry.testing import Environment
from tarry.worker.steps.processes import Child, cores
from tests.support.commands import process
from tests.support.composing import cancellation, failure
from tests.support.waiting import result, until
from tests.worker import in_processes as app


def start(name, *arguments):
    return tarry.start(app.call, name, [*arguments])


async def until_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(has_ended, pids)))


async def spinning(folder):
    await until((folder / "pids").exists)
    return [*map(int, (folder / "pids").read_text().split())]


async def test_values_errors_and_logs_cross_and_children_are_reused(store, caplog):
    async with tarry.Worker(app.wf, store):
        runs = await asyncio.gather(*(start("pid") for _ in range(4 * cores())))
        pids = {*await asyncio.gather(*map(result, runs))}
        assert os.getpid() not in pids and len(pids) <= cores()
        assert await result(await tarry.start(app.doubles)) == app.Order(items=[1] * 600_000)
        assert await result(await start("decorated", 7)) == "session 7"
        error = (await failure(await start("declines"))).error
        assert (type(error), error.args) == (app.DeclinedError, (1,))
        assert await result(await start("pid")) in pids
    assert ("shop", 30, "doubling 100%") in caplog.record_tuples
    await until_ended(pids)


@pytest.mark.parametrize(("base", "attempts"), [("fatal", "1 attempt"), ("passing", "2 attempts")])
async def test_a_retry_is_decided_on_the_error_itself(sqlite_store, base, attempts):
    async with tarry.Worker(app.wf, sqlite_store):
        assert f"after {attempts}:" in str(await failure(await start("raises_a_local_class", base)))


async def test_a_task_that_a_step_leaves_goes_on_and_harms_no_other(sqlite_store, tmp_path):
    async with tarry.Worker(app.wf, sqlite_store):
        pid = await result(await start("leaves_a_task", str(tmp_path / "later")))
        await until((tmp_path / "later").exists)
        assert await result(await start("pid")) == pid


async def test_sigterm_does_not_end_a_child_that_is_starting(sqlite_store):
    child = Child()
    try:
        os.kill(child._process.pid, signal.SIGTERM)
        async with tarry.connect(sqlite_store) as client:
            await child.load(app.pid, client.store)
        assert child.suits(app.pid)
    finally:
        await child.end()


async def test_a_crash_is_an_ordinary_failed_attempt(store):
    async with tarry.Worker(app.wf, store):
        assert await result(await start("crashes", "once")) == 4
        for how, told in [("exit", "died with code 3"), ("signal", "died of signal 9")]:
            message = str(await failure(await start("crashes", how)))
            assert "after 2 attempts" in message and told in message


@pytest.mark.parametrize("why", ["spins_briefly", "falls_silent", "cancel", "terminate", "stop"])
async def test_it_is_killed_with_what_it_has_started(sqlite_store, tmp_path, why):
    async with tarry.Worker(app.wf, sqlite_store, grace=0):
        run = await start(why if why in app.wf.steps else "spins", str(tmp_path))
        pids = await spinning(tmp_path)
        if why in app.wf.steps:
            assert "TimeoutError" in str(await failure(run))
        elif why != "stop":
            await getattr(run, why)()
            await cancellation(run)
        await until_ended(pids * (why != "stop"))
    await until_ended(pids)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a step must let go of the GIL")
async def test_it_ends_when_its_worker_is_killed(sqlite_store, tmp_path):
    command = "worker", f"{app.__file__}:wf", "--store", sqlite_store
    async with tarry.connect(sqlite_store), process(*command, cwd=tmp_path) as worker:
        await start("spins", str(tmp_path))
        pids = await spinning(tmp_path)
        worker.kill()
        await until_ended(pids)


async def test_it_streams_from_its_checkpoint(store):
    async with tarry.Worker(app.wf, store):
        await result(run := await start("streams"))
        chunks = [each async for each in run.readable()]
    assert chunks == [[n, 1 if n < 150 else 2] for n in range(200)]


async def test_it_calls_tarry_and_gives_up_its_place_meanwhile(store):
    async with tarry.Worker(app.wf, store):
        runs = [await start("calls_tarry") for _ in range(min(cores(), 4) + 1)]
        for run in runs:
            assert await result(run, 60) != os.getpid()
            assert await run.attributes() == {"by": "child"}


async def test_plain_context_managers_are_entered_in_the_child(sqlite_store, tmp_path, monkeypatch):
    monkeypatch.setenv("AROUND_NOTES", str(notes := tmp_path / "notes"))
    async with tarry.Worker(app.wrapped, sqlite_store):
        await result(await tarry.start(app.calls_fails))
    lines = [line.split() for line in notes.read_text().splitlines()]
    assert [(text, int(pid) == os.getpid()) for text, pid in lines] == [
        *(("plain", False), ("async", True), ("plain", False)),
        *(("/plain", False), ("swallowed", True), ("/plain", False)),
    ]


async def test_a_function_that_is_made_a_step_elsewhere_and_a_mock(wf):
    step = wf.step(process=True)(app.elsewhere)

    @wf.workflow
    async def flow() -> int:
        return await step(0)

    async with Environment(wf) as env:
        assert await result(await tarry.start(flow)) != os.getpid()
        env.mock(step, lambda n: os.getpid())
        assert await result(await tarry.start(flow)) == os.getpid()


def test_what_no_child_could_import_is_refused_unless_it_is_only_a_default(wf):
    def closure() -> None: ...

    for function in (closure, app.Order(items=[]).model_dump_json):
        with pytest.raises(tarry.UsageError, match="process=True"):
            wf.step(process=True)(function)
    with pytest.raises(tarry.UsageError, match="process=True"):

        class Mailer:
            @wf.step(process=True)
            def mail(self) -> None: ...

    assert tarry.Workflows(step_defaults={"process": True}).step(closure).address is None


SCRIPT = """
import asyncio, dataclasses, tarry
wf = tarry.Workflows()

@dataclasses.dataclass
class Point:
    x: int

@wf.step(process=True)
def moved(point: Point) -> Point:
    return Point(point.x + 1)

@wf.workflow
async def flow() -> Point:
    return await moved(Point(1))

async def main():
    async with tarry.Worker(wf, "tarry.db"):
        print(await (await tarry.start(flow)).return_value())

if {guard}:
    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("guard", "told"), [('__name__ == "__main__"', "Point(x=2)"), ("True", "under `if __name__")]
)
def test_a_script(tmp_path, guard, told):
    (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
    ran = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )
    assert told in ran.stdout + ran.stderr
