"""The real engine on a throw-away store, with time under the test's control."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Coroutine
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from tarry import durations
from tarry.client.connection import Client
from tarry.client.worker import Worker
from tarry.clock import SECOND, to_datetime
from tarry.errors import ContextError, UsageError
from tarry.runtime.current import step_scope
from tarry.runtime.definitions import Step, Workflows
from tarry.store.backend import Backend
from tarry.store.sqlite import Sqlite
from tarry.testing.virtual_clock import VirtualClock

T = TypeVar("T")
_QUIET_ROUNDS = 12  # of the loop, enough for a ring to reach a job and the job the store


class Environment(Worker):
    """Replays every run at every wake. Clients and workers that open meanwhile join it."""

    def __init__(self, workflows: Workflows | list[Workflows], *, start: datetime | None = None):
        super().__init__(workflows, max_resident=0, grace=0)
        begins = int(time.time()) * SECOND if start is None else durations.parse(start).micros
        self._clock = VirtualClock(begins)
        self._mocks: dict[Step[..., Any], Callable[..., Any]] = {}
        self._steps_waiting = 0

    def _backend(self) -> Backend:
        backend = Sqlite(Path(self._folder.name) / "tarry.db")
        backend.clock = self._clock
        return backend

    async def __aenter__(self) -> Self:
        if Client.stand_in is not None:
            raise ContextError("Another test environment is already open.")
        self._folder = tempfile.TemporaryDirectory(prefix="tarry-")
        await super().__aenter__()
        assert self.host is not None
        self.host.mocks = self._mocks
        Client.stand_in = self
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            await super().__aexit__(*error)
        finally:
            Client.stand_in = None
            self._folder.cleanup()

    def now(self) -> datetime:
        return to_datetime(self._clock.now())

    def mock(self, step: Step[..., Any], fake: Callable[..., Any]) -> None:
        """Calls `fake`, plain or async, in the step's place. Retries and types still apply."""
        if not isinstance(step, Step) or not callable(fake):
            raise UsageError("mock() takes a function marked with @wf.step, and its stand-in.")
        self._mocks[step] = fake

    async def settle(self) -> None:
        """Returns once every run waits for time to pass or for the outside, or has ended."""
        await self.run(self._advance_to(self._clock.now()))

    async def advance(self, duration: durations.Duration) -> None:
        """Lets that much time pass, with each timer firing in its turn."""
        await self.run(self._advance_to(durations.parse(duration).deadline(self._clock.now())))

    async def _advance_to(self, when: int) -> None:
        await self._quiet()
        while self._clock.skip(when):
            await self._quiet()
        self._clock.move_to(when)

    async def waiting_for(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.ensure_future(work)
        in_step = step_scope.get() is not None
        self._steps_waiting += in_step
        try:
            while not task.done():
                await self._quiet(unless=task.done)
                if not task.done() and not self._clock.skip():
                    await asyncio.wait([task], timeout=0.005)
            return task.result()
        finally:
            self._steps_waiting -= in_step
            task.cancel()

    async def _quiet(self, unless: Callable[[], bool] = lambda: False) -> None:
        host, quiet_rounds, rounds = self.host, 0, 0
        assert host is not None
        while quiet_rounds < _QUIET_ROUNDS and not unless():
            is_busy = (
                not self.store.is_idle
                or len(host.attempts) > self._steps_waiting
                or any(actor.busy for actor in host.residents.by_id.values())
            )
            quiet_rounds, rounds = 0 if is_busy else quiet_rounds + 1, rounds + 1
            await asyncio.sleep(0.001 if is_busy and rounds > 2000 else 0)
