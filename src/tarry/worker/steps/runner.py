"""Calls steps' functions, on the loop or in threads, and knows which attempts are running."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

from tarry.runtime.current import StepScope
from tarry.runtime.specs import StepSpec
from tarry.store.store import Store
from tarry.worker.lease import Lease
from tarry.worker.progress import Progress
from tarry.worker.steps.gates import ThreadGate
from tarry.worker.steps.outcomes import Stop
from tarry.worker.steps.threads import Loan, Result, Threads


class Running(Protocol):
    @property
    def run_id(self) -> str: ...
    def stop(self, why: Stop) -> None: ...
    def give_up_on(self) -> None: ...
    def leave_slot_to_thread(self) -> Callable[[], None]:
        """Returns what frees the attempt's slot, which it will then not do itself."""


class Runner:
    def __init__(
        self, store: Store, lease: Lease, progress: Progress, thread_gate: ThreadGate
    ) -> None:
        self.worker_id, self.clock, self.lease = store.id, store.clock, lease
        self.attempts: dict[Running, None] = {}  # running now, even if their run has ended
        self._loop, self._telemetry = store.loop, store.telemetry
        self._progress = progress
        self._context = copy_context()
        self._mocks: dict[StepSpec, Callable[..., Any]] = {}
        self._threads, self._thread_gate = Threads(), thread_gate
        self.sentinel: asyncio.Task[Any] | None = None  # no step can reach it to cancel it

    @property
    def is_loop_ending(self) -> bool:
        """Whether every task is being cancelled, as at the end of `asyncio.run()`."""
        return self.sentinel is None or self.sentinel.done() or bool(self.sentinel.cancelling())

    def use_current_context(self) -> None:
        """Later steps see the caller's context variables."""
        self._context = copy_context()

    def use_mocks(self, mocks: dict[StepSpec, Callable[..., Any]]) -> None:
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

    def call(
        self, attempt: Running, step: StepSpec, scope: StepScope, args: Any, kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        is_bare = step.timeout is None and not (step.around or self._telemetry or self._mocks)
        if is_bare and step.is_async:
            return step.function(*args, **kwargs)  # type: ignore[no-any-return]
        call = partial(self._mocks.get(step, step.function), *args, **kwargs)
        work = self._within_timeout(attempt, step, scope, call)
        if self._telemetry is None:
            return work
        return self._telemetry.step(
            scope.run_id, scope.trace, step.name, scope.step_id, scope.attempt, work
        )

    async def _within_timeout(
        self, attempt: Running, step: StepSpec, scope: StepScope, call: partial[Any]
    ) -> Any:
        try:
            async with asyncio.timeout(step.timeout) as limit:
                if step.is_async or inspect.iscoroutinefunction(call.func):
                    return await _on_the_loop(step, scope, call)
                return await self._in_a_thread(attempt, step, scope, call)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The step {step.name} ran past its {step.timeout:g} s.") from None

    async def _in_a_thread(
        self, attempt: Running, step: StepSpec, scope: StepScope, call: partial[Any]
    ) -> Any:
        scope.lend_thread = Loan(self._loop, self._thread_gate)
        if step.around:
            work = self._threads.call_inside(step.around, scope.info(), call)
        else:
            work = self._threads.call(call)
        if step.timeout is None and not step.around:
            value, error = await work
        else:
            value, error = await _to_its_end(work, attempt.leave_slot_to_thread())
        if error is not None:
            raise error
        if not inspect.isawaitable(value):
            return value
        with scope.lend_thread():  # a plain wrapper around an async function is done with it
            return await value


async def _on_the_loop(step: StepSpec, scope: StepScope, call: Callable[[], Any]) -> Any:
    if not step.around:  # an exit stack would set attributes on a frozen exception
        return await value if inspect.isawaitable(value := call()) else value
    async with AsyncExitStack() as stack:
        for make in step.around:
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
