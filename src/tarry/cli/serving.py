"""The commands that run until they are stopped: `worker` and `ui`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import anyio
import click

from tarry.cli import apps, log_format, stopping
from tarry.cli.parameters import ADDRESS, AGE, DURATION, PORT, Address, outbox_option, store_option
from tarry.cli.stopping import SECONDS_TO_EXIT, StopSignal
from tarry.client.connection import Client
from tarry.client.worker import Worker
from tarry.model import durations
from tarry.store.backend import Backend
from tarry.worker.settings import Settings


@click.command()
@click.argument("app")
@store_option
@click.option("--max-resident", default=Settings.max_resident, help="Idle runs kept in memory.")
@click.option("--max-steps", default=Settings.max_steps, help="Steps running at once.")
@click.option("--max-threads", default=Settings.max_threads, help="Plain def steps at once.")
@click.option(
    "--queue",
    "queues",
    multiple=True,
    help="Take this queue's steps, and run workflows only if it is 'default'. May be repeated.",
)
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
@click.option(
    "--stall-limit",
    type=DURATION,
    default=f"{Settings.stall_limit / 86400:g}d",
    help="How long a run may stay stalled before it fails.",
)
@click.option(
    "--build", help="Names the code.  [default: $TARRY_BUILD, else a digest of the source]"
)
@outbox_option
@click.option("--prune-after", type=AGE, help="Prune what ended this long ago, such as 30d.")
@click.option("--webhooks", type=ADDRESS, help="Also serve webhooks there.")
@click.option("--health", type=ADDRESS, help="Serve /healthz and /metrics there.")
@click.option("--until-closed", "parents_pipe", type=int, hidden=True)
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
    health: Address | None,
    parents_pipe: int | None,
    form: str | None,
    log_level: str,
    **settings: Any,
) -> None:
    """Run APP's workflows.

    SIGTERM or SIGINT makes it hand its runs over and exit. A second signal ends it at once.
    """
    stop = StopSignal(durations.length_in_seconds("grace", settings["grace"]) + SECONDS_TO_EXIT)
    opened = _StoppableWorker(stop, apps.load(app), store, **settings)
    check_can_serve(*filter(None, (webhooks, health)))
    log_format.configure(form, log_level)

    async def serve() -> None:
        if parents_pipe is not None:
            await anyio.wait_readable(parents_pipe)
        elif webhooks is None:
            await anyio.sleep_forever()
        else:
            from tarry.web import serve_webhooks

            await serve_webhooks(*webhooks)

    if health is None:
        return stopping.run(stop, opened, serve)
    from tarry.web import require, server

    require("--health", "prometheus_client")
    from tarry.web import probes

    stopping.run(stop, opened, serve, partial(server.serve, probes.app(opened), *health))


@click.command()
@store_option
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=PORT, default=8787, help="0 picks a free one.")
@click.option("--read-only", is_flag=True, help="Leave out all that changes a run.")
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A name under which a proxy serves it. May be repeated.",
)
@outbox_option
def ui(store: str | None, host: str, port: int, **settings: Any) -> None:
    """Serve the web page, and print its secret link."""
    from tarry.web.ui import serve

    page = partial(serve, host, port, **settings)
    stopping.run(StopSignal(SECONDS_TO_EXIT), Client(store, create=False), page)


def check_can_serve(*addresses: Address) -> None:
    """Before the store is opened, so that a wrong address leaves nothing behind."""
    with ExitStack() as listening:
        for address in addresses:
            from tarry.web.server import listen  # it says so if its extra is missing

            listening.enter_context(listen(*address))


class _StoppableWorker(Worker):
    def __init__(self, stop: StopSignal, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._stop = stop

    async def _if_older(self, backend: Backend) -> None:
        if await self._stop.interrupts(partial(super()._if_older, backend)):
            raise click.exceptions.Exit
