"""Calls steps' functions, on the loop, in threads or in processes, and knows which are running."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, TypeVar

from tarry.runtime.current import StepScope
from tarry.runtime.framework import FRAMEWORKS
from tarry.runtime.specs import CallForm, StepSpec
from tarry.store.store import Store
from tarry.worker import forks
from tarry.worker.lease import Lease
from tarry.worker.progress import Progress
from tarry.worker.steps.dock import Dock
from tarry.worker.steps.gates import Gates
from tarry.worker.steps.outcomes import Stop
from tarry.worker.steps.outlet import Outlet
from tarry.worker.steps.processes import Processes
from tarry.worker.steps.threads import Loan, Result, Threads
from tarry.worker.steps.time_limits import TimeLimits

T = TypeVar("T")
Mocks = dict[StepSpec | str, Callable[..., Any]]  # a closure goes by its name


class Running(Protocol):
    outlet: Outlet
    is_in_a_thread: bool

    @property
    def run_id(self) -> str: ...
    def stop(self, why: Stop) -> None: ...
    def give_up_on(self) -> None: ...
    def leave_slot_to_thread(self) -> Callable[[], None]:
        """Returns what frees the attempt's slot, which it will then not do itself."""


class Runner:
    def __init__(self, store: Store, lease: Lease, progress: Progress, gates: Gates) -> None:
        self.store, self.clock, self.lease = store, store.clock, lease
        self.attempts: dict[Running, None] = {}  # running now, even if their run has ended
        self.dock = Dock(store, self.attempts)
        self._loop, self._telemetry = store.loop, store.telemetry
        self._progress = progress
        self.generation = forks.generation
        self._context = copy_context()
        self._mocks: Mocks = {}
        self._threads, self._gates = Threads(), gates
        self.processes = Processes(store)
        self.sentinel: asyncio.Task[Any] | None = None  # no step can reach it to cancel it

    @property
    def is_loop_ending(self) -> bool:
        """Whether every task is being cancelled, as at the end of `asyncio.run()`."""
        return self.sentinel is None or self.sentinel.done() or bool(self.sentinel.cancelling())

    def use_current_context(self) -> None:
        """Later steps see the caller's context variables."""
        self._context = copy_context()

    def use_mocks(self, mocks: Mocks) -> None:
        self._mocks = mocks

    def start(self, attempt: Running, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.attempts[attempt] = None
        return self._loop.create_task(work, context=self._context.copy())

    def ended(self, attempt: Running) -> None:
        self.attempts.pop(attempt, None)
        self._progress.made()

    def stop_all(self) -> None:
        for attempt in list(self.attempts):
            attempt.stop(Stop.SHUTDOWN)

    def give_up_on_all(self) -> None:
        for attempt in list(self.attempts):
            attempt.give_up_on()

    def is_in_a_process(self, step: StepSpec) -> bool:
        return step.address is not None and step not in self._mocks

    def call(
        self, attempt: Running, step: StepSpec, scope: StepScope, args: Any, kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        if step.is_bare and not (self._telemetry or self._mocks or FRAMEWORKS):
            return step.function(*args, **kwargs)  # type: ignore[no-any-return]
        function = self._mocks.get(step if step.context is None else step.name, step.function)
        call = partial(function, *args, **kwargs)
        if step.is_async or inspect.iscoroutinefunction(call.func):
            return self._watched(attempt, step, scope, partial(_on_the_loop, step, scope, call))
        return self._watched(
            attempt, step, scope, partial(self._in_a_thread, attempt, step, scope, call)
        )

    async def call_in_a_process(
        self, attempt: Running, step: StepSpec, scope: StepScope, form: CallForm, arguments: bytes
    ) -> bytes:
        """Its time limits begin once the child has imported it."""
        scope.lend_thread = Loan(self._loop, self._gates.processes)
        child = await self.processes.take(step)
        try:
            call = partial(child.call, step, scope, attempt.outlet, form, arguments)
            return await self._watched(attempt, step, scope, call)
        finally:
            await self.processes.give_back(child)

    def _watched(
        self,
        attempt: Running,
        step: StepSpec,
        scope: StepScope,
        call: Callable[[], Coroutine[Any, Any, T]],
    ) -> Coroutine[Any, Any, T]:
        has_limit = step.timeout or step.heartbeat_timeout
        work = TimeLimits(step, attempt.outlet).hold_for(call) if has_limit else call()
        if self._telemetry is None:
            return work
        return self._telemetry.step(
            scope.run_id, scope.trace, step.name, scope.step_id, scope.attempt, work
        )

    async def _in_a_thread(
        self, attempt: Running, step: StepSpec, scope: StepScope, call: partial[Any]
    ) -> Any:
        scope.lend_thread = Loan(self._loop, self._gates.threads)
        attempt.is_in_a_thread = True
        if around := [*(each.around_plain for each in FRAMEWORKS), *step.around]:
            work = self._threads.call_inside(around, scope.info(), call)
        else:
            work = self._threads.call(call)
        if not (step.timeout or step.heartbeat_timeout or around):
            value, error = await work
        else:
            value, error = await _to_its_end(work, attempt.leave_slot_to_thread())
        attempt.is_in_a_thread = False
        if error is not None:
            raise error
        if not inspect.isawaitable(value):
            return value
        with scope.lend_thread():  # a plain wrapper around an async function is done with it
            return await value


async def _on_the_loop(step: StepSpec, scope: StepScope, call: Callable[[], Any]) -> Any:
    around = [*(each.around_async for each in FRAMEWORKS), *step.around]
    if not around:  # an exit stack would set attributes on a frozen exception
        return await value if inspect.isawaitable(value := call()) else value
    async with AsyncExitStack() as stack:
        for make in around:
            if isinstance(manager := make(scope.info()), AbstractAsyncContextManager):
                await stack.enter_async_context(manager)
            else:
                stack.enter_context(manager)
        return await value if inspect.isawaitable(value := call()) else value


async def _to_its_end(work: Coroutine[Any, Any, Result], then: Callable[[], None]) -> Result:
    """A thread cannot be stopped, so it keeps its slot and its permit until it does end."""
    thread = asyncio.ensure_future(work)
    thread.add_done_callback(lambda _: then())
    await asyncio.wait([thread])
    return thread.result()
