"""A link to the tests' PostgreSQL server that can be slow, or drop one connection's traffic."""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest


class Proxy:
    def __init__(self, port):
        self._port = port
        self.connections = []  # oldest first
        self.silent = set()
        self.upload_bytes_per_second = None

    async def serve(self, reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)

        async def carry(source, target):
            with suppress(OSError):
                while data := await source.read(2**14):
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
