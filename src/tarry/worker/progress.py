"""Lets a job wait for the worker to get something done."""

from collections.abc import Callable

import anyio


class Progress:
    """It is made whenever an attempt ends, a run rests or leaves, or a queue is empty."""

    def __init__(self) -> None:
        self._callbacks: dict[Callable[[], None], None] = {}

    def on_next(self, callback: Callable[[], None]) -> None:
        self._callbacks[callback] = None

    async def next(self) -> None:
        progressed = anyio.Event()
        self.on_next(progressed.set)
        await progressed.wait()

    def made(self) -> None:
        if self._callbacks:
            callbacks, self._callbacks = self._callbacks, {}
            for callback in callbacks:
                callback()
