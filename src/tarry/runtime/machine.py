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

from tarry import logs
from tarry.codec.typed import Codec
from tarry.errors import NondeterminismError
from tarry.model import commands, durations, events, limits
from tarry.model.durations import Span
from tarry.runtime import endings, handlers, hooks, sites
from tarry.runtime.definitions import Step, Workflow
from tarry.runtime.hooks import HookRecord
from tarry.runtime.loop import Dropped, Future, Loop, Task
from tarry.runtime.operations import StepCall, StoreCall, Timer

T = TypeVar("T")
Operation = StepCall | Timer | StoreCall | HookRecord | commands.Reply
Owed = Timer | HookRecord | commands.Command
_EVENTS_FOR_AN_OPERATION = 2


class Machine:
    __slots__ = (
        *("_applied", "carried", "outcome", "_generators", "issued", "_known_tokens", "log_number"),
        *("main", "owed", "running_steps", "_secret", "stored", "timers", "buffered"),
        *("buffered_bytes", "cancel", "changed_steps", "created", "finished", "frozen", "hooks"),
        *("loop", "new_conflicts", "now", "operations", "patches", "position", "run_id"),
        *("open_calls", "started", "started_at", "unwritten", "workflow"),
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
        self.stored = stored
        self._applied = applied
        self._known_tokens = known_tokens
        self.patches = dict.fromkeys(patches, True)
        self.position = 0  # events applied
        self.now = 0
        self.started = False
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
        self.owed: dict[int | str, Owed] = {}  # in the order issued, until the log has it
        self.carried: dict[str, HookRecord] = {}
        self.timers: list[tuple[int, int]] = []
        self._generators: dict[str, random.Random] = {}
        self.issued = 0
        self.log_number = 0
        self.running_steps = 0
        self.open_calls = 0
        self.finished = False
        self.main: Task | None = None
        self.outcome: events.Ending | events.RunContinued | None = None

    # Events in.

    def apply(self, event: events.AnyEvent) -> None:
        """Raises ReplayDivergenceError if the body did not do what the event records."""
        event.seq = self.position
        self.position += 1
        if event.time > self.now:
            self.now = event.time
        handlers.BY_TYPE[type(event)](self, event)
        if self.frozen and not self.running_steps:
            self._thaw()
        elif self.loop.ready and not self.frozen and not self.finished:
            self.run_body()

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
        timers = self.timers
        while timers and timers[0][1] not in self.operations:
            heapq.heappop(timers)
        limit = self.created.deadline if self.cancel is None else None
        return timers[0][0] if timers and (limit is None or timers[0][0] <= limit) else limit

    def fire_timer(self, until: int) -> bool:
        """Fires the earliest timer, if it is due by then."""
        due = self.next_deadline() if self.timers or self.created.deadline else None
        if due is None or due > until or self.finished:
            return False
        if self.timers and self.timers[0][0] == due:
            self.record(events.WaitCompleted(0, due, self.timers[0][1]))
        else:
            self.record(events.CancelRequested(0, due, "it reached its time limit"))
        return True

    # Commands out.

    @property
    def replaying(self) -> bool:
        return self.position <= self._applied or self.loop.closed

    @property
    def ending(self) -> events.Ending | events.RunContinued | None:
        if self.outcome is None or self.cancel is None:
            return self.outcome
        return endings.cancelled(self.cancel, self.outcome)

    def new_patches(self, written: int) -> list[str] | None:
        """All the patches that are on, if that is more than are written."""
        patches = [name for name, is_on in self.patches.items() if is_on]
        return patches if len(patches) != written else None

    def take_owed(self, now: int) -> tuple[list[commands.Command], list[events.AnyEvent]]:
        """What the log still lacks: commands for the store to decide, and new timers."""
        decisions: list[commands.Command] = []
        timers: list[events.AnyEvent] = []
        for owed in self.owed.values():
            if type(owed) is HookRecord:
                decisions.append(owed.disposal_owed())
            elif type(owed) is Timer:
                if not self.finished:
                    timers.append(events.WaitCreated(0, now, owed.op, owed.span.deadline(now)))
            elif not self.finished or type(owed) is not commands.MakeCall:
                decisions.append(owed)  # type: ignore[arg-type]
        self.owed.clear()
        return decisions, timers

    def drop(self) -> None:
        if hasattr(self, "loop"):
            self.loop.drop()
            del self.loop.machine  # no cycle is left, so the memory is free at once
        self.operations.clear()
        self.hooks.clear()
        self.owed.clear()

    # What the body calls.

    def site(self) -> str:
        """Where the body is, if the log could still contradict it."""
        return sites.caller() if self.position < self.stored else sites.UNKNOWN

    def note_failure_in_hand(self) -> None:
        if (error := sys.exception()) is not None:
            endings.mark_origin(error, self.position, self.issued)

    def _next_op(self) -> int:
        if self.loop.closed:
            self.loop.refuse()
            return -1
        needed = self.position + _EVENTS_FOR_AN_OPERATION * (len(self.operations) + 1)
        if needed > limits.LOG_EVENTS:
            limits.check_log_length(needed)
        if sys.exception() is not None:
            self.note_failure_in_hand()
        self.issued += 1
        return self.issued - 1

    def forget(self, op: int) -> None:
        self.operations.pop(op, None)
        self.owed.pop(op, None)

    def call_step(
        self, step: Step[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, T]:
        if self.loop.closed:
            self.loop.refuse()
        running = self._run_step(step, step.signature.encode(args, kwargs), self.site())
        # Names it in Python's "never awaited" warning.
        running.__qualname__ = step.name  # type: ignore[attr-defined]
        return running

    async def _run_step(self, step: Step[..., T], arguments: bytes, site: str) -> T:
        op = self._next_op()
        call = StepCall(op, self.log_number, step, arguments, self.loop.new_future(), site)
        self.operations[op] = call
        self.changed_steps.append(call)
        try:
            return await call.future  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            if step.cancellable or self.cancel is not None:
                self.abandon(call)
            raise

    def abandon(self, call: StepCall) -> None:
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
        self.operations[op] = self.owed[op] = timer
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
        self.owed[op] = commands.MakeCall(op, arguments, call)
        self.open_calls += 1
        try:
            return await waiting.future  # type: ignore[no-any-return]
        except asyncio.CancelledError:
            if self.cancel is not None:
                self.owed.pop(op, None)  # it stays an operation, in case the log has it
            raise
        finally:
            self.open_calls -= 1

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
        hook = self.carried.pop(token, None) if token else None
        if hook is None:
            hook_id = f"{self.run_id}.{self.log_number}.{op}"
            hook = HookRecord(self, hook_id, token or self._generate_token(hook_id))
        hook.codec, hook.site, hook.generated = codec, self.site(), token is None
        hook.create = commands.CreateHook(
            op, hook.hook_id, hook.token, metadata, shape, retain, webhook
        )
        self.operations[op] = self.hooks[hook.hook_id] = hook
        self.owed[op] = hook.create
        for event in hook.unpack_carried():
            handlers.deliver(self, hook, event)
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
            self.owed[hook.hook_id] = hook

    def reply(self, hook: HookRecord, payload: object, value: bytes) -> None:
        if not self.loop.closed and (ask := hook.open_asks.pop(id(payload), None)):
            op = self._next_op()
            reply = commands.Reply(op, hook.hook_id, hook.token, ask[1], value)
            self.operations[op] = self.owed[op] = reply

    async def continue_as_new(self, arguments: bytes) -> NoReturn:
        never = self.loop.new_future()
        if not self.finished:
            self.end_with(events.RunContinued(0, 0, 0, arguments))
            self.loop.stopping = True
        await never
        raise Dropped

    def patched(self, name: str) -> bool:
        return self.patches.setdefault(limits.check_name("patch name", name), not self.replaying)

    def pinned(self, name: str, today: str) -> str:
        """A setting as it was when the run first came this way. Each change is kept as a patch."""
        entries = (patch.split("\0") for patch in self.patches if patch.startswith(f"{name}\0"))
        in_order = sorted(entries, key=lambda entry: int(entry[1]))
        earlier = [entry[-1] for entry in in_order if int(entry[1]) <= self.issued]
        if earlier and (self.replaying or earlier[-1] == today):
            return earlier[-1]
        if today or earlier:  # also in a replay that finds none: what follows may depend on it
            self.patches[f"{name}\0{self.issued}\0{len(self.patches)}\0{today}"] = True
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

    def run_body(self, first: Callable[[], object] | None = None) -> None:
        try:
            self.loop.run(first)
            if self.main is not None and self.main.done() and not self.finished:
                self._finish(self.main)
        except NondeterminismError as error:  # it spins
            self.end_with(endings.failed(error))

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

    def start_body(self) -> None:
        self.main = self.loop.create_task(self._body())

    def _finish(self, main: Task) -> None:
        value, error = (None, asyncio.CancelledError()) if main.cancelled() else main.result()
        if error is not None:
            endings.mark_origin(error, self.position, self.issued)
        self.loop.wind_down()
        for hook in self.hooks.values():
            hook.closing = False  # nobody is left to take the rest
        if error is None:
            result = self.workflow.signature.result
            self.end_with(endings.completed(value, result, self.workflow.name))
        else:
            self.end_with(endings.failed(error))

    def end_with(self, ending: events.Ending | events.RunContinued) -> None:
        self.outcome, self.finished = ending, True

    def _thaw(self) -> None:
        self.frozen = False
        if self.main is not None and not self.finished:
            self.run_body(self.main.cancel)


def _wake(future: Future) -> None:
    if not future.done():
        future.set_result(None)
