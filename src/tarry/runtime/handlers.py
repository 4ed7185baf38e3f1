"""What each type of event does to a machine: one handler, for live runs and replay alike."""

import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from tarry.codec import failures, wire
from tarry.errors import FatalError, NondeterminismError, ReplayDivergenceError, TarryError
from tarry.model import commands, events
from tarry.model.failure import Failure
from tarry.runtime import endings, hooks, sites
from tarry.runtime.divergence import diverged
from tarry.runtime.hooks import HookRecord
from tarry.runtime.loop import Loop
from tarry.runtime.operations import StepCall, StoreCall, Timer

if TYPE_CHECKING:
    from tarry.runtime.machine import Machine, Operation

T = TypeVar("T")


def _on_run_created(machine: "Machine", event: events.RunCreated) -> None:
    machine.created = event
    machine.log_number = event.log
    salt = int.from_bytes(event.seed[:4])
    machine.loop = Loop(machine, salt)  # type: ignore[abstract]


def _on_run_started(machine: "Machine", event: events.RunStarted) -> None:
    machine.started, machine.started_at = True, machine.now
    # Never on replay: a run that began must not fail for what a later deploy added elsewhere.
    if machine.position > machine.stored and (problem := machine.workflow.find_nondeterminism()):
        machine.end_with(endings.failed(NondeterminismError(problem)))
    else:
        machine.run_body(machine.start_body)


def _on_run_retried(machine: "Machine", event: events.RunRetried) -> None:
    machine.log_number = event.log
    for issued in machine.operations.values():
        if isinstance(issued, StepCall) and issued.op >= event.first_op and not issued.starts:
            issued.log = event.log
    for op in event.steps:
        if isinstance(call := machine.operations.get(op), StepCall):
            _set_running(machine, call, False)
            call.forgiven, call.retry_at = call.attempt, 0


def _on_cancel_requested(machine: "Machine", event: events.CancelRequested) -> None:
    machine.cancel = event
    machine.frozen = True
    if not machine.replaying:
        machine.owed["cancel"] = commands.CancelChildren(event.reason)
    for call in machine.operations.values():
        if isinstance(call, StepCall) and (
            call.future.cancelled() or (call.step.cancellable and call.running)
        ):
            machine.abandon(call)


def _on_end(machine: "Machine", event: events.RunEnded) -> None:
    """Only a finished log that is being checked has one."""


def _on_step_started(machine: "Machine", event: events.StepStarted) -> None:
    call = _operation(machine, event, StepCall)
    if call.step.name != event.name or not (
        event.arguments is None or call.step.signature.same_call(event.arguments, call.arguments)
    ):
        raise _mismatch(machine, event, call)
    _set_running(machine, call, True)
    call.attempt = event.attempt
    call.starts += 1
    call.started_at = call.started_at or event.time


def _on_step_retrying(machine: "Machine", event: events.StepRetrying) -> None:
    call = _operation(machine, event, StepCall)
    _set_running(machine, call, False)
    call.retry_at = event.retry_at
    if event.failure is None:
        call.attempt -= 1
    machine.changed_steps.append(call)


def _on_step_completed(machine: "Machine", event: events.StepCompleted) -> None:
    call = _settle(machine, event)
    if _is_awaited(machine, call):
        try:
            value = call.step.signature.result.decode(event.result, "its result")
        except TarryError as error:
            code_does = f"rejects it at {call.site}: {error}"
            raise diverged(machine.run_id, event, code_does.rstrip(".")) from None
        call.future.set_result(value)


def _on_step_failed(machine: "Machine", event: events.StepFailed) -> None:
    call = _settle(machine, event)
    if _is_awaited(machine, call):
        _raise_in(machine, call, event, event.failure)


def _settle(machine: "Machine", event: events.StepCompleted | events.StepFailed) -> StepCall:
    call = _operation(machine, event, StepCall)
    _set_running(machine, call, False)
    del machine.operations[event.op]
    return call


