"""A link to the tests' PostgreSQL server that can be slow, hold a message, or drop traffic."""

import asyncio
from collections import Counter
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest


class Hold:
    """Keeps back the first message, either way, that has the marker, and all behind it."""

    def __init__(self, marker):
        self.marker = marker
        self.began, self.over = asyncio.Event(), asyncio.Event()


class Proxy:
    def __init__(self, port):
        self._port = port
        self._hold = None
        self.connections = []  # oldest first
        self.silent = set()
        self.upload_bytes_per_second = None
        self.round_trips = Counter()  # by connection

    def hold(self, marker):
        self._hold = Hold(marker)
        return self._hold

    async def serve(self, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        last_source = None

        async def carry(source, target):
            nonlocal last_source
            with suppress(OSError):
                while data := await source.read(2**14):
                    self.round_trips[writer] += source is reader and last_source is not reader
                    last_source = source
                    if (hold := self._hold) and hold.marker in data:
                        self._hold = None
                        hold.began.set()
                        await hold.over.wait()
                    if writer not in self.silent:
                        target.write(data)
                        await target.drain()
                    if source is reader and self.upload_bytes_per_second:
                        await asyncio.sleep(len(data) / self.upload_bytes_per_second)
            target.close()

        self.connections.append(writer)
        with suppress(asyncio.CancelledError), closing(writer), closing(to_server):
            await asyncio.gather(carry(reader, to_server), carry(from_server, writer))


@pytest.fixture
async def proxy(postgres_store):
    port = urlsplit(postgres_store).port
    link = Proxy(port)
    with closing(await asyncio.start_server(link.serve, "127.0.0.1", 0)) as server:
        own = server.sockets[0].getsockname()[1]
        link.url = postgres_store.replace(f":{port}/", f":{own}/") + "?sslmode=disable"
        yield link
