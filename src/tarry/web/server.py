"""Serves an ASGI app as one task among others, on a loop that belongs to someone else."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import anyio
import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tarry.errors import TarryError, UsageError

_GRACE_SECONDS = 2
_HEADERS_SECONDS = 15.0


class _DecliningParser:
    """httptools drops the body of a request that offers an upgrade, as curl and Java do to h2c.

    Such a request is parsed again, without the offer.
    """

    def __init__(self, connection: "_Connection") -> None:
        self._connection = connection
        self._begin()

    def _begin(self) -> None:
        self._parser = parser = httptools.HttpRequestParser(self._connection)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
        self.get_method, self.get_http_version = parser.get_method, parser.get_http_version
        self.should_keep_alive = parser.should_keep_alive
        self.should_upgrade = parser.should_upgrade

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                if self.get_method() == b"CONNECT":
                    raise httptools.HttpParserError("This is no proxy.") from None
                data = self._head_without_offer() + data[offer.args[0] :]
                self._begin()

    def _head_without_offer(self) -> bytes:
        target, version = self._connection.url, self.get_http_version().encode()
        headers = [b": ".join(each) for each in self._connection.headers if each[0] != b"upgrade"]
        first_line = b"%s %s HTTP/%s" % (self.get_method(), target, version)
        return b"\r\n".join([first_line, *headers, b"", b""])


class _Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # uvicorn's own setting would also silence every other server in the process.
        self.access_log = False
        self.parser = _DecliningParser(self)  # type: ignore[assignment]
        super().connection_made(transport)
        self._look_later()

    def connection_lost(self, error: Exception | None) -> None:
        self._look.cancel()
        super().connection_lost(error)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _look_later(self) -> None:
        between_requests = self.cycle is None or self.cycle.response_complete
        self._look = self.loop.call_later(
            _HEADERS_SECONDS, self._drop_if_stalled, between_requests, self.cycle
        )

    def _drop_if_stalled(self, was_between_requests: bool, last_request: object) -> None:
        """uvicorn waits without end for a caller that never finishes its headers."""
        if was_between_requests and self.cycle is last_request:
            self.transport.abort()
        else:
            self._look_later()


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"The port must be from 0 to 65535, not {port}.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise TarryError(f"Cannot listen on {host!r}, port {port}: {cause}.") from None
    # asyncio turns off Nagle's delay only on a socket that names its protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


async def serve(
    app: Any, host: str, port: int, on_listening: Callable[[int], object] | None = None
) -> None:
    """Serves until cancelled. `on_listening` gets the port, which the system picks if it is 0."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    with listen(host, port) as listener:
        if on_listening is not None:
            on_listening(listener.getsockname()[1])
        serving = asyncio.ensure_future(server.serve([listener]))
        try:
            await asyncio.shield(serving)
        except asyncio.CancelledError:
            server.should_exit = True
            with anyio.CancelScope(shield=True):  # requests under way get their answers
                await serving
            raise
