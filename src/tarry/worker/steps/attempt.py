"""One attempt at a step, from the moment it has a slot until its outcome is committed."""

import asyncio
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Protocol

from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.deaths import NO_DEATHS, CutOffs
from tarry.model.queued import RunContext
from tarry.runtime.current import StepScope, step_scope
from tarry.runtime.specs import CallForm, needs_its_body
from tarry.runtime.steps import Call
from tarry.worker import forks
from tarry.worker.steps.dock import Seat
from tarry.worker.steps.outcomes import Ended, Outcome, Stop
from tarry.worker.steps.outlet import Outlet
from tarry.worker.steps.runner import Runner

_ALL_ATTEMPTS = 2**31


class Place(Protocol):
    turnover: int

    def give_back(self) -> None: ...


class Attempt:
    __slots__ = (
        *("_begun", "_gate", "_on_outcome", "_runner", "_scope", "_stop", "_task", "_used", "op"),
        *("_lease_term", "_tried_since", "key", "needs_its_body", "outcome", "reserved_at", "step"),
        *("_cut_offs", "is_in_a_thread", "outlet", "seat"),
    )

    def __init__(
        self,
        runner: Runner,
        call: Call,
        gate: Place | None,
        on_outcome: Callable[["Attempt"], None],
        reserved_at: int,
        is_last: bool = False,
    ) -> None:
        """For the attempt that the log has running, or else for the next one."""
        self._runner = runner
        self._lease_term = runner.lease.term
        self._gate = gate
        self._on_outcome = on_outcome
        self.step, self.op = call.step, call.op
        self.needs_its_body = call.step.may_need_body and needs_its_body(call.form)
        self.reserved_at = reserved_at  # the time in its `step_started`
        self.key = (call.op, call.starts + (not call.running))
        self._used = _ALL_ATTEMPTS if is_last else call.attempt + (not call.running) - call.forgiven
        self._tried_since = call.tried_since or reserved_at
        self._cut_offs = call.cut_offs
        self._task: asyncio.Task[None] | None = None
        self._begun = False
        self._stop: Stop | None = None
        self.outcome: Outcome | None = None
        self.seat: Seat | None = None  # of a suspect

    @property
    def is_launched(self) -> bool:
        return self._task is not None

    @property
    def run_id(self) -> str:
        return self._scope.run_id

    @property
    def is_overdue(self) -> bool:
        seconds = (self._runner.clock.now() - self.reserved_at) / SECOND
        return self.step.timeout is not None and seconds > self.step.timeout

    def launch(self, call: Call, run_id: str, run: RunContext, author: str) -> None:
        step_id, self.is_in_a_thread = f"{run_id}.{call.log}.{call.op}", False
        scope = self._scope = StepScope(
            run_id,
            step_id,
            call.step.name,
            call.attempt,
            call.started_at,
            run.workflow,
            run.started_at,
            author,
            run.trace,
            run.scheduled_for,
            run.handles_failure,
        )
        scope.outlet = self.outlet = Outlet(self._runner.store, run_id, step_id, author)
        self._task = self._runner.start(self, self._run(call.form, call.arguments, scope))

    def stop(self, why: Stop) -> None:
        if self.outcome is None and self._stop is None:
            self._stop = why
            if self._task is None:
                self._finish(self._ended().stopped(why, had_begun=False))
            elif self._begun:
                self.outlet.is_stopped = True
                # A thread is waited for, as a task would be, until its next heartbeat ends it.
                if why is Stop.SHUTDOWN or not self.is_in_a_thread:
                    self._task.cancel()

    def was_cut_off(self, cut_offs: CutOffs) -> None:
        self._finish(self._ended().cut_off(cut_offs))

    def give_up_on(self) -> None:
        """It was stopped, and goes on regardless. Whatever it comes to is of no account."""
        self.disown()
        self._finish(self._ended().stopped(self._stop or Stop.SHUTDOWN, had_begun=True))

    def disown(self) -> None:
        """It counts for nothing now. If it is running it goes on, but may write nothing more."""
        if self._task is None:
            return self._free_slot()
        self._scope.author = ""
        self.outlet.disown()

    def leave_slot_to_thread(self) -> Callable[[], None]:
        gate, self._gate = self._gate, None
        assert gate is not None
        gate.turnover += 1
        return gate.give_back

    def _free_slot(self) -> None:
        if self.seat is not None:
            self._runner.dock.leave(self.seat)
        if self._gate is not None:
            self._gate.turnover += 1
            self._gate.give_back()
            self._gate = None

    async def _run(self, form: CallForm, arguments: bytes, scope: StepScope) -> None:
        runner, step, outlet = self._runner, self.step, self.outlet
        self._begun, has_run = True, False
        if step.context is not None:
            for variable, value in step.context.items():
                variable.set(value)
        step_scope.set(scope)
        try:
            if self.key[1] > 1 and self._stop is None:
                scope.checkpoint = await outlet.recall()
            if self._stop is None and not runner.lease.is_held_since(self._lease_term):
                self._stop = Stop.SHUTDOWN  # after a pause, another worker may have run it by now
            if self._stop is not None:
                raise asyncio.CancelledError
            try:
                has_run = True
                if step.address is not None and runner.is_in_a_process(step):
                    result = await runner.call_in_a_process(self, step, scope, form, arguments)
                else:
                    value = await runner.call(self, step, scope, *form.decode(arguments))
                    if runner.generation != forks.generation:
                        forks.end_child(None)
                    result = step.signature.result.encode(value, f"{step.name}() result")
            except BaseException as error:
                if runner.generation != forks.generation:
                    forks.end_child(error)
                outlet.shut()
                raise
            finally:
                if outlet.is_used:
                    await outlet.settle(was_stopped=self._stop is not None)
        except BaseException as error:
            return self._finish(self._outcome_of(error, has_run=has_run))
        self._finish(events.StepCompleted(0, runner.clock.now(), self.op, step.name, result))

    def _outcome_of(self, error: BaseException, *, has_run: bool) -> Outcome:
        if isinstance(error, asyncio.CancelledError) and self._runner.is_loop_ending:
            self._stop = self._stop or Stop.SHUTDOWN
        ended = self._ended()
        if self._stop is None:
            return ended.raised(error, self.outlet.judgement_of(error))
        if self._stop is Stop.SHUTDOWN and has_run and self._runner.is_loop_ending:
            # Nobody has asked the worker to stop, so this step may be the cause.
            return ended.cut_off(self._cut_offs.one_more(self.reserved_at, NO_DEATHS, ended.at))
        return ended.stopped(self._stop, had_begun=has_run)

    def _ended(self) -> Ended:
        return Ended(self.step, self.op, self._used, self._tried_since, self._runner.clock.now())

    def _finish(self, outcome: Outcome) -> None:
        if self.outcome is not None:
            return
        self.outcome = outcome
        self._free_slot()
        self._runner.ended(self)
        if (metrics := self._runner.store.metrics) is not None and self._begun:
            metrics.attempt_ended(self.step.name, self.reserved_at, outcome)
        self._on_outcome(self)


def at_work(frame: FrameType | None) -> Attempt | None:
    """The attempt whose code is on the loop's stack."""
    while frame is not None:
        if frame.f_code is Attempt._run.__code__:
            return inspect.getargvalues(frame).locals["self"]  # type: ignore[no-any-return]
        frame = frame.f_back
    return None
