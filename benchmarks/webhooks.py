"""Requests a second over real HTTP to one webhook, whose run takes each and runs a step.

python benchmarks/webhooks.py [--store POSTGRES_URL] [--requests N] [--callers N]

The worker serves the webhooks in a process of its own. The clock runs from the first request until
the run has ended. Each request has a JSON body and an Idempotency-Key, on a kept-alive connection.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from urllib.parse import urlsplit

import uvloop

import tarry

wf = tarry.Workflows()


@wf.step
async def handle(n: int) -> int:
    return n


@wf.workflow
async def inbox(count: int) -> list[int]:
    async with tarry.webhook() as hook:
        await tarry.set_attributes(url=hook.url)
        return [await handle((await hook).json()["n"]) for _ in range(count)]


async def serve(store):
    async with tarry.Worker(wf, store):
        await tarry.web.serve_webhooks("127.0.0.1", 0)


async def call(url, numbers):
    """A bare client: a full one would take more of the machine than the server does."""
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    for n in numbers:
        body = json.dumps({"n": n})
        writer.write(
            f"POST {url.path} HTTP/1.1\r\nHost: {url.netloc}\r\nIdempotency-Key: event-{n}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        answer = await reader.readuntil(b"\r\n\r\n")
        if not answer.startswith(b"HTTP/1.1 202"):
            raise SystemExit(f"Request {n} got {answer!r}.")
    writer.close()


async def rate(count, callers):
    run = await tarry.start(inbox, count)
    async with asyncio.timeout(60):
        while not (url := (await run.attributes()).get("url")):
            await asyncio.sleep(0.01)
    shares = [range(first, count, callers) for first in range(callers)]
    began = time.perf_counter()
    await asyncio.gather(*(call(urlsplit(url), share) for share in shares))
    handled = await run.return_value()
    seconds = time.perf_counter() - began
    # Sorting is stable, so this also checks the order of each caller's requests.
    if sorted(handled, key=lambda n: n % callers) != [n for share in shares for n in share]:
        raise SystemExit("The run did not handle each request once and in order.")
    return round(count / seconds)


async def measure(store, requests, callers):
    async with tarry.connect(store):
        server = await asyncio.create_subprocess_exec(sys.executable, __file__, "--serve", store)
        try:
            await rate(100, 1)  # warms up
            return {
                "sequential_per_second": await rate(requests, 1),
                "concurrent_per_second": await rate(requests, callers),
            }
        finally:
            server.kill()
            await server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", help="a PostgreSQL URL; by default a temporary SQLite file")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--callers", type=int, default=50)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return uvloop.run(serve(options.serve))
    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"{folder}/tarry.db"
        rates = uvloop.run(measure(store, options.requests, options.callers))
    setting = {"store": "postgres" if options.store else "sqlite", "requests": options.requests}
    print(json.dumps({"workload": "webhooks", **setting, "callers": options.callers, **rates}))


if __name__ == "__main__":
    main()
