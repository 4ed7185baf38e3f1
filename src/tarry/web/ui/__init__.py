"""The operator's page. It uses the tarry client that is open."""

import secrets
from collections.abc import Callable, Iterable

from starlette.types import ASGIApp

from tarry.client import connection
from tarry.errors import UsageError
from tarry.store.locations import Location, one_or_several
from tarry.web import server
from tarry.web.ui.guard import BehindSecret, Guard, host_name
from tarry.web.ui.routes import Settings, router

__all__ = ["DEFAULT_PORT", "app", "serve"]

DEFAULT_PORT = 8787
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def app(
    *, hosts: Iterable[str] = (), read_only: bool = False, outboxes: Iterable[Location] = ()
) -> ASGIApp:
    """The page, to mount under any prefix. It has no login, so put it behind your own.

    It answers as localhost, under an IP address, and under the names in `hosts`.
    """
    return Guard(_router(read_only, outboxes), _names(hosts))


def _router(read_only: bool, outboxes: Iterable[Location]) -> ASGIApp:
    return router(Settings(read_only, one_or_several(outboxes)))


def _names(hosts: Iterable[str]) -> set[str]:
    names = [hosts] if isinstance(hosts, str) else list(hosts)
    for name in names:
        if host_name(name) != name.lower():
            raise UsageError(
                f"hosts= takes names such as 'ops.example.com', with no scheme, port or wildcard, "
                f"not {name!r}."
            )
    return {name.lower() for name in names}


async def serve(
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    *,
    read_only: bool = False,
    hosts: Iterable[str] = (),
    outboxes: Iterable[Location] = (),
    on_link: Callable[[str], object] | None = None,
) -> None:
    """Serves the page until cancelled. Its link, with a new secret, is printed or passed on."""
    connection.current()  # with no client open, fail now and not at the first request
    secret = secrets.token_urlsafe(24)

    def announce(bound_port: int) -> None:
        name = _LOOPBACK_FOR.get(host, host)
        link = f"http://{f'[{name}]' if ':' in name else name}:{bound_port}/{secret}/"
        if on_link is None:
            print(link, flush=True)
        else:
            on_link(link)

    page = Guard(BehindSecret(_router(read_only, outboxes), secret), {host.lower(), *_names(hosts)})
    await server.serve(page, host, port, announce)
