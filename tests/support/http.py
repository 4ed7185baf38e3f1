"""Real HTTP servers on loopback, and callers that can misbehave."""

import asyncio
from contextlib import asynccontextmanager, suppress

import httpx


@asynccontextmanager
async def listening(serve):
    """Runs `serve(host, port, on_listening)` on a free port, and gives a client for it."""
    port = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve("127.0.0.1", 0, port.set_result))
    try:
        async with caller(await asyncio.wait_for(port, 20)) as http:
            yield http
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


def caller(port):
    # Plain HTTP needs no certificates, which are slow to load.
    return httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False, verify=False
    )


@asynccontextmanager
async def raw_caller(http, data):
    """Sends just these bytes to the server of that client, and hangs up after the block."""
    reader, writer = await asyncio.open_connection("127.0.0.1", http.base_url.port)
    try:
        writer.write(data)
        yield reader, writer
    finally:
        writer.close()


def head(token, *lines):
    return "\r\n".join([f"POST /{token} HTTP/1.1", "host: localhost", *lines, "", ""]).encode()


async def status_line(reader):
    return int((await asyncio.wait_for(reader.readline(), 20)).split()[1])
