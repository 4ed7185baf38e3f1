"""The run actor. It keeps one run's body in memory, and alone fixes the order of its log.

It goes round one cycle, with at most one request in the store at a time:

    take or retake ─> replay ─> turn: apply what has happened ─> flush ─> apply the decisions
          ^                      ^  └─ nothing to write: rest                 start the steps
          └── any failed write   └────────────────────────────────────────────────┘

Every method runs as a plain loop callback, as a body's tasks cannot be stepped from inside a task.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tarry import logs
from tarry.actors.attempt import Attempt
from tarry.actors.mailbox import Mailbox
from tarry.actors.steps import Steps
from tarry.codec import failures
from tarry.errors import ErrorCode, FatalError, ReplayDivergenceError
from tarry.model import commands, events
from tarry.model.clock import SECOND, Alarm
from tarry.runtime import hooks
from tarry.runtime.machine import Machine
from tarry.store import reading, requests
from tarry.store.rows import RunRow
from tarry.store.store import pause_after

if TYPE_CHECKING:
    from tarry.actors.host import Host

_HANGS_BEFORE_FAILING = 3
_SET_ASIDE_FOR = 60 * SECOND
_QUEUED_LOOK_AGAIN_IN = 10 * SECOND


class RunActor:
    __slots__ = (
        *("_alarm", "_applied", "_cancel", "_conflicts", "_failures", "_gone", "_mail_written"),
        *("_mailbox", "_patches_written", "_poked", "_run", "_steps", "_wake_at", "busy", "host"),
        *("hung", "machine", "run_id", "_buffered_written"),
    )

    def __init__(self, host: "Host", run_id: str) -> None:
        self.host = host
        self.run_id = run_id
        self.machine: Machine | None = None
        self.busy = False  # a turn is scheduled, or an answer is awaited and a turn follows it
        self.hung = False
        self._gone = False
        self._run: RunRow | None = None  # as it was when taken
        self._mailbox = Mailbox(host.telemetry)
        self._steps = Steps(host, self)
        self._mail_written = 0
        self._buffered_written = 0
        self._patches_written = 0
        self._applied = 0
        self._failures = 0
        self._poked = False
        self._cancel: events.CancelRequested | None = None
        self._conflicts: dict[str, tuple[events.HookConflict, hooks.HookRecord]] = {}
        self._wake_at: int | None = None
        self._alarm: Alarm | None = None

    # Messages.

    def poke(self) -> None:
        self._poked = True
        if not self.busy and not self._gone:
            self.busy = True
            self.host.residents.working(self)
            self.host.loop.call_soon(self._guarded, self._turn, context=self.host.context)

    def notify(self, message: requests.Message | None) -> None:
        self._mailbox.offer(message)
        self.poke()

    def begin(self, taken: requests.Taken) -> None:
        self.busy = True
        self._guarded(self._taken, taken)

    def release(self, wake_at: int | None = None) -> None:
        """Drops the run from memory, and leaves it for any worker to take when it is next due."""
        assert self._run is not None
        self.busy = True
        self._drop_machine()
        if wake_at is None:
            wake_at = self._wake_at
            if self._steps.are_queued:
                pause = 0 if self.host.draining else _QUEUED_LOOK_AGAIN_IN
                wake_at = min(self.host.clock.now() + pause, wake_at or 2**62)
        request = requests.Release(self.run_id, self._run.epoch, wake_at, self._applied or None)
        self._ask(request, lambda _: self.leave())

    def leave(self) -> None:
        if not self._gone:
            self._gone = True
            self._report_conflicts()
            self._drop_machine()
            self._steps.abandon(for_good=True)
            self._set_alarm(None)
            self.host.residents.remove(self)
            self.host.store.switchboard.notify(self.run_id, "")  # some count on it being here

    # The cycle.

    def _guarded(self, action: Callable[[Any], None], answer: Any = None) -> None:
        """Every step of the cycle begins here, with the store's answer if it asked for one."""
        if self._gone:
            return
        watchdog = self.host.watchdog
        watchdog.enter(self)
        try:
            if isinstance(answer, Exception):
                self.host.report(answer)
                self._rewind()
            else:
                action(answer)
        except BaseException as error:
            if self.hung:
                self._rewind()
            elif isinstance(error, ReplayDivergenceError):
                self._diverged(error)
            elif isinstance(error, Exception) and self._run is not None:
                # A log that cannot be read, say. It is kept for a mended release to take.
                logs.error("run_set_aside", error, run_id=self.run_id)
                self.release(self.host.clock.now() + _SET_ASIDE_FOR)
            else:
                self.leave()
                raise
        finally:
            watchdog.enter(None)

    def _ask(self, request: commands.Request[Any], then: Callable[[Any], None]) -> None:
        self.host.store.submit(request, partial(self._guarded, then))

    def _rewind(self) -> None:
        """Forgets all that is not known to be committed, and in a while starts from what is."""
        self._drop_machine()
        self.hung = False
        self._failures += 1
        self.host.loop.call_later(pause_after(self._failures), self._guarded, self._retake)

    def _retake(self, _: None = None) -> None:
        self._drop_machine()
        self._mailbox.is_behind = False
        self._ask(requests.Retake(self.host.id, self.run_id), self._taken)

    def _taken(self, taken: requests.Taken | None) -> None:
        if taken is None:
            return self.leave()
        run, earlier = taken.run, self._run
        if earlier is not None and earlier.log != run.log:
            self._steps.abandon()
            self._applied = 0
        self._run, self._mail_written, self._buffered_written = run, run.mail_taken, run.buffered
        self._mailbox.refill(taken.inbox)
        workflow = self.host.workflows.get(run.workflow)
        if workflow is None or (earlier is None and not self.host.admits()):
            return self.release(self.host.clock.now())
        patches: list[str] = []
        if run.packed_extras is not None:
            extras = run.extras()
            patches = extras.patches
            if extras.hangs >= _HANGS_BEFORE_FAILING:
                problem = f"The workflow hung {extras.hangs} workers without suspending."
                return self._fail(FatalError(problem), "USER_ERROR")
        self._patches_written = len(patches)
        applied = max(run.applied, self._applied)
        self.machine = Machine(
            workflow, run.id, run.secret, stored=run.length, applied=applied, patches=patches
        )
        self._replay(taken.events or [])

    def _replay(self, page: list[events.AnyEvent]) -> None:
        machine, run = self.machine, self._run
        assert machine is not None and run is not None
        self._apply(machine, page)
        if machine.position < run.length:
            self.host.spawn(reading.log_page(self.host.store, run, machine.position), self._paged)
            return
        self._steps.adopt(machine)
        self._steps.launch(machine)
        self._turn()

    def _paged(self, page: asyncio.Task[list[events.AnyEvent]]) -> None:
        if not page.cancelled():
            self._guarded(self._replay, page.exception() or page.result())

    def _apply(self, machine: Machine, stored: list[events.AnyEvent]) -> None:
        for event in stored:
            machine.apply(event)
        if self.hung:
            raise TimeoutError

    def _turn(self, _: None = None) -> None:
        machine = self.machine
        if machine is None:
            return self._retake()
        self._poked = False
        if not machine.started:
            machine.record(events.RunStarted(0, self.host.clock.now()))
        if self._cancel is not None:
            machine.admit(self._cancel)
        recorded = self._mailbox.feed(machine, self._steps.finished, self.host.clock.now())
        if self.hung:
            raise TimeoutError
        now = self.host.clock.now()
        self._steps.review(machine, now)
        while machine.new_conflicts:
            event, hook = machine.new_conflicts.pop(0)
            self._conflicts[hook.hook_id] = event, hook
        if flush := self._next_flush(machine, now):
            self._mailbox.is_behind = False
            if flush.commands:
                self.host.prepare(flush, machine.created.trace)
            then = partial(self._flushed, flush, recorded)
            self.host.tokens.create_and_dispose(flush, partial(self._guarded, then))
        else:
            self._rest(machine)

    def _next_flush(self, machine: Machine, now: int) -> requests.Flush | None:
        assert self._run is not None
        mailbox = self._mailbox
        decisions, starts = machine.take_owed(now)
        if not machine.finished and self._steps.are_queued:
            starts += self._steps.reserve(machine, now)
        patches = machine.new_patches(self._patches_written) if machine.patches else None
        facts, machine.unwritten = machine.unwritten, []
        if not (
            facts
            or decisions
            or starts
            or machine.finished
            or mailbox.is_behind
            or mailbox.taken_upto != self._mail_written
            or machine.buffered < self._buffered_written
            or patches
            # Only the store can tell whether a payload came before a deadline that has passed.
            or ((deadline := machine.next_deadline()) is not None and deadline <= now)
        ):
            return None
        return requests.Flush(
            self.run_id,
            self._run.epoch,
            facts,
            decisions,
            starts,
            mailbox.taken_upto,
            mailbox.taken_bytes,
            machine.position,
            machine.buffered,
            machine.buffered_bytes,
            patches,
            _closing(machine) if machine.finished else None,
            # A command may take payloads out of the inbox, and then what is in hand is stale.
            bool(decisions) or not mailbox.holds_messages,
        )

    def _flushed(
        self,
        flush: requests.Flush,
        recorded: list[Attempt],
        answer: requests.Flushed | requests.Stale,
    ) -> None:
        telemetry = self.host.telemetry
        if isinstance(answer, requests.Stale):
            if telemetry is not None and answer.cancel is None:
                telemetry.fenced()
            self._cancel = answer.cancel
            return self._retake()
        machine = self.machine
        assert machine is not None
        self._failures = 0
        if telemetry is not None:
            logged = flush.facts + answer.events + ([flush.closing.ending] if flush.closing else [])
            telemetry.flushed(self.run_id, machine.created, logged, self.host.clock.now())
        if flush.closing is not None:
            for event in answer.events:
                if type(event) is events.HookConflict and event.hook_id in machine.hooks:
                    self._conflicts[event.hook_id] = event, machine.hooks[event.hook_id]
            return self._retake() if flush.closing.created else self.leave()
        self._mail_written, self._buffered_written = flush.mail_taken, flush.buffered
        if flush.patches is not None:
            self._patches_written = len(flush.patches)
        for attempt in recorded:
            del self._steps.attempts[attempt.key]
        self._mailbox.refill(answer.inbox)
        self._apply(machine, answer.events)
        self._steps.launch(machine)
        # After the steps' first moves, so that a quick one's result shares the next commit.
        self.host.loop.call_soon(self._guarded, self._turn, context=self.host.context)

    def _rest(self, machine: Machine) -> None:
        host, steps = self.host, self._steps
        self.busy = False
        self._applied = machine.position
        if self._poked or (self._mailbox.holds_messages and not steps.attempts):
            return self.poke()
        due = [when for when in (machine.next_deadline(), steps.next_retry()) if when is not None]
        self._set_alarm(min(due, default=None))
        if self._conflicts:
            for hook_id, (event, hook) in self._conflicts.items():
                self._conflicts[hook_id] = event, machine.hooks.get(hook_id, hook)
            if not steps.attempts:
                self._report_conflicts()
        if host.settings.max_resident == 0:
            self._drop_machine()
        if steps.attempts:
            return
        if host.draining:
            self.release()
        elif not steps.need_a_slot:
            host.residents.resting(self, queued=steps.are_queued)

    def _set_alarm(self, when: int | None) -> None:
        if when == self._wake_at and (when is None or self._alarm is not None):
            return
        if self._alarm is not None:
            self._alarm.cancel()
        self._wake_at = when
        self._alarm = None if when is None else self.host.clock.call_at(when, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        if self._wake_at is not None and self._wake_at > self.host.clock.now():
            self._set_alarm(self._wake_at)
        else:
            self.poke()

    def _drop_machine(self) -> None:
        if self.machine is not None:
            machine, self.machine = self.machine, None
            machine.drop()

    def _report_conflicts(self) -> None:
        for event, hook in self._conflicts.values():
            assert self._run is not None
            level = logging.INFO if hook.asked_for_conflict else logging.WARNING
            logs.log_event(logs.get_logger(), self.run_id, self._run.workflow, event, level)
        self._conflicts.clear()

    # Failing without the body.

    def _diverged(self, error: ReplayDivergenceError) -> None:
        self._drop_machine()
        self.host.spawn(reading.workers(self.host.store), partial(self._hand_over, error))

    def _hand_over(self, error: ReplayDivergenceError, workers: asyncio.Task[Any]) -> None:
        def offer(rows: list[Any]) -> None:
            assert self._run is not None
            able = [row.id for row in rows if self._run.workflow in row.workflow_names()]
            self._ask(requests.HandOver(self.host.id, self.run_id, self._run.epoch, able), settle)

        def settle(handed_over: bool) -> None:
            if handed_over:
                logs.warn("run_handed_over", run_id=self.run_id, cause="it diverges on this worker")
                self.leave()
            else:
                self._fail(error, "REPLAY_DIVERGENCE")

        if not workers.cancelled():
            self._guarded(offer, workers.exception() or workers.result())

    def _fail(self, error: Exception, code: ErrorCode) -> None:
        assert self._run is not None
        ending = events.RunFailed(0, 0, 0, failures.capture(error.with_traceback(None)), code)
        flush = requests.Flush(self.run_id, self._run.epoch, [], [], [], self._mail_written)
        flush.closing = requests.Closing(ending, saw_cancel=True, hooks=None)
        self._ask(flush, lambda _: self._retake())


def _closing(machine: Machine) -> requests.Closing:
    ending = machine.ending
    assert ending is not None
    live = [
        hook
        for hook in machine.hooks.values()
        if not hook.disposed and hook.recorded not in hooks.OVER
    ]
    closing = requests.Closing(
        ending, machine.cancel is not None, [(hook.token, hook.hook_id) for hook in live]
    )
    if isinstance(ending, events.RunContinued):
        closing.created = machine.created
        closing.carry = {
            hook.hook_id: [event for event, _ in hook.buffer] for hook in live if not hook.generated
        }
    return closing
