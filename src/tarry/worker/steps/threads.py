"""Calling a plain `def` step in a thread."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
from anyio.from_thread import BlockingPortal

from tarry.runtime.current import StepInfo
from tarry.worker import forks
from tarry.worker.steps.gates import ThreadGate

Result = tuple[Any, BaseException | None]  # one such as SystemExit, if raised, would end the loop
_BLOCKED_SECONDS = 0.05
_UNSET: Any = object()


class Threads:
    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(math.inf)  # their gate bounds them

    async def call(self, function: Callable[[], Any]) -> Result:
        return await anyio.to_thread.run_sync(
            _result_of, function, abandon_on_cancel=True, limiter=self._limiter
        )

    async def call_inside(
        self,
        around: Sequence[Callable[[StepInfo], Any]],
        info: StepInfo,
        function: Callable[[], Any],
    ) -> Result:
        """Plain context managers are entered in the step's thread, and async ones on the loop."""
        async with BlockingPortal() as portal:
            result = await self.call(partial(_inside, around, info, function, portal))
        return result


def _result_of(function: Callable[[], Any]) -> Result:
    try:
        return forks.call_unforked(function), None
    except BaseException as error:
        return None, error


def _inside(
    around: Sequence[Callable[[StepInfo], Any]],
    info: StepInfo,
    function: Callable[[], Any],
    portal: BlockingPortal,
) -> Any:
    with ExitStack() as stack:
        for make in around:
            if isinstance(manager := make(info), AbstractAsyncContextManager):
                entered = portal.wrap_async_context_manager(_variables_set_by(manager))
                for variable, value in stack.enter_context(entered):
                    variable.set(value)
            else:
                stack.enter_context(manager)
        value = forks.call_unforked(function)
        return portal.call(_await, value) if inspect.isawaitable(value) else value
    return None  # a context manager has swallowed the error


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@asynccontextmanager
async def _variables_set_by(
    manager: AbstractAsyncContextManager[Any],
) -> AsyncIterator[list[tuple[ContextVar[Any], Any]]]:
    before = copy_context()
    async with manager:
        yield [
            each for each in copy_context().items() if before.get(each[0], _UNSET) is not each[1]
        ]


class Loan:
    """Lends one attempt's place among the threads to others, while it waits for tarry.

    What it waits for may itself need a thread. A short call lends nothing, or steps that write to a
    stream would pass the limit together.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, gate: ThreadGate) -> None:
        self._loop, self._gate = loop, gate
        self._calls = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """From any thread."""
        self._on_the_loop(self._begin)
        try:
            yield
        finally:
            self._on_the_loop(self._end)

    def _on_the_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the thread has outlived its worker
            self._loop.call_soon_threadsafe(callback)

    def _begin(self) -> None:
        self._calls += 1
        if self._calls == 1:
            self._timer = self._loop.call_later(_BLOCKED_SECONDS, self._lend)

    def _lend(self) -> None:
        self._timer = None
        self._gate.lend()

    def _end(self) -> None:
        self._calls -= 1
        if self._calls:
            return
        if self._timer is None:
            self._gate.take_back()
        else:
            self._timer.cancel()
