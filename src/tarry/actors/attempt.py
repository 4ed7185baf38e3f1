"""One attempt at a step, from the moment it has a slot until its outcome is committed."""

import asyncio
import enum
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tarry.actors.gates import Gate
from tarry.codec import failures
from tarry.errors import FatalError, TarryError
from tarry.model import events
from tarry.runtime.current import StepScope, step_scope
from tarry.runtime.operations import StepCall

if TYPE_CHECKING:
    from tarry.actors.host import Host

Outcome = events.StepCompleted | events.StepFailed | events.StepRetrying


class Stop(enum.Enum):
    CANCELLED = "was cancelled"
    SHUTDOWN = "was cut off as its worker stopped"
    CRASH = "was cut off: its worker died or lost its lease"


class StepInterruptedError(TarryError):
    pass


class Attempt:
    __slots__ = (
        *("_begun", "_finished", "_gate", "_host", "_stop", "key", "outcome", "step", "task"),
        *("_scope", "used"),
    )

    def __init__(
        self,
        host: "Host",
        call: StepCall,
        gate: Gate | None,
        finished: Callable[["Attempt"], None],
    ) -> None:
        """For the attempt that the log has running, or else for the next one."""
        self._host = host
        self._gate = gate
        self._finished = finished
        self._stop: Stop | None = None
        self._begun = False
        self.step = call.step
        self.key = (call.op, call.starts + (not call.running))
        self.used = call.attempt + (not call.running) - call.forgiven
        self.task: asyncio.Task[None] | None = None
        self.outcome: Outcome | None = None

    def launch(self, arguments: bytes, scope: StepScope) -> None:
        host, self._scope = self._host, scope
        self.task = host.loop.create_task(self._run(arguments, scope), context=host.context.copy())
        host.attempts[self] = None

    def stop(self, why: Stop) -> None:
        if self.outcome is None and self._stop is None:
            self._stop = why
            if self.task is None:
                self._finish(self._stopped(why))
            elif self._begun:
                self.task.cancel()

    def disown(self) -> None:
        """It runs on, but may write to no stream, even if its run comes back to this worker."""
        self._scope.worker_id = ""
        for writer in self._scope.writers.values():
            writer.disown()

    def free_slot(self) -> None:
        if self._gate is not None:
            self._gate.give_back()
            self._gate = None

    async def _run(self, arguments: bytes, scope: StepScope) -> None:
        if self._stop is None and self._host.loop.time() >= self._host.leased_until:
            self._stop = Stop.SHUTDOWN  # after a pause, another worker may have run it by now
        if self._stop is not None:
            return self._finish(self._stopped(self._stop))
        self._begun = True
        step_scope.set(scope)
        step, host = self.step, self._host
        try:
            args, kwargs = step.signature.decode(arguments)
            try:
                if host.telemetry is not None:
                    with host.telemetry.step(
                        scope.run_id, scope.trace, step.name, scope.step_id, scope.attempt
                    ):
                        value = await self._call(args, kwargs)
                elif step.is_async and step.timeout is None and not host.mocks:
                    value = await step.function(*args, **kwargs)
                else:
                    value = await self._call(args, kwargs)
            finally:
                for writer in scope.writers.values():
                    await writer.drain()
            result = step.signature.result.encode(value, f"{step.name}() result")
            outcome: Outcome = events.StepCompleted(0, self._now(), self.key[0], step.name, result)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self.task and self.task.cancelling():
                self._stop = self._stop or Stop.SHUTDOWN  # the whole loop is being cancelled
            outcome = self._failed(error) if self._stop is None else self._stopped(self._stop)
        self._finish(outcome)

    async def _call(self, args: Any, kwargs: Any) -> Any:
        step = self.step
        function = self._host.mocks.get(step, step.function)
        call = partial(function, *args, **kwargs)
        try:
            async with asyncio.timeout(step.timeout) as limit:
                value = await self._in_thread(call) if self._blocks(function) else call()
                return await value if inspect.isawaitable(value) else value
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The step {step.name} ran past its {step.timeout:g} s.") from None

    def _blocks(self, function: Any) -> bool:
        return not self.step.is_async and not inspect.iscoroutinefunction(function)

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        if self.step.timeout is None:
            return await self._host.in_thread(call)
        # A thread cannot be stopped, so it keeps its slot and its permit until it does end.
        gate, self._gate = self._gate, None

        def ended(thread: asyncio.Future[Any]) -> None:
            if not thread.cancelled():
                thread.exception()
            if gate is not None:
                gate.give_back()

        thread = asyncio.ensure_future(self._host.in_thread(call))
        thread.add_done_callback(ended)
        await asyncio.wait([thread])  # not shield(), which logs the text of a late error
        return thread.result()

    def _finish(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.free_slot()
        self._host.attempt_ended(self)
        self._finished(self)

    def _now(self) -> int:
        return self._host.clock.now()

    def _stopped(self, why: Stop) -> Outcome:
        step, now = self.step, self._now()
        if why is Stop.SHUTDOWN and (step.retries.max_retries != 0 or not self._begun):
            return events.StepRetrying(0, now, self.key[0], step.name, None, now)
        error = StepInterruptedError(f"The step {step.name} {why.value}.")
        if why is Stop.CRASH and step.retries.allows_another(self.used):
            return events.StepRetrying(0, now, self.key[0], step.name, failures.capture(error), now)
        return self._given_up(error)

    def _failed(self, error: BaseException) -> Outcome:
        step, now = self.step, self._now()
        if not step.retries.allows_another(self.used, error):
            return self._given_up(error)
        try:
            retry_at = step.retries.retry_at(self.used, error, now)
        except Exception as mistake:  # in retry_after, or in the user's backoff function
            return self._given_up(mistake)
        return events.StepRetrying(
            0, now, self.key[0], step.name, failures.capture(error), retry_at
        )

    def _given_up(self, error: BaseException) -> Outcome:
        if not isinstance(error, FatalError):
            attempts = f"{self.used} attempt{'s' if self.used != 1 else ''}"
            cause, last = error, failures.capture(error, depth=1)
            error = FatalError(
                f"The step {self.step.name} failed after {attempts}: "
                f"{last.short_name}: {last.message}"
            )
            error.__cause__ = cause
        failure = failures.capture(error)
        return events.StepFailed(0, self._now(), self.key[0], self.step.name, failure)
