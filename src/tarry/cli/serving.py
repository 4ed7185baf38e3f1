"""The commands that run until they are stopped: `worker` and `ui`."""

import asyncio
import faulthandler
import importlib
import importlib.util
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType
from typing import Any

import anyio
import click

from tarry import logs
from tarry.cli import apps, log_format
from tarry.cli.parameters import ADDRESS, AGE, DURATION, Address, outbox_option, store_option
from tarry.client.connection import Client
from tarry.client.worker import Worker
from tarry.model import durations
from tarry.store.backend import Backend
from tarry.worker.settings import Settings

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_TO_EXIT = 4  # after the grace period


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
    stop = _StopSignal(durations.length_in_seconds("grace", settings["grace"]) + _SECONDS_TO_EXIT)
    opened = _StoppableWorker(stop, apps.load(app), store, **settings)
    if webhooks is not None:
        _check_can_serve(webhooks)
    log_format.configure(form, log_level)

    async def serve() -> None:
        if webhooks is None:
            await anyio.sleep_forever()
        else:
            from tarry.web import serve_webhooks

            await serve_webhooks(*webhooks)

    _run(partial(_until_stopped, stop, opened, serve))


@click.command()
@store_option
@click.option("--host", default="127.0.0.1")
@click.option("--port", type=click.IntRange(0, 2**16 - 1), default=8787, help="0 picks a free one.")
@click.option("--read-only", is_flag=True, help="Leave out all that changes a run.")
def ui(store: str | None, host: str, port: int, read_only: bool) -> None:
    """Serve the web page, and print its secret link."""
    from tarry.web.ui import serve

    page = partial(serve, host, port, read_only=read_only)
    _run(partial(_until_stopped, _StopSignal(_SECONDS_TO_EXIT), Client(store, create=False), page))


def _check_can_serve(address: Address) -> None:
    """Before the store is opened, so that a wrong address leaves nothing behind."""
    from tarry.web.server import listen  # it says so if its extra is missing

    listen(*address).close()


def _run(main: Callable[[], Awaitable[None]]) -> None:
    has_uvloop = importlib.util.find_spec("uvloop") is not None
    new_loop = importlib.import_module("uvloop").new_event_loop if has_uvloop else None
    anyio.run(main, backend_options={"loop_factory": new_loop})


def _exit_now() -> None:
    """Python would wait for a thread that is stuck, or for a step that never gives way."""
    logs.warn("exit_forced", cause="a step, a thread or a lifespan has not ended in time")
    os._exit(0)


class _StopSignal:
    """Cancels only what waits. Opening and closing a worker are left to finish."""

    def __init__(self, seconds_to_exit: float) -> None:
        self._deadline = threading.Timer(min(seconds_to_exit, threading.TIMEOUT_MAX), _exit_now)
        self._deadline.daemon = True
        self._has_come = False
        self._waiting: anyio.CancelScope | None = None

    async def receive(self, listening: anyio.Event) -> None:
        with anyio.open_signal_receiver(*_STOP_SIGNALS) as signals:
            for number in _STOP_SIGNALS:
                signal.signal(number, partial(self._on_signal, signal.getsignal(number)))
            listening.set()
            await anext(signals)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        self._has_come = True
        if self._waiting is not None:
            self._waiting.cancel()

    def _on_signal(self, loops_handler: Any, number: int, frame: FrameType | None) -> None:
        """This runs even while a step blocks the loop."""
        if self._deadline.ident is not None:  # the second
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._deadline.start()
        # That thread needs the GIL, which a step may hold.
        faulthandler.dump_traceback_later(min(self._deadline.interval + 0.5, 2**31), exit=True)
        loops_handler(number, frame)

    async def interrupts(self, work: Callable[[], Awaitable[object]]) -> bool:
        with anyio.CancelScope() as self._waiting:
            if not self._has_come:
                await work()
        return self._has_come


class _StoppableWorker(Worker):
    def __init__(self, stop: _StopSignal, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._stop = stop

    async def _if_older(self, backend: Backend) -> None:
        if await self._stop.interrupts(partial(super()._if_older, backend)):
            raise click.exceptions.Exit


async def _until_stopped(
    stop: _StopSignal, client: Client, serve: Callable[[], Awaitable[object]]
) -> None:
    # Not in a task group, which would wrap a lifespan's exit and cancel the worker's clean-up.
    listening = anyio.Event()
    receiving = asyncio.ensure_future(stop.receive(listening))
    try:
        await listening.wait()
        async with client:
            await stop.interrupts(serve)
    finally:
        receiving.cancel()
