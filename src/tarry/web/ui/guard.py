"""Which requests reach the page, and the headers that every answer carries."""

import ipaddress
import re
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    # Not no-referrer, under which a browser sends a form with `Origin: null`.
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]+)?")


def host_name(host: str) -> str | None:
    """A Host header without its port."""
    found = _HOST.fullmatch(host.lower())
    return found and (found["address"] or found["name"])


def is_known_host(host: str, names: Collection[str]) -> bool:
    """Another site can point a name of its own at this server, but it cannot own an address."""
    name = host_name(host)
    if name == "localhost" or name in names:
        return True
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        return False
    return True


def is_own_origin(headers: Headers, names: Collection[str]) -> bool:
    if headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return False
    scheme, _, host = headers.get("origin", "").lower().partition("://")
    # A proxy may have rewritten Host, or dropped its port. The browser or the list then vouches.
    is_vouched_for = host in names or ("sec-fetch-site" in headers and is_known_host(host, names))
    return scheme in ("http", "https") and (host == headers["host"].lower() or is_vouched_for)


def refusal(method: str, headers: Headers, names: Collection[str]) -> str | None:
    if not is_known_host(headers.get("host", ""), names):
        return (
            "This page does not answer under that Host. Reach it as localhost or by its address, "
            "or list the name in tarry.web.ui.app(hosts=[...])."
        )
    if method not in ("GET", "HEAD") and not is_own_origin(headers, names):
        return "This page takes forms only from itself, and the request's Origin is not its own."
    return None


class Guard:
    """Checks Host and Origin."""

    def __init__(self, app: ASGIApp, names: Collection[str]) -> None:
        self._app, self._names = app, names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._app
        if scope["type"] == "websocket":
            answer = WebSocketClose()
        elif scope["type"] == "http" and (
            reason := refusal(scope["method"], Headers(scope=scope), self._names)
        ):
            answer = PlainTextResponse(reason, 403)
        await answer(scope, receive, send_with_headers)


class BehindSecret:
    """Serves an app under /SECRET/. A cookie would also go to every other port of the host."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan":
            given, slash, _ = scope["path"][1:].partition("/")
            if not secrets.compare_digest(given.encode(), self._secret.encode()):
                answer = PlainTextResponse(
                    "Open the whole link that `tarry ui` printed. It holds a secret, "
                    "which is new at each start.",
                    403,
                )
            elif not slash:
                answer = RedirectResponse(f"/{self._secret}/")
            scope = {**scope, "root_path": f"/{self._secret}"}
        await answer(scope, receive, send)
