"""Runs a command's work until a signal stops it."""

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

from tarry import logs
from tarry.client.connection import Client

Job = Callable[[], Awaitable[Any]]
SECONDS_TO_EXIT = 4  # after the grace period
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(stop: "StopSignal", client: Client, serve: Job, beside: Job | None = None) -> None:
    """`beside` goes on from before the client opens until it has closed."""
    has_uvloop = importlib.util.find_spec("uvloop") is not None
    new_loop = importlib.import_module("uvloop").new_event_loop if has_uvloop else None
    anyio.run(
        _until_stopped, stop, client, serve, beside, backend_options={"loop_factory": new_loop}
    )


def _exit_now() -> None:
    """Python would wait for a thread that is stuck, or for a step that never gives way."""
    logs.warn("exit_forced", cause="a step, a thread or a lifespan has not ended in time")
    os._exit(0)


class StopSignal:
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

    async def interrupts(self, work: Job) -> bool:
        with anyio.CancelScope() as self._waiting:
            if not self._has_come:
                await work()
        return self._has_come


async def _until_stopped(stop: StopSignal, client: Client, serve: Job, beside: Job | None) -> None:
    # Not in a task group, which would wrap a lifespan's exit and cancel the worker's clean-up.
    listening = anyio.Event()
    jobs = [stop.receive(listening), *([beside()] if beside else [])]
    tasks = [*map(asyncio.ensure_future, jobs)]
    try:
        await listening.wait()
        async with client:
            await stop.interrupts(serve)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
