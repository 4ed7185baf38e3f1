import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import tarry
from tests.support.waiting import result


@pytest.fixture
def double(wf):
    @wf.workflow
    async def double(n: int) -> int:
        return 2 * n

    return double


def test_it_opens_on_first_use_and_with_closes_it(double, tmp_path):
    threads = set(threading.enumerate())
    with tarry.connect_sync(tmp_path / "x.db") as client:
        assert list(tmp_path.iterdir()) == []
        run = client.call(tarry.start(double, 1))
        assert client.call(run.status()) == "pending"
    for thread in set(threading.enumerate()) - threads:
        thread.join(20)
        assert not thread.is_alive()
    with client:  # it opens again
        assert [info.run_id for info in client.call(tarry.list_runs())] == [run.run_id]


async def test_many_threads_share_one_client_from_its_first_use(wf, double, store):
    def view(n):
        return client.call(client.call(tarry.start(double, n)).return_value())

    async with tarry.Worker(wf, store):
        with tarry.connect_sync(store) as client, ThreadPoolExecutor(8) as pool:
            values = await asyncio.gather(
                *(asyncio.wrap_future(pool.submit(view, n)) for n in range(24))
            )
    assert values == [2 * n for n in range(24)]


def test_each_client_keeps_to_its_own_store(double, tmp_path):
    with tarry.connect_sync(tmp_path / "a.db") as a, tarry.connect_sync(tmp_path / "b.db") as b:
        runs = [client.call(tarry.start(double, 1)) for client in (a, b)]
        assert a.call(runs[0].status()) == "pending"
        with pytest.raises(tarry.RunNotFoundError):
            a.call(runs[1].status())


@pytest.mark.filterwarnings("error")
def test_a_failure_to_open_is_raised_and_the_next_call_tries_again(double, tmp_path):
    with tarry.connect_sync(tmp_path / "later" / "x.db") as client:
        with pytest.raises(tarry.StoreError, match="later"):
            client.call(tarry.start(double, 1))
        (tmp_path / "later").mkdir()
        assert client.call(tarry.start(double, 1)).run_id


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, pytest.fail.Exception, KeyError])
def test_whatever_a_call_raises_reaches_its_caller_alone(double, sqlite_store, kind):
    async def fail():
        raise kind("its own")

    with tarry.connect_sync(sqlite_store) as client:
        with pytest.raises(kind, match="its own"):
            client.call(fail())
        assert client.call(tarry.start(double, 1)).run_id


def test_a_function_in_place_of_a_call_is_refused(sqlite_store):
    with tarry.connect_sync(sqlite_store) as client, pytest.raises(tarry.UsageError, match="as in"):
        client.call(tarry.start)


def test_closing_ends_a_call_that_waits_in_another_thread(double, sqlite_store):
    async def wait_for_ever(run):
        asyncio.get_running_loop().call_soon(waiting.set)
        await run.return_value()

    waiting = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with tarry.connect_sync(sqlite_store) as client:
            call = pool.submit(client.call, wait_for_ever(client.call(tarry.start(double, 1))))
            assert waiting.wait(20)
        with pytest.raises(tarry.StoreError, match="closed"):
            call.result(20)


@pytest.mark.filterwarnings("error")
def test_a_call_that_would_block_its_own_loop_is_refused(double, sqlite_store):
    async def nested():
        client.call(tarry.start(double, 1))

    with (
        tarry.connect_sync(sqlite_store) as client,
        pytest.raises(tarry.ContextError, match="await"),
    ):
        client.call(nested())


async def test_a_plain_step_may_use_it_and_a_workflow_may_not(wf, double, sqlite_store):
    @wf.step
    def launch() -> int:
        return client.call(client.call(tarry.start(double, 4)).return_value())

    @wf.workflow
    async def through_a_step() -> int:
        return await launch()

    @wf.workflow
    async def directly() -> None:
        client.call(tarry.start(double, 1))

    async with tarry.Worker(wf, sqlite_store):
        with tarry.connect_sync(sqlite_store) as client:
            assert await result(await tarry.start(through_a_step)) == 8
            with pytest.raises(tarry.WorkflowRunFailedError, match="NondeterminismError"):
                await result(await tarry.start(directly))
        assert len([info async for info in tarry.list_runs(workflow=double)]) == 1


async def test_a_module_level_client_joins_each_test_environment_in_turn(wf, double, tmp_path):
    def view():
        return client.call(client.call(tarry.start(double, 2)).return_value())

    with tarry.connect_sync(tmp_path / "real.db") as client:
        for _ in range(2):
            async with tarry.testing.Environment(wf):
                assert await asyncio.to_thread(view) == 4
                with pytest.raises(tarry.ContextError, match="await"):
                    view()
        assert list(tmp_path.iterdir()) == []
        assert client.call(tarry.list_runs()) == []


FORKING = """
import os, sys, threading, tarry

wf = tarry.Workflows()

@wf.workflow
async def flow(who: str) -> None: ...

def keep_busy():
    while not forked.is_set():
        client.call(first.status())

client = tarry.connect_sync(sys.argv[1])  # never closed
first = client.call(tarry.start(flow, "parent"))
forked = threading.Event()
threading.Thread(target=keep_busy).start()
children = []
for calls in (0, 3, 3):
    if (child := os.fork()) == 0:
        for _ in range(calls):
            client.call(tarry.start(flow, "child"))
        sys.exit()
    children.append(child)
forked.set()
print([os.waitpid(child, 0)[1] for child in children])
client.call(tarry.start(flow, "parent"))
print(len({info.run_id for info in client.call(tarry.list_runs())}))
"""


def test_it_survives_forks_and_never_closing_it_hangs_no_exit(store):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, store]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            assert process.communicate(timeout=40) == ("[0, 0, 0]\n8\n", "")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
