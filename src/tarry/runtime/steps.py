"""A body's calls of steps, and what their events do."""

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any

from tarry.codec import encoding, failures
from tarry.codec.signature import describe_call
from tarry.errors import FatalError, TarryError
from tarry.model import events
from tarry.model.deaths import NO_CUT_OFFS, CutOffs
from tarry.runtime.divergence import Mismatch, Words
from tarry.runtime.journal import Journal
from tarry.runtime.loop.futures import Future
from tarry.runtime.specs import CLOSURE, CallForm, StepSpec


class Call:
    """One call of a step, as far as the log has come."""

    __slots__ = (
        *("arguments", "attempt", "cut_offs", "forgiven", "form", "log", "op", "running"),
        *("started_at", "starts", "step", "tried_since"),
    )

    def __init__(self, op: int, log: int, step: StepSpec, form: CallForm, arguments: bytes) -> None:
        self.form = form
        self.op = op
        self.log = log
        self.step = step
        self.arguments = arguments
        self.attempt = 0  # attempts used, the running one included
        self.forgiven = 0  # of those, the ones from before a retry(), and those cut off
        self.cut_offs = NO_CUT_OFFS
        self.starts = 0  # also counts those that a clean shutdown gave back
        self.started_at = 0  # of the first attempt
        self.tried_since = 0  # the same, or since a retry()
        self.running = False  # by the log: started, with no outcome yet

    def start(self, attempt: int, at: int) -> None:
        self.running, self.attempt = True, attempt
        self.starts += 1
        self.started_at, self.tried_since = self.started_at or at, self.tried_since or at


class StepCall(Call):
    """One that a body waits for. Outside this module it is only read."""

    # Few calls have another value for these.
    abandoned = False  # it gets no further attempt
    retry_at = this_start_at = 0
    is_queued = False  # it waits in the store, or runs from there
    was_queued = False
    needs_body = False  # so only the worker that has the run may take it from there
    lost: CutOffs | None = None  # it ran from there, on a worker that died

    future: Future
    site: str

    @property
    def does(self) -> Words:
        name = self.step.name
        return Words(f"calls {describe_call(name, self.arguments)}", f"calls {name}(…)")


