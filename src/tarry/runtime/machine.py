"""One run's body as a machine: events go in, one at a time, and commands come out.

Live execution is replay of a log that is still growing. `apply` is the only way in.
"""

import asyncio
import base64
import heapq
import random
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextvars import Context
from hashlib import blake2b
from typing import Any, NoReturn, TypeVar

import msgspec

from tarry import commands, durations, events, limits, logs
from tarry.codec import failures, wire
from tarry.codec.typed import Codec
from tarry.durations import Span
from tarry.errors import FatalError, NondeterminismError, ReplayDivergenceError, TarryError
from tarry.runtime import endings, hooks, sites
from tarry.runtime.definitions import Step, Workflow
from tarry.runtime.divergence import diverged
from tarry.runtime.hooks import HookRecord
from tarry.runtime.loop import Dropped, Future, Loop, Task
from tarry.runtime.operations import StepCall, StoreCall, Timer

T = TypeVar("T")
Operation = StepCall | Timer | StoreCall | HookRecord | commands.Reply
Owed = Timer | HookRecord | commands.Command
_EVENTS_FOR_AN_OPERATION = 2


class Machine:
    __slots__ = (
        *("_applied", "_carried", "_ending", "_generators", "_issued", "_known_tokens", "_log"),
        *("_main", "_owed", "_running_steps", "_secret", "_stored", "_timers", "buffered"),
        *("buffered_bytes", "cancel", "changed_steps", "created", "finished", "frozen", "hooks"),
        *("loop", "new_conflicts", "now", "operations", "patches", "position", "run_id"),
        *("started_at", "unwritten", "workflow"),
    )

    def __init__(
        self,
        workflow: Workflow[..., Any],
        run_id: str,
        secret: bytes,
        *,
        stored: int = 0,
        applied: int = 0,
        patches: Iterable[str] = (),
        known_tokens: Mapping[str, str] | None = None,
    ) -> None:
        """The log has `stored` events, and an earlier machine ran on the first `applied`."""
        self.workflow = workflow
        self.run_id = run_id
        self._secret = secret
        self._stored = stored
        self._applied = applied
        self._known_tokens = known_tokens
        self.patches = dict.fromkeys(patches, True)
        self.position = 0  # events applied
        self.now = 0
        self.started_at = 0
        self.created: events.RunCreated
        self.loop: Loop
        self.cancel: events.CancelRequested | None = None
        self.frozen = False  # between a cancel request and the last running step's outcome
        self.buffered = 0
        self.buffered_bytes = 0
        self.hooks: dict[str, HookRecord] = {}
        self.operations: dict[int, Operation] = {}
        # For the run's actor to take.
        self.unwritten: list[events.AnyEvent] = []
        self.changed_steps: list[StepCall] = []
        self.new_conflicts: list[tuple[events.HookConflict, HookRecord]] = []
        self._owed: dict[int | str, Owed] = {}  # in the order issued, until the log has it
        self._carried: dict[str, HookRecord] = {}
        self._timers: list[tuple[int, int]] = []
        self._generators: dict[str, random.Random] = {}
        self._issued = 0
        self._log = 0
        self._running_steps = 0
        self.finished = False
        self._main: Task | None = None
        self._ending: events.Ending | events.RunContinued | None = None

    # Events in.

    def apply(self, event: events.AnyEvent) -> None:
        """Raises ReplayDivergenceError if the body did not do what the event records."""
        event.seq = self.position
        self.position += 1
        if event.time > self.now:
            self.now = event.time
        _HANDLERS[type(event)](self, event)
        if self.frozen and not self._running_steps:
            self._thaw()
        elif self.loop.ready and not self.frozen and not self.finished:
            self._run()

    def record(self, event: events.AnyEvent) -> None:
        """Applies an event that the next flush will write."""
        self.unwritten.append(event)
        self.apply(event)

    def admit(self, message: events.AnyEvent) -> None:
        """Records a message from the inbox, unless the log has no more use for it."""
        if isinstance(message, events.CancelRequested) and self.cancel is not None:
            return
        if isinstance(message, events.AwaitedRunEnded):
            waiting = self.operations.get(message.op)
            awaited = waiting.call if isinstance(waiting, StoreCall) else None
            if not isinstance(awaited, commands.AwaitRun) or awaited.run_id != message.run_id:
                return
        self.record(message)

    def next_deadline(self) -> int | None:
        timers = self._timers
        while timers and timers[0][1] not in self.operations:
            heapq.heappop(timers)
        limit = self.created.deadline if self.cancel is None else None
        return timers[0][0] if timers and (limit is None or timers[0][0] <= limit) else limit

    def fire_timer(self, until: int) -> bool:
        """Fires the earliest timer, if it is due by then."""
        due = self.next_deadline() if self._timers or self.created.deadline else None
        if due is None or due > until or self.finished:
            return False
        if self._timers and self._timers[0][0] == due:
            self.record(events.WaitCompleted(0, due, self._timers[0][1]))
        else:
            self.record(events.CancelRequested(0, due, "it reached its time limit"))
        return True

    # Commands out.

    @property
    def replaying(self) -> bool:
        return self.position <= self._applied or self.loop.closed

    @property
    def ending(self) -> events.Ending | events.RunContinued | None:
        if self._ending is None or self.cancel is None:
            return self._ending
        return endings.cancelled(self.cancel, self._ending)

    def new_patches(self, written: int) -> list[str] | None:
        """All the patches that are on, if that is more than are written."""
        patches = [name for name, is_on in self.patches.items() if is_on]
        return patches if len(patches) != written else None

    def take_owed(self, now: int) -> tuple[list[commands.Command], list[events.AnyEvent]]:
        """What the log still lacks: commands for the store to decide, and new timers."""
        decisions: list[commands.Command] = []
        timers: list[events.AnyEvent] = []
        for owed in self._owed.values():
            if type(owed) is HookRecord:
                decisions.append(owed.disposal_owed())
            elif type(owed) is Timer:
                if not self.finished:
                    timers.append(events.WaitCreated(0, now, owed.op, owed.span.deadline(now)))
            elif not self.finished or type(owed) is not commands.MakeCall:
                decisions.append(owed)  # type: ignore[arg-type]
        self._owed.clear()
        return decisions, timers

    def drop(self) -> None:
        if hasattr(self, "loop"):
            self.loop.drop()
            del self.loop.machine  # no cycle is left, so the memory is free at once
        self.operations.clear()
        self.hooks.clear()
        self._owed.clear()

    # What the body calls.

    def site(self) -> str:
        """Where the body is, if the log could still contradict it."""
        return sites.caller() if self.position < self._stored else sites.UNKNOWN

    def note_failure_in_hand(self) -> None:
        if (error := sys.exception()) is not None:
            endings.mark_origin(error, self.position, self._issued)

    def _next_op(self) -> int:
        if self.loop.closed:
            raise Dropped
        needed = self.position + _EVENTS_FOR_AN_OPERATION * (len(self.operations) + 1)
        if needed > limits.LOG_EVENTS:
            limits.check_log_length(needed)
        if sys.exception() is not None:
            self.note_failure_in_hand()
        self._issued += 1
        return self._issued - 1

    def forget(self, op: int) -> None:
        self.operations.pop(op, None)
        self._owed.pop(op, None)

    def call_step(
        self, step: Step[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, T]:
        if self.loop.closed:
            raise Dropped
        running = self._run_step(step, step.signature.encode(args, kwargs), self.site())
        # Names it in Python's "never awaited" warning.
        running.__qualname__ = step.name  # type: ignore[attr-defined]
        return running

    async def _run_step(self, step: Step[..., T], arguments: bytes, site: str) -> T:
        op = self._next_op()
        call = StepCall(op, self._log, step, arguments, self.loop.new_future(), site)
        self.operations[op] = call
        self.changed_steps.append(call)
        try:
            return await call.future  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            if step.cancellable or self.cancel is not None:
                self._abandon(call)
            raise

    def _abandon(self, call: StepCall) -> None:
        if call.op in self.operations:
            call.abandoned = True
            self.changed_steps.append(call)

    def start_timer(
        self,
        delay: float | Span,
        callback: Callable[..., Any],
        args: Any,
        context: Context | None = None,
        site: str | None = None,
    ) -> Timer:
        span = delay if isinstance(delay, Span) else durations.parse(delay)
        op = self._next_op()
        timer = Timer(self, op, span, callback, args, context, site or self.site())
        self.operations[op] = self._owed[op] = timer
        return timer

    async def sleep(self, span: Span, site: str) -> None:
        future = self.loop.new_future()
        timer = self.start_timer(span, _wake, (future,), None, site)
        try:
            await future
        finally:
            timer.cancel()

    async def call(self, call: commands.Call[T], arguments: bytes) -> T:
        """Has the store carry out a client's call, exactly once. Replay compares `arguments`."""
        op = self._next_op()
        waiting = StoreCall(op, call, arguments, self.loop.new_future(), self.site())
        self.operations[op] = waiting
        self._owed[op] = commands.MakeCall(op, arguments, call)
        return await waiting.future  # type: ignore[no-any-return]

    def create_hook(
        self,
        token: str | None,
        codec: Codec,
        metadata: bytes | None,
        shape: str,
        retain: Span | None,
        webhook: bytes | None,
    ) -> HookRecord:
        op = self._next_op()
        hook = self._carried.pop(token, None) if token else None
        if hook is None:
            hook_id = f"{self.run_id}.{self._log}.{op}"
            hook = HookRecord(self, hook_id, token or self._generate_token(hook_id))
        hook.codec, hook.site, hook.generated = codec, self.site(), token is None
        hook.create = commands.CreateHook(
            op, hook.hook_id, hook.token, metadata, shape, retain, webhook
        )
        self.operations[op] = self.hooks[hook.hook_id] = hook
        self._owed[op] = hook.create
        for event in hook.unpack_carried():
            self._deliver(hook, event)
        return hook

    def _generate_token(self, hook_id: str) -> str:
        if self._known_tokens and hook_id in self._known_tokens:
            return self._known_tokens[hook_id]
        digest = blake2b(hook_id.encode(), key=self._secret, digest_size=24).digest()
        return "t" + base64.urlsafe_b64encode(digest).decode()  # never reads as a command's option

    def hook_disposed_by_body(self, hook: HookRecord) -> None:
        if hook.recorded in hooks.OVER:
            self.hooks.pop(hook.hook_id, None)
        else:
            self._owed[hook.hook_id] = hook

    def reply(self, hook: HookRecord, payload: object, value: bytes) -> None:
        if not self.loop.closed and (ask := hook.open_asks.pop(id(payload), None)):
            op = self._next_op()
            reply = commands.Reply(op, hook.hook_id, hook.token, ask[1], value)
            self.operations[op] = self._owed[op] = reply

    async def continue_as_new(self, arguments: bytes) -> NoReturn:
        never = self.loop.new_future()
        if not self.finished:
            self._end(events.RunContinued(0, 0, 0, arguments))
            self.loop.stopping = True
        await never
        raise Dropped

    def patched(self, name: str) -> bool:
        return self.patches.setdefault(limits.check_name("patch name", name), not self.replaying)

    def pinned(self, name: str, today: str) -> str:
        """A setting as it was when the run first came this way. Each change is kept as a patch."""
        entries = (patch.split("\0") for patch in self.patches if patch.startswith(f"{name}\0"))
        earlier = [entry[-1] for entry in entries if int(entry[1]) <= self._issued]
        if earlier and (self.replaying or earlier[-1] == today):
            return earlier[-1]
        if not self.replaying:
            self.patches[f"{name}\0{self._issued}\0{len(self.patches)}\0{today}"] = True
        return today

    def generator(self, purpose: str) -> random.Random:
        if purpose not in self._generators:
            self._generators[purpose] = random.Random(purpose.encode() + self.created.seed)
        return self._generators[purpose]

    def seconds_since_start(self) -> float:
        return (self.now - self.started_at) / 1e6

    def warn(self, event: str, **fields: Any) -> None:
        if not self.replaying:
            logs.warn(event, run_id=self.run_id, workflow=self.workflow.name, **fields)

    # Running the body.

    def _run(self, first: Callable[[], object] | None = None) -> None:
        try:
            self.loop.run(first)
            if self._main is not None and self._main.done() and not self.finished:
                self._finish(self._main)
        except NondeterminismError as error:  # it spins
            self._end(endings.failed(error))

    async def _body(self) -> Any:
        try:
            args, kwargs = self.workflow.signature.decode(self.created.arguments)
            return await self.workflow.function(*args, **kwargs), None
        except (KeyboardInterrupt, Dropped):
            raise
        except BaseException as error:
            return None, error
        finally:
            self.loop.stopping = True

    def _start_body(self) -> None:
        self._main = self.loop.create_task(self._body())

    def _finish(self, main: Task) -> None:
        value, error = (None, asyncio.CancelledError()) if main.cancelled() else main.result()
        if error is not None:
            endings.mark_origin(error, self.position, self._issued)
        self.loop.wind_down()
        for hook in self.hooks.values():
            hook.closing = False  # nobody is left to take the rest
        if error is None:
            result = self.workflow.signature.result
            self._end(endings.completed(value, result, self.workflow.name))
        else:
            self._end(endings.failed(error))

    def _end(self, ending: events.Ending | events.RunContinued) -> None:
        self._ending, self.finished = ending, True

    def _thaw(self) -> None:
        self.frozen = False
        if self._main is not None and not self.finished:
            self._run(self._main.cancel)

    # One handler for each type of event.

    def _on_run_created(self, event: events.RunCreated) -> None:
        self.created = event
        self._log = event.log
        salt = int.from_bytes(event.seed[:4])
        self.loop = Loop(self, salt)  # type: ignore[abstract]

    def _on_run_started(self, event: events.RunStarted) -> None:
        self.started_at = self.now
        # Never on replay: a run that began must not fail for what a later deploy added elsewhere.
        if self.position > self._stored and (problem := self.workflow.find_nondeterminism()):
            self._end(endings.failed(NondeterminismError(problem)))
        else:
            self._run(self._start_body)

    def _on_run_retried(self, event: events.RunRetried) -> None:
        self._log = event.log
        for op in event.steps:
            if isinstance(call := self.operations.get(op), StepCall):
                self._set_running(call, False)
                call.forgiven, call.retry_at = call.attempt, 0

    def _on_cancel_requested(self, event: events.CancelRequested) -> None:
        self.cancel = event
        self.frozen = True
        if not self.replaying:
            self._owed["cancel"] = commands.CancelChildren(event.reason)
        for call in self.operations.values():
            if isinstance(call, StepCall) and call.step.cancellable and call.running:
                self._abandon(call)

    def _on_end(self, event: events.RunEnded) -> None:
        """Only a finished log that is being checked has one."""

    def _on_step_started(self, event: events.StepStarted) -> None:
        call = self._operation(event, StepCall)
        if call.step.name != event.name or not (
            event.arguments is None
            or call.step.signature.same_call(event.arguments, call.arguments)
        ):
            raise self._mismatch(event, call)
        self._set_running(call, True)
        call.attempt = event.attempt
        call.starts += 1
        call.started_at = call.started_at or event.time

    def _on_step_retrying(self, event: events.StepRetrying) -> None:
        call = self._operation(event, StepCall)
        self._set_running(call, False)
        call.retry_at = event.retry_at
        if event.failure is None:
            call.attempt -= 1
        self.changed_steps.append(call)

    def _on_step_completed(self, event: events.StepCompleted) -> None:
        call = self._settle(event)
        if self._is_awaited(call):
            try:
                value = call.step.signature.result.decode(event.result, "its result")
            except TarryError as error:
                code_does = f"rejects it at {call.site}: {error}"
                raise diverged(self.run_id, event, code_does.rstrip(".")) from None
            call.future.set_result(value)

    def _on_step_failed(self, event: events.StepFailed) -> None:
        call = self._settle(event)
        if self._is_awaited(call):
            self._raise_in(call, event, event.failure)

    def _settle(self, event: events.StepCompleted | events.StepFailed) -> StepCall:
        call = self._operation(event, StepCall)
        self._set_running(call, False)
        del self.operations[event.op]
        return call

    def _set_running(self, call: StepCall, running: bool) -> None:
        self._running_steps += running - call.running
        call.running = running

    def _is_awaited(self, operation: StepCall | StoreCall) -> bool:
        return not self.finished and not operation.future.done()

    def _raise_in(
        self, operation: StepCall | StoreCall, event: events.AnyEvent, failure: failures.Failure
    ) -> None:
        if self.frozen:  # the cancel is what the body must see
            operation.future.cancel()
            return
        error = failures.restore(failure)
        if isinstance(operation, StepCall) and not isinstance(error, FatalError):
            # Its class is not imported here. Whether it is must not change the body's path.
            error, cause = FatalError(failure.message), error
            error.__cause__ = cause
        operation.future.set_exception(endings.mark_origin(error, event.seq, self._issued))

    def _on_wait_created(self, event: events.WaitCreated) -> None:
        if event.op in self.operations or event.op >= self._issued:  # else since cancelled
            self._operation(event, Timer)
            self._owed.pop(event.op, None)
            heapq.heappush(self._timers, (event.deadline, event.op))
            if len(self._timers) > 64 + 2 * len(self.operations):
                self._timers = sorted(each for each in self._timers if each[1] in self.operations)

    def _on_wait_completed(self, event: events.WaitCompleted) -> None:
        if event.op in self.operations:
            self.loop.ready.append(self._operation(event, Timer))
            del self.operations[event.op]

    def _on_call_made(self, event: events.CallMade) -> None:
        waiting = self._operation(event, StoreCall)
        if waiting.call.logged_as != event.name or (
            event.arguments != waiting.arguments
            and wire.digest(event.arguments) != wire.digest(waiting.arguments)
        ):
            raise self._mismatch(event, waiting)
        self._owed.pop(event.op, None)
        if event.failure is None and isinstance(waiting.call, commands.AwaitRun):
            return
        del self.operations[event.op]
        if not self._is_awaited(waiting):
            return
        if event.failure is not None:
            self._raise_in(waiting, event, event.failure)
        else:
            answer = msgspec.msgpack.decode(event.answer, type=waiting.call.answer_type)
            waiting.future.set_result(answer)

    def _on_awaited_run_ended(self, event: events.AwaitedRunEnded) -> None:
        waiting = self._operation(event, StoreCall)
        self.forget(event.op)
        if not self._is_awaited(waiting):
            return
        if isinstance(event.ending, events.RunCompleted):
            waiting.future.set_result(event.ending.result)
        elif self.frozen:
            waiting.future.cancel()
        else:
            error = endings.error_of(event.run_id, event.ending)
            waiting.future.set_exception(endings.mark_origin(error, event.seq, self._issued))

    def _on_hook_claimed(self, event: events.HookCreated | events.HookConflict) -> None:
        hook = self._operation(event, HookRecord)
        if hook.token != event.token:
            raise self._mismatch(event, hook)
        self.forget(event.op)
        if isinstance(event, events.HookConflict):
            hook.conflicting_run_id = event.conflicting_run_id
            if not self.replaying:
                self.new_conflicts.append((event, hook))
        self._advance(event)

    def _on_hook_carried(self, event: events.HookCarried) -> None:
        hook = HookRecord(self, event.hook_id, event.token)
        self.hooks[event.hook_id] = self._carried[event.token] = hook
        self._advance(event)

    def _on_hook_received(self, event: events.HookReceived) -> None:
        self._deliver(self._advance(event), event)

    def _deliver(self, hook: HookRecord, event: events.HookReceived) -> None:
        if event.fits is False:
            return
        if hook.codec is None or self.finished:
            hook.deliver(event, None)
            return
        ours_to_judge = bool(self.unwritten) and self.unwritten[-1] is event
        try:
            payload = hook.codec.decode(event.payload, "the payload")
        except TarryError as error:
            if event.fits:
                code_does = f"rejects it at {hook.site}: {error}"
                raise diverged(self.run_id, event, code_does.rstrip(".")) from None
            if ours_to_judge:
                event.fits = False
            else:
                self.warn("payload_skipped", hook_id=hook.hook_id)
            return
        if ours_to_judge:
            event.fits = True
        hook.deliver(event, payload)

    def _on_hook_replied(self, event: events.HookReplied) -> None:
        reply = self._operation(event, commands.Reply)
        if reply.resume_id != event.resume_id:
            raise self._mismatch(event, reply)
        self.forget(event.op)

    def _advance(self, event: Any) -> HookRecord:
        hook = self.hooks.get(event.hook_id)
        recorded = hooks.TRANSITIONS.get((hook.recorded, type(event))) if hook else None
        if hook is None or recorded is None:
            raise diverged(self.run_id, event, f"has no such live hook, and {self._whereabouts()}")
        if recorded is not hook.recorded:
            hook.move_to(recorded)
            if hook.disposed and recorded in hooks.OVER:
                self._owed.pop(hook.hook_id, None)
                del self.hooks[hook.hook_id]
        return hook

    def _operation(self, event: Any, kind: type[T]) -> T:
        operation = self.operations.get(event.op)
        if type(operation) is kind:
            return operation
        if operation is not None:
            raise self._mismatch(event, operation)
        code_does = (
            "starts a timer there, and " if event.op < self._issued else "never does that: it "
        )
        raise diverged(self.run_id, event, code_does + self._whereabouts())

    def _mismatch(self, event: events.AnyEvent, operation: Operation) -> ReplayDivergenceError:
        if isinstance(operation, commands.Reply):
            return diverged(self.run_id, event, f"sends another reply, and {self._whereabouts()}")
        site = operation.site
        if site == sites.UNKNOWN:
            site = sites.defined_at(self.workflow.function)
        return diverged(self.run_id, event, f"{operation} at {site}")

    def _whereabouts(self) -> str:
        if self._main is not None and not self.finished:
            return f"waits at {sites.waiting_at(self._main.get_coro())}"
        failure = getattr(self._ending, "failure", None)
        how = f"raises {failure.short_name}" if failure else "returns"
        return f"{how} in {self.workflow.name} at {sites.defined_at(self.workflow.function)}"


def _wake(future: Future) -> None:
    if not future.done():
        future.set_result(None)


_HANDLERS: dict[type, Callable[[Machine, Any], object]] = {
    events.RunCreated: Machine._on_run_created,
    events.RunStarted: Machine._on_run_started,
    events.RunRetried: Machine._on_run_retried,
    events.CancelRequested: Machine._on_cancel_requested,
    events.RunCompleted: Machine._on_end,
    events.RunFailed: Machine._on_end,
    events.RunCancelled: Machine._on_end,
    events.RunContinued: Machine._on_end,
    events.StepStarted: Machine._on_step_started,
    events.StepRetrying: Machine._on_step_retrying,
    events.StepCompleted: Machine._on_step_completed,
    events.StepFailed: Machine._on_step_failed,
    events.WaitCreated: Machine._on_wait_created,
    events.WaitCompleted: Machine._on_wait_completed,
    events.CallMade: Machine._on_call_made,
    events.AwaitedRunEnded: Machine._on_awaited_run_ended,
    events.HookCreated: Machine._on_hook_claimed,
    events.HookConflict: Machine._on_hook_claimed,
    events.HookCarried: Machine._on_hook_carried,
    events.HookReceived: Machine._on_hook_received,
    events.HookReplied: Machine._on_hook_replied,
    events.HookDisposed: Machine._advance,
}
