"""What a run actor needs from its worker."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from tarry.model.commands import QueueCommand
from tarry.model.deaths import Deaths
from tarry.model.events import AnyEvent
from tarry.model.holds import Build
from tarry.runtime.machine import Output
from tarry.runtime.specs import WorkflowSpec
from tarry.runtime.steps import StepCall
from tarry.store.rows import WorkerRow
from tarry.store.rules.flush import Flush


class Resident(Protocol):
    """A run actor, as its worker sees it."""

    run_id: str

    def evict(self) -> None: ...


class Home(Protocol):
    """Keeps track of the runs in memory, and decides which stay."""

    @property
    def keeps_bodies(self) -> bool: ...
    @property
    def is_draining(self) -> bool: ...
    def workflow_for(self, name: str, *, is_arriving: bool) -> WorkflowSpec | None:
        """None if this worker should not keep the run."""

    def working(self, actor: Resident) -> None: ...
    def resting(self, actor: Resident, open_steps: int, *, is_needed: bool) -> None:
        """If it `is_needed`, a step that waits in the store needs its body."""

    def left(self, actor: Resident) -> None: ...


class Terms(NamedTuple):
    """What a worker's runs go by when its code cannot go on with them."""

    build: Build
    stall_limit: int
    workers: Callable[[], Awaitable[list[WorkerRow]]]  # reads them afresh
    trials: asyncio.Lock  # bodies that may have killed a worker are tried one at a time


class Steps(Protocol):
    """One run's attempts at steps. They outlive its machine, so a replay repeats none."""

    has_priority: bool
    bound: Mapping[int, StepCall]

    @property
    def has_attempts(self) -> bool: ...
    @property
    def are_running(self) -> bool: ...
    @property
    def need_their_body(self) -> bool: ...
    @property
    def need_a_slot(self) -> bool: ...
    def next_retry(self) -> int | None: ...
    @property
    def outcomes(self) -> Sequence[AnyEvent]: ...
    @property
    def outcomes_go_first(self) -> bool: ...
    def adopt(self, replayed: Output, deaths: Deaths) -> None: ...
    def keep_only(self, running: Mapping[int, int]) -> None: ...
    def reserve(self, output: Output, now: int) -> list[AnyEvent]: ...
    @property
    def commands(self) -> Sequence[QueueCommand]: ...
    def take_commands(self) -> Sequence[QueueCommand]: ...
    def committed(self, outcomes: int) -> None: ...
    def launch(self, output: Output) -> None: ...
    def abandon(self) -> None: ...
    def close(self) -> None: ...


class Trouble(Protocol):
    def store_failed(self, error: Exception) -> None: ...
    def store_went_back(self) -> None: ...


StepsMaker = Callable[[str, Callable[[], None]], Steps]  # from a run's id, and how to wake it
Outfit = Callable[[Flush, str | None], None]  # adds to a flush what only the worker knows