class StepCalls:
    __slots__ = ("_given_up", "_journal", "bound", "changed", "open", "queued", "running")

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.open: dict[int, StepCall] = {}  # with no result or failure yet
        self.running = self.queued = 0
        self.bound: dict[int, StepCall] = {}  # queued, and in need of the body
        self._given_up: Sequence[StepCall] = ()  # running, when the cancel came
        self.changed: dict[int, StepCall] = {}

    @property
    def has_work(self) -> bool:
        """Whether a step will bring the body back, other than by way of the inbox."""
        return bool(self.running or self.changed) and not self.queued

    @property
    def hold_up_a_cancel(self) -> bool:
        return self.running > sum(call.running for call in self._given_up)

    def may_have_begun(self, op: int) -> bool:
        """If so, the log must have that before it has the step given up."""
        call = self.open.get(op)
        return call is not None and call.is_queued and not call.running

    def take_changed(self) -> list[StepCall]:
        """The calls that have come to need an attempt, or have been given up."""
        changed = [*self.changed.values()]
        self.changed.clear()
        return changed

    def clear(self) -> None:
        self.open.clear()
        self.changed.clear()
        self.bound.clear()

    # From the body.

    def call(
        self, step: StepSpec, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, Any]:
        journal = self._journal
        if journal.loop.closed:
            journal.loop.refuse_if_closed()
        form: CallForm = step.signature
        if step.context is not None:
            form, arguments = CLOSURE, encoding.encode(kwargs, f"{step.name}'s key")
        elif journal.format == 1:
            form, arguments = step.encode_call_in_format_1(args, kwargs)
        elif step.is_in_class or step.signature.is_wrapped:
            form, arguments = step.encode_call(args, kwargs)
        else:
            arguments = step.signature.encode(args, kwargs)
        waiting = self._wait_for(step, form, arguments, journal.site())
        # Names it in Python's "never awaited" warning.
        waiting.__qualname__ = step.name  # type: ignore[attr-defined]
        return waiting

    async def _wait_for(self, step: StepSpec, form: CallForm, arguments: bytes, site: str) -> Any:
        journal = self._journal
        op = journal.next_op()
        call = StepCall(op, journal.log_number, step, form, arguments)
        call.future, call.site = journal.loop.new_future(), site
        journal.open(op, call)
        self.open[op] = self.changed[op] = call
        try:
            return await call.future
        except asyncio.CancelledError:
            self._abandon(call)
            raise

    def _abandon(self, call: StepCall) -> None:
        if call.op in self.open and not call.abandoned:
            journal, call.abandoned = self._journal, True
            self.changed[call.op] = call
            journal.given_up[call.op] = events.StepAbandoned(0, 0, call.op, call.step.name)

    # From the log.

    def _named_by(self, event: events.StepQueued | events.StepStarted) -> StepCall:
        call = self._journal.expect(event.op, StepCall)
        recorded = event.arguments
        if event.name not in call.step.names or not (
            recorded is None
            or recorded == call.arguments
            or call.form.same_call(recorded, call.arguments)
        ):
            raise Mismatch(call.does, call.site)
        if not call.abandoned:
            self.changed.pop(call.op, None)
        return call

    def on_queued(self, event: events.StepQueued) -> None:
        call = self._named_by(event)
        self.queued += not call.is_queued
        call.is_queued = call.was_queued = True
        if event.needs_body:
            self.bound[call.op] = call

    def on_unqueued(self, event: events.StepUnqueued) -> None:
        if (call := self.open.get(event.op)) is not None:
            self._leave_queue(call)
            call.needs_body, call.lost = call.needs_body or event.needs_body, event.cut_offs
            self._needs_another_look(call)

    def _leave_queue(self, call: StepCall) -> None:
        self.queued -= call.is_queued
        call.is_queued = False
        self.bound.pop(call.op, None)

    def on_started(self, event: events.StepStarted) -> None:
        call = self._named_by(event)
        self.running += not call.running
        call.start(event.attempt, event.time)
        call.this_start_at = event.time

    def on_retrying(self, event: events.StepRetrying) -> None:
        call = self._journal.expect(event.op, StepCall)
        self._stop_running(call)
        call.retry_at = event.retry_at
        if event.failure is None:
            call.attempt -= 1
            call.needs_body = call.needs_body or event.needs_body
        else:
            call.forgiven += event.cut_offs is not None
            call.cut_offs = event.cut_offs or NO_CUT_OFFS
        # A cancel gave it up, and may not reach its task: a failing group cancels only once.
        if call.abandoned and self._journal.format > 1 and self._journal.is_awaited(call.future):
            call.future.cancel()
        self._needs_another_look(call)

    def _needs_another_look(self, call: StepCall) -> None:
        self.changed[call.op] = call
        if call.op not in self._journal.given_up:
            self._forget_if_over(call)

    def on_abandoned(self, event: events.StepAbandoned) -> None:
        self._journal.on_given_up(event)
        if (call := self.open.get(event.op)) is not None:
            self._forget_if_over(call)

    def _forget_if_over(self, call: StepCall) -> None:
        if call.abandoned and not (call.running or call.is_queued):
            self._settle(call.op)

    def on_completed(self, event: events.StepCompleted) -> None:
        call = self._settle(event.op)
        if self._journal.is_awaited(call.future):
            try:
                value = call.step.signature.result.decode(event.result, "its result")
            except TarryError as error:
                raise Mismatch("rejects it", call.site, error) from None
            call.future.set_result(value)

    def on_failed(self, event: events.StepFailed) -> None:
        call = self._settle(event.op)
        if self._journal.is_awaited(call.future):
            error = failures.restore(event.failure)
            if not (event.reraised or isinstance(error, FatalError)):
                # Its class is not imported here. Whether it is must not change the body's path.
                error, cause = FatalError(event.failure.message), error
                error.__cause__ = cause
            self._journal.raise_in(call.future, error)

    def give_new_ids(self, log: int, first_op: int = 0) -> None:
        """To the calls that an earlier log may have started, and this one has not."""
        for call in self.open.values():
            if call.op >= first_op and not call.starts:
                call.log = log

    def on_run_retried(self, event: events.RunRetried) -> None:
        self.give_new_ids(event.log, event.first_op)
        for op in filter(self.open.__contains__, event.steps):
            call = self.changed[op] = self.open[op]
            self._stop_running(call)
            call.forgiven, call.retry_at, call.tried_since = call.attempt, 0, 0
            call.cut_offs = NO_CUT_OFFS

    def on_cancel_requested(self) -> None:
        if self._journal.format > 1:
            left = (call for call in self.open.values() if call.abandoned and call.running)
            self._given_up = [call for call in left if not call.step.cancellable]
        for call in self.open.values():
            if call.step.cancellable and call.running:
                self._abandon(call)

    def _settle(self, op: int) -> StepCall:
        call = self._journal.expect(op, StepCall)
        self._stop_running(call)
        self._journal.close(op)
        del self.open[op]
        self.changed.pop(op, None)
        if call.abandoned:
            self._journal.given_up.pop(op, None)  # its outcome says enough
        return call

    def _stop_running(self, call: StepCall) -> None:
        self.running -= call.running
        call.running = False
        if call.was_queued:
            self._leave_queue(call)
            call.lost = None
