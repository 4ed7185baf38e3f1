"""Those of a run's steps that are to wait in the store, and what its next flush says of them."""

from collections import deque
from functools import partial

from tarry.codec import failures
from tarry.errors import FatalError
from tarry.model import bounds, events, limits, lines
from tarry.model.commands import QueueCommand, QueueStep
from tarry.model.deaths import STEP_IS_SUSPECT_AT
from tarry.model.lines import DEFAULT_QUEUE, Route
from tarry.model.permits import Claim
from tarry.model.queued import QueuedCall, RunContext
from tarry.runtime.machine import Output
from tarry.runtime.specs import arguments_by_name, needs_its_body, spelling_of
from tarry.runtime.steps import StepCall
from tarry.worker.catalog import Catalog


def context_of(output: Output) -> RunContext:
    created = output.created
    return RunContext(
        created.workflow,
        output.started_at,
        created.trace,
        created.scheduled_for,
        created.handles_failure,
    )


class Router:
    """Says who may run a call, and describes it for them."""

    def __init__(self, catalog: Catalog, worker: str, build: str) -> None:
        self._catalog, self._worker, self._build = catalog, worker, build

    def route(self, call: StepCall, workflow: str) -> Route:
        step, is_suspect = call.step, call.cut_offs.count >= STEP_IS_SUSPECT_AT
        if step.queue != DEFAULT_QUEUE:
            return Route(step.queue, step.slot, is_suspect, step.full_name)
        route = Route(DEFAULT_QUEUE, step.slot, is_suspect, workflow)
        is_known = self._catalog.step_for(route, step.full_name) is step
        if is_known and not (call.needs_body or needs_its_body(call.form)):
            return route
        return route._replace(queue=lines.BOUND, target=self._worker)

    def send_some(
        self, calls: deque[StepCall], output: Output, now: int, commands: list[QueueCommand]
    ) -> list[events.AnyEvent]:
        """As many as one flush should have. Gives their events."""
        logged: list[events.AnyEvent] = []
        size, run = 0, context_of(output)
        while calls and len(logged) < bounds.FLUSH_STEPS and size < bounds.FLUSH_BYTES:
            if (call := calls.popleft()).abandoned:
                continue
            try:
                claim = self._claim(call)
            except Exception as error:
                logged.append(_failed(call, error, now))
                continue
            route, size = self.route(call, run.workflow), size + len(call.arguments)
            self._catalog.manners.add(manner := call.step.manner_in(run.workflow))
            commands.append(QueueStep(self._described(call, run, output), route, claim, manner))
            arguments = None if call.starts or call.was_queued else call.arguments
            where = call.step.queue, None if claim is None else claim.name
            is_bound = route.queue == lines.BOUND
            logged.append(
                events.StepQueued(0, now, call.op, call.step.name, *where, arguments, is_bound)
            )
        return logged

    def _claim(self, call: StepCall) -> Claim | None:
        if call.step.limit is None:
            return None
        self._catalog.note_limit(call.step)
        return call.step.limit.claim(partial(arguments_by_name, call.form, call.arguments))

    def _described(self, call: StepCall, run: RunContext, output: Output) -> QueuedCall:
        return QueuedCall(
            call.step.full_name,
            call.step.name,
            call.log,
            call.op,
            call.arguments,
            run,
            self._build,
            spelling_of(call.form),
            call.step.cancellable,
            output.applied >= limits.LOG_EVENTS,
            call.needs_body,
            call.starts,
            call.attempt,
            call.forgiven,
            call.started_at,
            call.tried_since,
            call.cut_offs,
        )


def _failed(call: StepCall, cause: Exception, now: int) -> events.StepFailed:
    error = cause
    if not isinstance(cause, FatalError):
        error = FatalError(f"The per of {call.step.name} raised {type(cause).__name__}: {cause}")
        error.__cause__ = cause
    return events.StepFailed(0, now, call.op, call.step.name, failures.capture(error))
