"""What the actors of one worker share."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

from tarry import logs
from tarry.actors.attempt import Attempt
from tarry.actors.gates import Gate, LimitedGate
from tarry.actors.residents import Residents
from tarry.actors.run import RunActor
from tarry.actors.token import Tokens
from tarry.actors.watchdog import Watchdog
from tarry.codec import shapes
from tarry.errors import UsageError
from tarry.model import commands
from tarry.runtime.definitions import Step, Workflow
from tarry.store import requests
from tarry.store.rows import WorkerRow

T = TypeVar("T")
_SECONDS_BETWEEN_REPORTS = 5


@dataclass(frozen=True)
class Settings:
    max_resident: int = 1000
    max_steps: int = 1000
    lease: float = 10.0
    grace: float = 5.0

    def __post_init__(self) -> None:
        for name, least in (("max_resident", 0), ("max_steps", 1)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise UsageError(f"{name} must be a whole number from {least}, not {value!r}.")
        if self.lease <= 0:
            raise UsageError("The lease must be longer than zero.")


class Host:
    def __init__(
        self, tokens: Tokens, workflows: dict[str, Workflow[..., Any]], settings: Settings
    ) -> None:
        self.tokens = tokens
        self.store = store = tokens.store
        self.id, self.loop, self.clock = store.id, store.loop, store.clock
        self.telemetry = store.telemetry
        self.workflows = workflows
        self.settings = settings
        self.context = copy_context()  # what steps start from
        self.residents = Residents(settings.max_resident, self._changed)
        self.slots = Gate(settings.max_steps)
        self.gates: dict[str, LimitedGate] = {}
        self.attempts: dict[Attempt, None] = {}  # running now, even if their run has ended
        self.mocks: dict[Step[..., Any], Callable[..., Any]] = {}
        self.watchdog = Watchdog(store, settings.lease)
        self.peers: list[WorkerRow] = []
        self.draining = False
        self.leased_until = -math.inf  # on the loop's clock: nobody can take its runs before then
        self.failed_at = -math.inf
        self.on_change: Callable[[], None] | None = None  # called once: a run or a step has ended
        self._sharing: dict[str, int] = {}
        self._turns: dict[str, int] = {}
        self._shapes: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._threads: Any = None
        self._reported_at = -math.inf

    @property
    def room(self) -> int:
        """How many more runs it can work on."""
        return 0 if self.draining else 2 * self.settings.max_steps + 8 - self.residents.active

    def admits(self) -> bool:
        """Whether to keep a run that was just added."""
        return not self.draining and self.room >= 0

    def set_peers(self, peers: list[WorkerRow]) -> None:
        self.peers, self._sharing = peers, {}
        for peer in peers:
            for name in () if peer.draining else peer.workflow_names():
                self._sharing[name] = self._sharing.get(name, 0) + 1

    def offer(self, start: commands.Start) -> None:
        """Has a new run come straight here, if it is this worker's turn."""
        name = start.workflow
        if name in self.workflows and self.room > 0:
            self._turns[name] = turn = (self._turns.get(name, 0) + 1) % (
                self._sharing.get(name, 0) + 1
            )
            if turn == 0:
                start.owner = self.id

    def hear(self, run_id: str, news: requests.Taken | requests.Message | None) -> None:
        if not run_id:
            return
        if isinstance(news, requests.Taken):
            self.residents.add(RunActor(self, run_id)).begin(news)
        else:
            actor = self.residents.by_id.get(run_id) or self.residents.add(RunActor(self, run_id))
            actor.notify(news)

    def prepare(self, flush: requests.Flush, trace: str | None) -> None:
        """Adds to a body's commands what only its worker knows."""
        for command in flush.commands:
            if type(command) is commands.CreateHook and command.shape not in self._shapes:
                self._save_shape(command.shape)
            elif type(command) is commands.MakeCall:
                if type(command.call) is commands.Start:
                    self.offer(command.call)
                if self.telemetry is not None:
                    self.telemetry.called(command.call, flush.run_id, trace)

    def _save_shape(self, shape: str) -> None:
        def saved(answer: object) -> None:
            if isinstance(answer, Exception):
                self._shapes.discard(shape)

        self._shapes.add(shape)
        self.store.submit(requests.SaveShape(shape, shapes.SCHEMAS[shape]), saved)

    def gate_for(self, step: Step[..., Any]) -> Gate:
        if step.full_name not in self.gates:
            self.gates[step.full_name] = LimitedGate(self.store, self.slots, step)
        return self.gates[step.full_name]

    def attempt_ended(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt, None)
        self._changed()

    def _changed(self) -> None:
        if self.on_change is not None:
            notify, self.on_change = self.on_change, None
            notify()

    async def in_thread(self, call: Callable[[], T]) -> T:
        import anyio.to_thread

        self._threads = self._threads or anyio.CapacityLimiter(math.inf)  # the slots bound them
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._threads)

    def spawn(self, work: Coroutine[Any, Any, T], then: Callable[[asyncio.Task[T]], None]) -> None:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(then)

    def report(self, error: Exception) -> None:
        """Warns that the store failed, but not once for every run."""
        self.failed_at = self.loop.time()
        if self.failed_at > self._reported_at + _SECONDS_BETWEEN_REPORTS:
            self._reported_at = self.failed_at
            logs.warn("store_error", error=str(error), action="retrying")
