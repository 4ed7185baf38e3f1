"""The page's addresses, and the plumbing between a request and a page."""

from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route, Router

from tarry import errors
from tarry.client import connection
from tarry.operating import acting
from tarry.store.locations import Location
from tarry.web.ui import rendering
from tarry.web.ui.pages import (
    one_run,
    outbox,
    overview,
    queues,
    resuming,
    runs,
    schedules,
    starting,
    tokens,
)
from tarry.web.ui.visit import NotFoundError, Page, Redirect, RefusedFormError, Visit

Handler = Callable[[Visit], Coroutine[Any, Any, Page | Redirect]]

FORM_BYTES = 4 * 2**20
_STATIC = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_STATUSES: list[tuple[type[Exception], int]] = [
    (NotFoundError, 404),
    (errors.RunNotFoundError, 404),
    (errors.HookNotFoundError, 404),
    (errors.ScheduleNotFoundError, 404),
    (errors.EntityConflictError, 409),
    (errors.HookResumeConflictError, 409),
    (errors.StoreError, 503),
    (errors.ContextError, 503),
    (errors.TarryError, 400),
]


class Settings(NamedTuple):
    read_only: bool
    outboxes: Sequence[Location]


def router(settings: Settings) -> Router:
    def route(path: str, handler: Handler, *methods: str) -> Route:
        async def endpoint(request: Request) -> Response:
            return await _answer(request, handler, settings, takes_form="POST" in methods)

        return Route(path, endpoint, methods=methods)

    views: dict[str, Handler] = {
        "/": overview.overview,
        "/runs": runs.run_list,
        "/runs/{run_id}": one_run.run,
        "/runs/{run_id}/events/{seq}": one_run.event,
        "/runs/{run_id}/state": one_run.state,
        "/queues": queues.overview,
        "/limit": queues.limit,
        "/schedules": schedules.schedule_list,
        "/schedule": schedules.one,
        "/outbox": outbox.refused,
    }
    changes: dict[str, Handler] = {
        "/resume": resuming.resume,
        "/start": starting.start,
        "/act": runs.act_on_all,
        **{f"/runs/{{run_id}}/{verb}": partial(one_run.act, verb) for verb in acting.FITS},
        "/runs/{run_id}/rewind": one_run.rewind,
        "/limit/{verb}": queues.change,
        "/schedule/{verb}": schedules.act,
        "/outbox/{verb}": outbox.act,
    }
    if not settings.read_only:
        views |= {"/start": starting.form, "/act": runs.count}
    routes = [
        *(_static(name, media_type) for name, media_type in _STATIC.items()),
        *(route(path, page, "GET") for path, page in views.items()),
        # These two only read. They take POST so that a token need never be in a URL.
        route("/hooks", tokens.hook_list, "GET", "POST"),
        route("/token", tokens.token, "GET", "POST"),
        *(
            route(path, action, "POST")
            for path, action in changes.items()
            if not settings.read_only
        ),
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
    request: Request, handler: Handler, settings: Settings, *, takes_form: bool
) -> Response:
    base, status, now = quote(request.scope.get("root_path", "").rstrip("/")), 200, 0
    try:
        given = await _form(request) if takes_form else request.query_params
        client = connection.current()
        outboxes = [*settings.outboxes, *client.outbox_locations]
        page = await client.run(handler(Visit(client.store, outboxes, request.path_params, given)))
        now = client.store.clock.now()
    except errors.TarryError as error:
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        refusal = error if isinstance(error, RefusedFormError) else None
        page = Page("problem.html", message=str(error), status=status, refusal=refusal)
    except ClientDisconnect:
        return Response(status_code=400)
    if isinstance(page, Redirect):
        return RedirectResponse(base + page.path, 303)
    text = rendering.render(page, base=base, now=now, read_only=settings.read_only)
    return HTMLResponse(text, status)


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
