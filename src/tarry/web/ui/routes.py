"""The page's addresses, and the plumbing between a request and a page."""

from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, Router

from tarry import errors
from tarry.client import connection
from tarry.web.ui import actions, pages, rendering
from tarry.web.ui.visit import NotFoundError, Page, Redirect, Visit

Handler = Callable[[Visit], Coroutine[Any, Any, Page | Redirect]]

FORM_BYTES = 4 * 2**20
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUSES: list[tuple[type[Exception], int]] = [
    (NotFoundError, 404),
    (errors.RunNotFoundError, 404),
    (errors.HookNotFoundError, 404),
    (errors.EntityConflictError, 409),
    (errors.HookResumeConflictError, 409),
    (errors.StoreError, 503),
    (errors.ContextError, 503),
    (errors.TarryError, 400),
]


def router(read_only: bool) -> Router:
    def route(path: str, handler: Handler, *methods: str) -> Route:
        async def endpoint(request: Request) -> Response:
            return await _answer(request, handler, read_only, takes_form="POST" in methods)

        return Route(path, endpoint, methods=methods)

    changes = {
        "/resume": actions.resume,
        "/runs/{run_id}/cancel": actions.cancel,
        "/runs/{run_id}/terminate": actions.terminate,
        "/runs/{run_id}/retry": actions.retry,
        "/runs/{run_id}/pause": actions.pause,
        "/runs/{run_id}/unpause": actions.unpause,
        "/runs/{run_id}/rewind": actions.rewind,
    }
    routes = [
        *(_static(name, media_type) for name, media_type in _STATIC.items()),
        route("/", pages.overview, "GET"),
        route("/runs", pages.run_list, "GET"),
        route("/runs/{run_id}", pages.run, "GET"),
        route("/runs/{run_id}/events/{seq}", pages.event, "GET"),
        # These two only read. They take POST so that a token need never be in a URL.
        route("/hooks", pages.hook_list, "GET", "POST"),
        route("/token", pages.token, "GET", "POST"),
        *(route(path, action, "POST") for path, action in changes.items() if not read_only),
        route("/{anything:path}", _not_found, "GET"),
    ]
    return Router(routes, redirect_slashes=False)


def _static(name: str, media_type: str) -> Route:
    content = (Path(__file__).parent / "static" / name).read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(f"/static/{name}", endpoint)


async def _not_found(visit: Visit) -> Page:
    raise NotFoundError("There is no such page.")


async def _answer(
    request: Request, handler: Handler, read_only: bool, *, takes_form: bool
) -> Response:
    base, status, now = quote(request.scope.get("root_path", "").rstrip("/")), 200, 0
    try:
        given = await _form(request) if takes_form else request.query_params
        client = connection.current()
        page = await client.run(handler(Visit(client.store, request.path_params, given)))
        now = client.store.clock.now()
    except errors.TarryError as error:
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        page = Page("problem.html", message=str(error), status=status)
    except ClientDisconnect:
        return Response(status_code=400)
    if isinstance(page, Redirect):
        return RedirectResponse(base + page.path, 303)
    return HTMLResponse(rendering.render(page, base=base, now=now, read_only=read_only), status)


async def _form(request: Request) -> ImmutableMultiDict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > FORM_BYTES:
            raise errors.LimitError(
                f"The form is larger than the limit of {FORM_BYTES:,} bytes. "
                "Send a larger payload with `tarry resume`."
            )
    try:
        return ImmutableMultiDict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeDecodeError:
        raise errors.UsageError("The form is not UTF-8.") from None