def _set_running(machine: "Machine", call: StepCall, running: bool) -> None:
    machine.running_steps += running - call.running
    call.running = running


def _is_awaited(machine: "Machine", operation: StepCall | StoreCall) -> bool:
    return not machine.finished and not operation.future.done()


def _raise_in(
    machine: "Machine",
    operation: StepCall | StoreCall,
    event: events.AnyEvent,
    failure: Failure,
) -> None:
    if machine.frozen:  # the cancel is what the body must see
        operation.future.cancel()
        return
    error = failures.restore(failure)
    if isinstance(operation, StepCall) and not isinstance(error, FatalError):
        # Its class is not imported here. Whether it is must not change the body's path.
        error, cause = FatalError(failure.message), error
        error.__cause__ = cause
    operation.future.set_exception(endings.mark_origin(error, event.seq, machine.issued))


def _on_wait_created(machine: "Machine", event: events.WaitCreated) -> None:
    if event.op in machine.operations or event.op >= machine.issued:  # else since cancelled
        _operation(machine, event, Timer)
        machine.owed.pop(event.op, None)
        heapq.heappush(machine.timers, (event.deadline, event.op))
        if len(machine.timers) > 64 + 2 * len(machine.operations):
            machine.timers = sorted(
                each for each in machine.timers if each[1] in machine.operations
            )


def _on_wait_completed(machine: "Machine", event: events.WaitCompleted) -> None:
    if event.op in machine.operations:
        machine.loop.ready.append(_operation(machine, event, Timer))
        del machine.operations[event.op]


def _on_call_made(machine: "Machine", event: events.CallMade) -> None:
    waiting = _operation(machine, event, StoreCall)
    if waiting.call.logged_as != event.name or (
        event.arguments != waiting.arguments
        and wire.digest(event.arguments) != wire.digest(waiting.arguments)
    ):
        raise _mismatch(machine, event, waiting)
    machine.owed.pop(event.op, None)
    if event.failure is None and isinstance(waiting.call, commands.AwaitRun):
        return
    del machine.operations[event.op]
    if not _is_awaited(machine, waiting):
        return
    if event.failure is not None:
        _raise_in(machine, waiting, event, event.failure)
    else:
        answer = msgspec.msgpack.decode(event.answer, type=waiting.call.answer_type)
        waiting.future.set_result(answer)


def _on_awaited_run_ended(machine: "Machine", event: events.AwaitedRunEnded) -> None:
    waiting = _operation(machine, event, StoreCall)
    machine.forget(event.op)
    if not _is_awaited(machine, waiting):
        return
    if isinstance(event.ending, events.RunCompleted):
        waiting.future.set_result(event.ending.result)
    elif machine.frozen:
        waiting.future.cancel()
    else:
        error = endings.error_of(event.run_id, event.ending)
        waiting.future.set_exception(endings.mark_origin(error, event.seq, machine.issued))


def _on_hook_claimed(machine: "Machine", event: events.HookCreated | events.HookConflict) -> None:
    hook = _operation(machine, event, HookRecord)
    if hook.token != event.token:
        raise _mismatch(machine, event, hook)
    machine.forget(event.op)
    if isinstance(event, events.HookConflict):
        hook.conflicting_run_id = event.conflicting_run_id
        if not machine.replaying:
            machine.new_conflicts.append((event, hook))
    _advance(machine, event)


def _on_hook_carried(machine: "Machine", event: events.HookCarried) -> None:
    hook = HookRecord(machine, event.hook_id, event.token)
    machine.hooks[event.hook_id] = machine.carried[event.token] = hook
    _advance(machine, event)


def _on_hook_received(machine: "Machine", event: events.HookReceived) -> None:
    deliver(machine, _advance(machine, event), event)


