"""The real engine on a throw-away store, with time under the test's control."""

import asyncio
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from tarry.actors.run.cycle import Phase
from tarry.client.connection import Client
from tarry.client.worker import Worker
from tarry.errors import ContextError, UsageError
from tarry.model import durations
from tarry.model.clock import SECOND, to_datetime
from tarry.runtime.current import step_scope
from tarry.runtime.definitions import Step, Workflow, Workflows, check_name
from tarry.store.backend import Backend
from tarry.store.locations import Location
from tarry.store.rows import Values
from tarry.store.secrecy.keys import Given
from tarry.store.sqlite.backend import Sqlite
from tarry.testing import stand_ins, unserved
from tarry.testing.virtual_clock import VirtualClock
from tarry.worker.steps.runner import Mocks

T = TypeVar("T")
_QUIET_ROUNDS = 12  # of the loop, enough for a notice to reach a job and the job the store
_WAITING = (Phase.RESTING, Phase.HELD)
_BUSY_SECONDS = 0.001
_IDLE_SECONDS = 0.005
_BLOCKED_SECONDS = 5
_ANOTHER_LOOP = (
    "The test environment was opened on another event loop, which is stopped or blocked. Open it "
    "on the test's own loop, and call a blocking test client with asyncio.to_thread()."
)


class _ThrowAwaySqlite(Sqlite):
    """Nothing in it outlives the test, so a commit need not wait for the disk."""

    async def open(self, *, create: bool) -> list[Values]:
        charter = await super().open(create=create)
        await self._writer.call(
            lambda file: file.connection().execute("PRAGMA synchronous = OFF").close()
        )
        return charter


class _StandIn(Client):
    """Stands in from the moment that its store is open, so that lifespans join it too."""

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        # All are one store to an outbox, so one database can serve a whole suite.
        await self.store.amend(lambda charter: replace(charter, id="a test environment"))
        Client.stand_in = self
        return self

    async def __aexit__(self, *error: object) -> None:
        Client.stand_in = None
        await super().__aexit__(*error)


