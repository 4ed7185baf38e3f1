"""Making one connection: to the first server that will do, with TLS and TCP as the URL asks."""

import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from os.path import exists
from typing import Any, TypeVar
from urllib.parse import urlencode

import asyncpg

from tarry.runtime.loop import internals
from tarry.store.failures import UnavailableError
from tarry.store.postgres.url import Address

T = TypeVar("T")
_TRY_THE_NEXT = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE" if hasattr(socket, "TCP_KEEPIDLE") else "TCP_KEEPALIVE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}


async def dial(address: Address, connect: Callable[..., Awaitable[T]]) -> T:
    """`connect` is asyncpg's, whose time limit covers all hosts, so it gets one at a time."""
    options, causes = address.options, []
    connect = partial(connect, f"postgresql://?{urlencode(options)}")
    tls = _trusting_the_system(options) if options.get("sslrootcert") == "system" else None
    for server in [*address.servers]:
        try:
            connection = await connect(
                host=server.host,
                port=server.port or 5432,
                ssl=tls,
                timeout=address.connect_seconds,
            )
        except _TRY_THE_NEXT as error:
            cause = describe(address, error)
            causes.append(f"{server}: {cause}" if len(address.servers) > 1 else cause)
            address.servers.remove(server)  # the process's other connections need not wait for it
            address.servers.append(server)
        else:
            _tune(internals.socket_of(connection), address.tcp)
            return connection
    if address.stands_in_for_channel_binding:
        causes.append(
            "for channel_binding=require tarry verifies the server's certificate, "
            "and sslrootcert= names who signed it"
        )
    raise UnavailableError("; ".join(causes))


def describe(address: Address, error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "it is read-only"
    if isinstance(error, FileNotFoundError):  # from `ssl`, it names no file
        for option in _FILES:
            if (path := address.options.get(option, "system")) != "system" and not exists(path):
                return f"there is no file {path}, which {option}= names"
    # A driver error's detail quotes keys, so only its first line is kept.
    return address.scrub(str(error).partition("\n")[0] or type(error).__name__)


def _trusting_the_system(options: dict[str, str]) -> ssl.SSLContext:
    """asyncpg would take `system` for a file's name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    context.set_alpn_protocols(["postgresql"])
    if "sslcert" in options:
        password = options.get("sslpassword", "")
        context.load_cert_chain(options["sslcert"], options.get("sslkey"), lambda: password)
    if "sslcrl" in options:
        context.load_verify_locations(options["sslcrl"])
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if version := options.get("ssl_min_protocol_version"):
        context.minimum_version = ssl.TLSVersion[version.replace(".", "_")]
    if version := options.get("ssl_max_protocol_version"):
        context.maximum_version = ssl.TLSVersion[version.replace(".", "_")]
    return context


def _tune(end: Any, tcp: dict[str, int]) -> None:
    if end.family != socket.AF_UNIX:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, bool(tcp["keepalives"]))
        for option, name in _TCP_OPTIONS.items():
            if tcp[option] > 0:
                with suppress(AttributeError):  # as in libpq, where the system lacks it
                    end.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), tcp[option])
