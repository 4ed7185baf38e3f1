import asyncio
import logging
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest

import tarry
from tarry.web import server
from tests.support.http import listening, raw_caller


async def answer(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


async def test_it_logs_no_request_and_leaves_signals_and_other_servers_logs_alone(caplog):
    caplog.set_level(logging.DEBUG)
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    async with listening(partial(server.serve, answer)) as http:
        assert (await http.get("/secret")).status_code == 204
        assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers
    logging.getLogger("uvicorn.access").info("another server")
    lines = [each.getMessage() for each in caplog.records if each.name.startswith("uvicorn")]
    assert "another server" in lines
    assert "secret" not in str(lines)


async def test_a_taken_port_is_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(tarry.TarryError, match=rf"^Cannot listen .* {port}: .* in use\.$"):
            await server.serve(answer, "127.0.0.1", port)


async def test_a_port_out_of_range_is_refused():
    with pytest.raises(tarry.UsageError, match="70000"):
        await server.serve(answer, "127.0.0.1", 70000)


async def test_cancelling_lets_a_request_under_way_finish():
    began, go_on = asyncio.Event(), asyncio.Event()

    async def slow(scope, receive, send):
        began.set()
        await go_on.wait()
        await answer(scope, receive, send)

    async def serve(*where):
        tasks.append(asyncio.current_task())
        await server.serve(slow, *where)

    tasks = []
    async with listening(serve) as http:
        request = asyncio.create_task(http.get("/"))
        await began.wait()
        tasks[0].cancel()
        asyncio.get_running_loop().call_soon(go_on.set)
        assert (await request).status_code == 204
        await asyncio.wait(tasks)
        assert tasks[0].cancelled()


@pytest.mark.parametrize("earlier", [b"", b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"])
async def test_a_caller_that_never_finishes_its_headers_is_dropped(monkeypatch, earlier):
    monkeypatch.setattr(server, "_HEADERS_SECONDS", 0.05)
    async with (
        listening(partial(server.serve, answer)) as http,
        raw_caller(http, earlier + b"GET / HTTP/1.1\r\nho") as (reader, _),
    ):
        await asyncio.wait_for(asyncio.gather(reader.read(), return_exceptions=True), 4)
        assert reader.at_eof() or isinstance(reader.exception(), ConnectionResetError)


def test_without_the_extra_the_error_says_what_to_install():
    program = "import sys; sys.modules['uvicorn'] = None; import tarry; tarry.webhook; tarry.web"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith("tarry.web needs uvicorn: install tarry with its extra 'web'.\n")
