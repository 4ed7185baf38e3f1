"""`tarry dev`: the page and webhooks, beside a worker that restarts when the source changes."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import click

from tarry.cli import apps, output, stopping
from tarry.cli.parameters import PORT, Address, store_option
from tarry.cli.serving import check_can_serve
from tarry.client.connection import Client

_HOST = "127.0.0.1"
_GRACE_SECONDS = 1


@click.command(short_help="Run APP as you edit it, with the web page and webhooks.")
@click.argument("app")
@store_option
@click.option("--port", type=PORT, default=8787, help="Of the page. 0 picks a free one.")
@click.option("--webhooks-port", type=PORT, default=8788)
def dev(app: str, store: str | None, port: int, webhooks_port: int) -> None:
    """Run a worker, the web page and webhooks on loopback. The worker restarts when a Python file
    changes, in this folder or in APP's.
    """
    from tarry.web import require, serve_webhooks, ui

    require("tarry dev", "watchfiles")
    source, _ = apps.split(app)
    folder = Path(source).resolve().parent if source.endswith(".py") else Path.cwd()
    check_can_serve(Address(_HOST, port), Address(_HOST, webhooks_port))

    async def serve() -> None:
        async with anyio.create_task_group() as parts:

            def begin(bound_port: int) -> None:
                url = f"http://{_HOST}:{bound_port}"
                output.line(f"Webhooks: {url}")
                parts.start_soon(_keep_a_worker, app, store, url, {Path.cwd(), folder})

            show = partial(ui.serve, on_link=lambda link: output.line(f"Web page: {link}"))
            parts.start_soon(show, _HOST, port)
            await serve_webhooks(_HOST, webhooks_port, begin)

    stopping.run(stopping.StopSignal(2 * stopping.SECONDS_TO_EXIT), Client(store), serve)


async def _keep_a_worker(app: str, store: str | None, url: str, folders: set[Path]) -> None:
    import watchfiles

    command = [sys.executable, "-m", "tarry", "worker", app, "--grace", f"{_GRACE_SECONDS}s"]
    # Python would take its cached bytecode for a file that changes twice in one second.
    environment = {"TARRY_WEBHOOK_URL": url, **os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    environment |= {"TARRY_STORE": store} if store else {}
    watching = watchfiles.awatch(
        *folders, watch_filter=watchfiles.PythonFilter(), ignore_permission_denied=True
    )
    async with aclosing(watching):
        while True:
            async with _worker(command, environment):
                changed = min(path for _, path in await anext(watching))
                output.note(f"{os.path.relpath(changed)} has changed, so the worker restarts.")


@asynccontextmanager
async def _worker(command: list[str], environment: dict[str, str]) -> AsyncIterator[None]:
    """It stops once the pipe is closed, so also if this process is killed."""
    its_end, our_end = os.pipe()
    child = await anyio.open_process(
        [*command, "--until-closed", str(its_end)],
        env=environment,
        pass_fds=[its_end],
        stdin=None,
        stdout=None,
        stderr=None,
    )
    os.close(its_end)

    async def report() -> None:
        if await child.wait():
            output.note("The worker has stopped. It starts again when you save a file.")

    try:
        async with anyio.create_task_group() as watching:
            watching.start_soon(report)
            yield
            watching.cancel_scope.cancel()
    finally:
        os.close(our_end)
        with anyio.move_on_after(_GRACE_SECONDS + stopping.SECONDS_TO_EXIT, shield=True):
            await child.aclose()  # which kills it if the time runs out
