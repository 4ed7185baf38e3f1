"""A workflow function as it executes for one run."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, NoReturn

from tarry.errors import NondeterminismError, SerializationError
from tarry.model import durations, events
from tarry.model.choices import Choices
from tarry.model.clock import SECOND
from tarry.model.commands import CancelChildren
from tarry.runtime import endings, sites, slips
from tarry.runtime.calls import StoreCalls
from tarry.runtime.choosing import Chooser
from tarry.runtime.hooks import Hooks, TokenMaker
from tarry.runtime.journal import Journal
from tarry.runtime.loop import refusals
from tarry.runtime.loop.event_loop import Loop
from tarry.runtime.loop.futures import Handle, Task
from tarry.runtime.loop.unwinding import Dropped
from tarry.runtime.specs import WorkflowSpec
from tarry.runtime.steps import StepCalls
from tarry.runtime.timers import Timers


class Body:
    """Owns the function's tasks, and one part for each kind of operation that it can issue.

    Only two kinds of code use it: its machine, which applies events to it, and the calls that the
    user's function makes, which find it through `current`. An actor never sees it.
    """

    __slots__ = (
        *("_generators", "_main", "_outcome", "calls", "choices", "created", "hooks", "journal"),
        *("slip", "state", "steps", "timers", "workflow"),
    )

    def __init__(
        self,
        workflow: WorkflowSpec,
        run_id: str,
        created: events.RunCreated,
        stored: int,
        applied: int,
        choices: Choices,
        make_token: TokenMaker,
    ) -> None:
        self.workflow = workflow
        self.created = created
        loop = Loop(self, int.from_bytes(created.seed[:4]))  # type: ignore[abstract]
        self.journal = journal = Journal(run_id, created.workflow, loop, stored, applied)
        self.steps = StepCalls(journal)
        self.timers = Timers(journal)
        self.calls = StoreCalls(journal)
        self.choices = Chooser(journal, choices)
        self.hooks = Hooks(journal, self.choices, make_token, created.rewinds)
        self._generators: dict[str, random.Random] = {}
        self._main: Task | None = None
        self._outcome: events.Ending | events.RunContinued | None = None
        self.slip: slips.Slip | None = None
        self.state: bytes | None = None

    @property
    def ending(self) -> events.Ending | events.RunContinued | None:
        if self._outcome is None or self.journal.cancel is None:
            return self._outcome
        return endings.cancelled(self.journal.cancel, self._outcome)

    def whereabouts(self) -> str:
        """Finishes "the code now …" in the message for a divergence."""
        if self._main is not None and not self.journal.finished:
            return f"waits at {sites.waiting_at(self._main.get_coro())}"
        failure = getattr(self._outcome, "failure", None)
        how = f"raises {failure.short_name}" if failure else "returns"
        return f"{how} in {self.workflow.name} at {sites.defined_at(self.workflow.function)}"

    def drop(self) -> None:
        self.journal.loop.drop()
        self.journal.clear()
        self.steps.clear()
        self.timers.clear()
        self.hooks.clear()

    # From the log.

    def on_created(self, event: events.RunCreated) -> None:
        self.journal.on_log_begun(event)
        self.journal.on_format(event)

    def on_started(self, event: events.RunStarted) -> None:
        journal = self.journal
        journal.start()
        # Never on replay: a run that began must not fail for what a later deploy added elsewhere.
        if journal.position > journal.stored and (problem := self.workflow.find_nondeterminism()):
            self._end_with(endings.failed(NondeterminismError(problem)))
        else:
            self._run(self._start_main)

    def on_retried(self, event: events.RunRetried) -> None:
        self.journal.on_log_begun(event)
        self.steps.on_run_retried(event)

    def on_rewound(self, event: events.RunRewound) -> None:
        self.journal.on_log_begun(event)
        self.steps.give_new_ids(event.log)
        self.hooks.on_rewound(event)

    def on_unreadable(self, event: events.Unreadable) -> None:
        raise SerializationError(f"A message to run {self.journal.run_id} cannot be read.")

    def on_cancel_requested(self, event: events.CancelRequested) -> None:
        self.journal.freeze(event)
        if not self.journal.replaying:
            self.journal.owe("cancel", CancelChildren(event.reason))
        self.steps.on_cancel_requested()

    def on_ended(self, event: events.RunEnded) -> None:
        """Only a finished log that is being checked has one."""

    def go_on(self) -> None:
        """Runs the tasks that the latest event has woken, until the body suspends again."""
        journal = self.journal
        if journal.frozen:
            if not self.steps.hold_up_a_cancel:
                journal.thaw()
                if self._main is not None and not journal.finished:
                    self._run(self._main.cancel, is_sure=journal.format > 1)
        elif not journal.finished:
            self._run()

    def _run(self, first: Callable[[], object] | None = None, *, is_sure: bool = False) -> None:
        loop = self.journal.loop
        try:
            if first is not None and is_sure:
                loop.deliver_cancel(first)
                first = None
            loop.run(first)
            if self._main is not None and self._main.done() and not self.journal.finished:
                self._finish(self._main)
            if loop.refusal is not None and self.journal.format > 1:
                loop.wind_down()
                self._end_with(endings.failed(loop.refusal))
        except NondeterminismError as error:  # it spins
            self._end_with(endings.failed(error))

    def _start_main(self) -> None:
        self._main = self.journal.loop.start(self._call_function(), {})

    async def _call_function(self) -> tuple[Any, BaseException | None]:
        try:
            return await self._begin(), None
        except (KeyboardInterrupt, Dropped):
            raise
        except BaseException as error:
            return None, error
        finally:
            self.journal.loop.halt()

    def _begin(self) -> Awaitable[Any]:
        function = self.workflow.function
        try:
            args, kwargs = self.workflow.signature.decode(self.created.arguments)
            return function(*args, **kwargs)
        except Exception as error:
            self.slip = slips.in_arguments(error, sites.defined_at(function))
            raise

    def _finish(self, main: Task) -> None:
        journal, workflow = self.journal, self.workflow
        value, error = (None, asyncio.CancelledError()) if main.cancelled() else main.result()
        if error is not None:
            endings.mark_origin(error, journal.position, journal.issued)
            self.slip = self.slip or slips.in_body(error, journal.position)
        journal.loop.wind_down()
        if error is None:
            self._end_with(endings.completed(value, workflow.signature.result, workflow.name))
        else:
            self._end_with(endings.failed(error))

    def _end_with(self, outcome: events.Ending | events.RunContinued) -> None:
        self._outcome = outcome
        self.journal.finish()

    # From the user's function.

    async def continue_as_new(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        arguments = self.workflow.signature.encode(args, kwargs, defaults=True)
        never = self.journal.loop.new_future()
        if not self.journal.finished:
            self._end_with(events.continued(arguments))
            self.journal.loop.halt()
        await never
        raise Dropped

    def generator(self, purpose: str) -> random.Random:
        if purpose not in self._generators:
            self._generators[purpose] = random.Random(purpose.encode() + self.created.seed)
        return self._generators[purpose]

    # From its loop.

    def seconds_since_start(self) -> float:
        return (self.journal.now - self.journal.started_at) / SECOND

    def call_later(
        self, delay: float, callback: Callable[..., Any], args: Any, context: Context | None
    ) -> Handle:
        span = durations.parse(delay)
        return self.timers.start(span, (callback, args, context), self.journal.site())

    def starting_task(self) -> None:
        self.journal.note_failure_in_hand()

    def using_a_thread(self) -> None:
        loop = self.journal.loop
        loop.refuse_if_closed()
        if self.journal.format > 1:  # format 1 let pass what its loop did not see
            main = self._main and self._main.get_coro()
            raise loop.refused(refusals.belongs_in_a_step("uses a thread", main))

    def task_failed(self, error: BaseException) -> None:
        self.journal.warn("task_error_not_retrieved", error=type(error).__name__)
