"""Calls steps' functions, on the loop or in threads, and knows which attempts are running."""

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol

import anyio
import anyio.to_thread

from tarry.runtime.current import StepScope
from tarry.runtime.specs import StepSpec
from tarry.store.store import Store
from tarry.worker.lease import Lease
from tarry.worker.progress import Progress
from tarry.worker.steps.outcomes import Stop


class Running(Protocol):
    @property
    def run_id(self) -> str: ...
    def stop(self, why: Stop) -> None: ...
    def leave_slot_to_thread(self) -> Callable[[], None]:
        """Returns what frees the attempt's slot, which it will then not do itself."""


class Runner:
    def __init__(self, store: Store, lease: Lease, progress: Progress) -> None:
        self.worker_id, self.clock, self.lease = store.id, store.clock, lease
        self.attempts: dict[Running, None] = {}  # running now, even if their run has ended
        self._loop, self._telemetry = store.loop, store.telemetry
        self._progress = progress
        self._context = copy_context()
        self._mocks: dict[StepSpec, Callable[..., Any]] = {}
        self._threads = anyio.CapacityLimiter(math.inf)  # the slots bound them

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

    def call(
        self, attempt: Running, step: StepSpec, scope: StepScope, args: Any, kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        if step.is_async and step.timeout is None and self._telemetry is None and not self._mocks:
            return step.function(*args, **kwargs)  # type: ignore[no-any-return]
        call = partial(self._mocks.get(step, step.function), *args, **kwargs)
        if self._telemetry is None:
            return self._within_timeout(attempt, step, call)
        work = self._within_timeout(attempt, step, call)
        return self._telemetry.step(
            scope.run_id, scope.trace, step.name, scope.step_id, scope.attempt, work
        )

    async def _within_timeout(self, attempt: Running, step: StepSpec, call: partial[Any]) -> Any:
        blocks = not step.is_async and not inspect.iscoroutinefunction(call.func)
        try:
            async with asyncio.timeout(step.timeout) as limit:
                if not blocks:
                    value = call()
                elif step.timeout is None:
                    value = await self._in_thread(call)
                else:
                    value = await self._in_thread_to_its_end(call, attempt.leave_slot_to_thread())
                return await value if inspect.isawaitable(value) else value
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The step {step.name} ran past its {step.timeout:g} s.") from None

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._threads)

    async def _in_thread_to_its_end(self, call: Callable[[], Any], then: Callable[[], None]) -> Any:
        """A thread cannot be stopped, so it keeps its slot and its permit until it does end."""

        def ended(thread: asyncio.Future[Any]) -> None:
            if not thread.cancelled():
                thread.exception()
            then()

        thread = asyncio.ensure_future(self._in_thread(call))
        thread.add_done_callback(ended)
        await asyncio.wait([thread])  # not shield(), which logs the text of a late error
        return thread.result()