class Environment(Worker, _StandIn):
    """Replays every run at every wake. Clients and workers that open meanwhile join it."""

    def __init__(
        self,
        workflows: Workflows | list[Workflows],
        *,
        start: datetime | None = None,
        outboxes: Iterable[Location] = (),
        encryption_keys: Given = None,
    ):
        super().__init__(
            workflows,
            max_resident=0,
            grace=0,
            stall_limit=0,
            build="test",
            outboxes=outboxes,
            encryption_keys=encryption_keys,
        )
        self._queues = None  # all of them
        if start is not None and not isinstance(start, datetime):
            raise UsageError(f"start= takes an aware datetime, not {start!r:.80}.")
        begins = int(time.time()) * SECOND if start is None else durations.parse(start).micros
        self._clock = VirtualClock(begins)
        self._mocks: Mocks = {}
        self._stand_ins: list[tuple[Workflow[..., Any], Callable[..., Any]]] = []
        self._awaited_by_steps: dict[asyncio.Task[Any], str] = {}  # such a step lets time pass

    def _backend(self) -> Backend:
        backend = _ThrowAwaySqlite(Path(self._folder.name) / "tarry.db")
        backend.clock = self._clock
        return backend

    async def __aenter__(self) -> Self:
        if Client.stand_in is not None:
            raise ContextError("Another test environment is already open.")
        self._folder = tempfile.TemporaryDirectory(prefix="tarry-")
        try:
            await super().__aenter__()
        except BaseException:
            self._folder.cleanup()
            raise
        assert self.supervisor is not None
        self.supervisor.runner.use_mocks(self._mocks)
        self._use_stand_ins()
        return self

    async def _adopt(self, apps: list[Workflows]) -> None:
        await super()._adopt(apps)
        self._use_stand_ins()

    def _use_stand_ins(self) -> None:
        if self._stand_ins and (supervisor := self.supervisor) is not None:
            for workflow, fake in self._stand_ins:
                made = stand_ins.for_workflow(
                    supervisor.workflows.get(workflow.name, workflow), fake
                )
                supervisor.workflows.update(dict.fromkeys(made.names, made))
            supervisor.lease.announce()
            supervisor.look_now()

    def run(self, work: Coroutine[Any, Any, T]) -> "Coroutine[Any, Any, T] | asyncio.Future[T]":
        if asyncio.get_running_loop() is self.store.loop or step_scope.get() is not None:
            return super().run(work)
        return self._run_from_another_loop(work)

    async def _run_from_another_loop(self, work: Coroutine[Any, Any, T]) -> T:
        loop, turned = self.store.loop, Future[None]()
        try:
            if not loop.is_running():
                raise TimeoutError
            loop.call_soon_threadsafe(turned.set_result, None)
            await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(turned)), _BLOCKED_SECONDS)
        except TimeoutError:
            work.close()
            raise ContextError(_ANOTHER_LOOP) from None
        return await super().run(work)

    async def __aexit__(self, *error: object) -> None:
        if Client.stand_in is self and asyncio.get_running_loop() is not self.store.loop:
            Client.stand_in = None  # so that the next test may open its own
            raise ContextError(_ANOTHER_LOOP)
        try:
            await super().__aexit__(*error)
        finally:
            self._folder.cleanup()

    def now(self) -> datetime:
        return to_datetime(self._clock.now())

    def mock(self, step: Callable[..., Any] | str, fake: Callable[..., Any]) -> None:
        """Calls `fake`, plain or async, in place of a step, a `run_step` name or a workflow.

        Retries and types still apply. A workflow's fake is its body, and is replayed like one.
        """
        mocked = getattr(step, "__func__", step)  # a method, taken from an instance
        if not isinstance(mocked, Step | Workflow | str) or not callable(fake):
            raise UsageError(
                "mock() takes a function marked with @wf.step or @wf.workflow, or the name that "
                "run_step is given, and then its stand-in."
            )
        if isinstance(mocked, Workflow):
            self._stand_ins.append((mocked, fake))
            self._use_stand_ins()
        else:
            self._mocks[check_name("step name", mocked) if isinstance(mocked, str) else mocked] = (
                fake
            )

    async def settle(self) -> None:
        """Returns once every run waits for time to pass or for the outside, or has ended."""
        await self.advance(0)

    async def advance(self, duration: durations.Duration) -> None:
        """Lets that much time pass, with each timer firing in its turn."""
        if Client.stand_in is not self:
            raise ContextError("The environment is not open. Use it in `async with`.")
        await self.run(self._advance_to(durations.parse(duration).deadline(self._clock.now())))

    async def _advance_to(self, when: int) -> None:
        assert self.supervisor is not None
        self.supervisor.look_now()
        await self._quiet()
        while self._clock.skip(when):
            await self._quiet()
        self._clock.move_to(when)

    async def expect_served(self, run_id: str) -> None:
        assert self.supervisor is not None
        await unserved.check(self.store, run_id, self.supervisor.workflows, alone=True)

    async def waiting_for(self, run_id: str, work: Coroutine[Any, Any, T]) -> T:
        assert self.supervisor is not None
        task = asyncio.ensure_future(work)
        if scope := step_scope.get():
            self._awaited_by_steps[task] = scope.step_id
            task.add_done_callback(self._awaited_by_steps.pop)
        try:
            while not task.done():
                await self._quiet(unless=task.done)
                if not task.done():
                    await unserved.check(self.store, run_id, self.supervisor.workflows)
                    await self._quiet(unless=task.done)
                if not task.done() and not self._clock.skip():
                    await asyncio.wait([task], timeout=_IDLE_SECONDS)
            return task.result()
        finally:
            task.cancel()

    async def _quiet(self, unless: Callable[[], bool] = lambda: False) -> None:
        quiet_rounds, alarms_rung = 0, self._clock.alarms_rung
        while not unless():
            # An alarm that another waiter rang needs its rounds too.
            if self._is_busy() or alarms_rung != self._clock.alarms_rung:
                quiet_rounds, alarms_rung = 0, self._clock.alarms_rung
                await asyncio.sleep(_BUSY_SECONDS)
            elif (quiet_rounds := quiet_rounds + 1) > _QUIET_ROUNDS:
                return
            else:
                await asyncio.sleep(0)

    def _is_busy(self) -> bool:
        supervisor = self.supervisor
        assert supervisor is not None
        return (
            not self.store.is_idle
            or supervisor.is_looking_for_work
            or len(supervisor.runner.attempts) > len(set(self._awaited_by_steps.values()))
            or any(actor.phase not in _WAITING for actor in supervisor.residents.by_id.values())
        )
