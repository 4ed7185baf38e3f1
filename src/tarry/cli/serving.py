"""The commands that run until they are stopped: `worker` and `ui`."""

import asyncio
import importlib
import importlib.util
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

import click

from tarry.actors.host import Settings
from tarry.cli import apps, log_format
from tarry.cli.parameters import ADDRESS, DURATION, Address, store_option
from tarry.client.connection import Client
from tarry.client.worker import Worker

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@click.command()
@click.argument("app")
@store_option
@click.option("--max-resident", default=Settings.max_resident, help="Idle runs kept in memory.")
@click.option("--max-steps", default=Settings.max_steps, help="Steps running at once.")
@click.option(
    "--lease",
    type=DURATION,
    default=f"{Settings.lease:g}s",
    help="How long it may be silent before others take its runs.",
)
@click.option(
    "--grace",
    type=DURATION,
    default=f"{Settings.grace:g}s",
    help="How long running steps get to finish when it stops.",
)
@click.option("--webhooks", type=ADDRESS, help="Also serve webhooks there.")
@click.option(
    "--log-format", "form", type=click.Choice(["console", "json"]), help="[default: console]"
)
@click.option(
    "--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"
)
def worker(
    app: str,
    store: str | None,
    webhooks: Address | None,
    form: str | None,
    log_level: str,
    **settings: Any,
) -> None:
    """Run APP's workflows.

    SIGTERM or SIGINT makes it hand its runs over and exit. A second signal ends it at once.
    """
    opened = Worker(apps.load(app), store, **settings)
    if webhooks is not None:
        _check_can_serve(webhooks)
    log_format.configure(form, log_level)

    async def serve() -> None:
        if webhooks is None:
            await asyncio.Event().wait()
        else:
            from tarry.web import serve_webhooks

            await serve_webhooks(*webhooks)

    _run(_until_stopped(opened, serve))


@click.command()
@store_option
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 2**16 - 1), default=8787, help="0 picks a free one.")
@click.option("--read-only", is_flag=True, help="Leave out resume, cancel, terminate and retry.")
def ui(store: str | None, host: str, port: int, read_only: bool) -> None:
    """Serve the web page, and print its secret link."""
    from tarry.web.ui import serve

    _run(
        _until_stopped(Client(store, create=False), lambda: serve(host, port, read_only=read_only))
    )


def _check_can_serve(address: Address) -> None:
    """Before the store is opened, so that a wrong address leaves nothing behind."""
    from tarry.web.server import listen  # it says so if its extra is missing

    listen(*address).close()


def _run(main: Coroutine[Any, Any, None]) -> None:
    has_uvloop = importlib.util.find_spec("uvloop") is not None
    new_loop = importlib.import_module("uvloop").new_event_loop if has_uvloop else None
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main)


async def _until_stopped(
    client: AbstractAsyncContextManager[object], serve: Callable[[], Awaitable[object]]
) -> None:
    loop = asyncio.get_running_loop()
    stopped = loop.create_future()

    def stop() -> None:
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
        if not stopped.done():
            stopped.set_result(None)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    async with client:
        serving = asyncio.ensure_future(serve())
        await asyncio.wait([serving, stopped], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