def deliver(machine: "Machine", hook: HookRecord, event: events.HookReceived) -> None:
    if event.fits is False:
        return
    if hook.codec is None or machine.finished:
        hook.deliver(event, None)
        return
    ours_to_judge = bool(machine.unwritten) and machine.unwritten[-1] is event
    try:
        payload = hook.codec.decode(event.payload, "the payload")
    except TarryError as error:
        if event.fits:
            code_does = f"rejects it at {hook.site}: {error}"
            raise diverged(machine.run_id, event, code_does.rstrip(".")) from None
        if ours_to_judge:
            event.fits = False
        else:
            machine.warn("payload_skipped", hook_id=hook.hook_id)
        return
    if ours_to_judge:
        event.fits = True
    hook.deliver(event, payload)


def _on_hook_replied(machine: "Machine", event: events.HookReplied) -> None:
    reply = _operation(machine, event, commands.Reply)
    if reply.resume_id != event.resume_id:
        raise _mismatch(machine, event, reply)
    machine.forget(event.op)


def _advance(machine: "Machine", event: Any) -> HookRecord:
    hook = machine.hooks.get(event.hook_id)
    recorded = hooks.TRANSITIONS.get((hook.recorded, type(event))) if hook else None
    if hook is None or recorded is None:
        raise diverged(machine.run_id, event, f"has no such live hook, and {_whereabouts(machine)}")
    if recorded is not hook.recorded:
        hook.move_to(recorded)
        if hook.disposed and recorded in hooks.OVER:
            machine.owed.pop(hook.hook_id, None)
            del machine.hooks[hook.hook_id]
    return hook


def _operation(machine: "Machine", event: Any, kind: type[T]) -> T:
    operation = machine.operations.get(event.op)
    if type(operation) is kind:
        return operation
    if operation is not None:
        raise _mismatch(machine, event, operation)
    code_does = (
        "starts a timer there, and " if event.op < machine.issued else "never does that: it "
    )
    raise diverged(machine.run_id, event, code_does + _whereabouts(machine))


def _mismatch(
    machine: "Machine", event: events.AnyEvent, operation: "Operation"
) -> ReplayDivergenceError:
    if isinstance(operation, commands.Reply):
        return diverged(machine.run_id, event, f"sends another reply, and {_whereabouts(machine)}")
    site = operation.site
    if site == sites.UNKNOWN:
        site = sites.defined_at(machine.workflow.function)
    return diverged(machine.run_id, event, f"{operation} at {site}")


def _whereabouts(machine: "Machine") -> str:
    if machine.main is not None and not machine.finished:
        return f"waits at {sites.waiting_at(machine.main.get_coro())}"
    failure = getattr(machine.outcome, "failure", None)
    how = f"raises {failure.short_name}" if failure else "returns"
    return f"{how} in {machine.workflow.name} at {sites.defined_at(machine.workflow.function)}"


BY_TYPE: dict[type, Callable[["Machine", Any], object]] = {
    events.RunCreated: _on_run_created,
    events.RunStarted: _on_run_started,
    events.RunRetried: _on_run_retried,
    events.CancelRequested: _on_cancel_requested,
    events.RunCompleted: _on_end,
    events.RunFailed: _on_end,
    events.RunCancelled: _on_end,
    events.RunContinued: _on_end,
    events.StepStarted: _on_step_started,
    events.StepRetrying: _on_step_retrying,
    events.StepCompleted: _on_step_completed,
    events.StepFailed: _on_step_failed,
    events.WaitCreated: _on_wait_created,
    events.WaitCompleted: _on_wait_completed,
    events.CallMade: _on_call_made,
    events.AwaitedRunEnded: _on_awaited_run_ended,
    events.HookCreated: _on_hook_claimed,
    events.HookConflict: _on_hook_claimed,
    events.HookCarried: _on_hook_carried,
    events.HookReceived: _on_hook_received,
    events.HookReplied: _on_hook_replied,
    events.HookDisposed: _advance,
}
