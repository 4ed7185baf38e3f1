"""Carries out the actions that the cycle names."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from types import FrameType
from typing import Any

from tarry import logs
from tarry.actors.run import admission, flushes, holding, ports, trial, uploads
from tarry.actors.run.alarm import RunAlarm
from tarry.actors.run.cycle import CYCLE, Action, Cue, Phase
from tarry.actors.run.holding import Holding
from tarry.actors.run.inbox import Inbox
from tarry.actors.token import TokenActors
from tarry.codec import failures
from tarry.model import bounds, events
from tarry.model.clock import SECOND
from tarry.model.ids import generate_token
from tarry.model.inbox import InboxPage
from tarry.runtime.machine import Machine, News, Output
from tarry.runtime.specs import WorkflowSpec
from tarry.runtime.steps import StepCall
from tarry.store import reading
from tarry.store.custody import Stale, Taken
from tarry.store.rows import RunRow
from tarry.store.rules.flush import Flush, Flushed
from tarry.store.rules.holding import Held
from tarry.store.rules.ownership import Retake
from tarry.store.rules.releasing import Release
from tarry.store.store import pause_after
from tarry.store.waking.notices import RunLeft

Found = tuple[Cue, Any] | None  # what an action tells its own actor next
# Those of every turn. An enum's members are slow to look up.
_WAKE, _DUE, _NEEDS_FLUSH = Cue.WAKE, Cue.DUE, Cue.NEEDS_FLUSH
_COMMITTED, _CAUGHT_UP = Cue.COMMITTED, (Cue.CAUGHT_UP, None)
_SET_ASIDE_FOR = 60 * SECOND


class RunActor:
    """Owns one run while it is in a worker's memory, and alone fixes the order of its log.

    It keeps the body alive between wakes, so an event costs the same at any length of log. A body
    has no side effects, so it may run ahead of the store; steps start only after their commit.

    Only its worker calls it. Whatever runs a body comes from a plain loop callback.
    """

    __slots__ = (
        *("_alarm", "_applied", "_cancel", "_committed", "_conflicts", "_failed_drains"),
        *("_failures", "_flush", "_home", "_hung", "_inbox", "_machine", "_outfit", "_output"),
        *("_run", "_spec", "_steps", "_store", "_task", "_tokens", "_trouble"),
        *("_holding", "_needs_place", "_terms", "_trial", "phase", "run_id"),
    )

    def __init__(
        self,
        run_id: str,
        tokens: TokenActors,
        home: ports.Home,
        make_steps: ports.StepsMaker,
        outfit: ports.Outfit,
        trouble: ports.Trouble,
        terms: ports.Terms,
    ) -> None:
        self.run_id = run_id
        self.phase = Phase.NEW
        self._tokens, self._store = tokens, tokens.store
        self._home, self._outfit, self._trouble, self._terms = home, outfit, trouble, terms
        self._steps = make_steps(run_id, self.wake)
        self._inbox = Inbox()
        self._alarm = RunAlarm(self._store.clock)
        # Set once the run is taken.
        self._run: RunRow | None = None
        self._spec: WorkflowSpec
        self._needs_place = False
        self._committed: flushes.Committed
        self._machine: Machine | None = None
        self._output: Output  # the machine's latest
        self._holding: Holding
        self._flush: Flush | None = None  # in the store now
        self._task: asyncio.Task[Any] | None = None
        self._trial: trial.Trial | None = None
        # What it remembers across replays.
        self._applied = 0
        self._cancel: events.CancelRequested | None = None
        self._conflicts: dict[str, events.HookConflict] = {}
        self._failures = self._failed_drains = 0
        self._hung = False

    @property
    def workflow(self) -> str | None:
        return None if self._run is None else self._run.workflow

    # Cues from the worker.

    def begin(self, taken: Taken) -> None:
        self._tell(Cue.TAKEN, taken)

    def wake(self) -> None:
        """No move for this cue runs a body or finds anything more, so it takes a short way."""
        self.phase, action = _MOVES[self.phase][_WAKE]
        action(self, None)

    def alert(self, page: InboxPage | None, log_end: tuple[int, int, int] | None) -> None:
        """The inbox has more. The store must be asked, unless the page is the very next news."""
        fence = None if self._run is None else self._committed.fence
        is_next = fence is not None and log_end == (fence.epoch, fence.log, fence.length)
        self._inbox.append(page if is_next else None)
        self.wake()

    def evict(self) -> None:
        self._tell(Cue.EVICT)

    def dismiss(self) -> None:
        self._tell(Cue.DISMISS)

    def bound_step(self, op: int) -> StepCall | None:
        """One that is queued, and needs this body."""
        return self._steps.bound.get(op)

    def blame_for_hang(self) -> None:
        """From the watchdog's thread, which then interrupts the body."""
        self._hung = True

    # The cycle.

    def _tell(self, cue: Cue, detail: Any = None) -> None:
        found: Found = cue, detail
        while found is not None:
            self.phase, action = _MOVES[self.phase][found[0]]
            try:
                found = action(self, found[1])
            except BaseException as error:
                found = self._cue_for(error), error

    def _cue_for(self, error: BaseException) -> Cue:
        if self._hung:
            self._hung = False
            return Cue.HUNG
        if isinstance(error, holding.REFUSALS):
            return Cue.REFUSED
        if not isinstance(error, Exception):
            self._trial = None  # the body has not come through it
            self.dismiss()
            raise error
        logs.error("run_set_aside", error, run_id=self.run_id)
        return Cue.BROKE

    def _answered(self, success: Cue, answer: Any) -> None:
        if type(answer) is Stale:
            self._note_stale(answer)
            self._tell(Cue.STALE)
        elif isinstance(answer, holding.REFUSALS):
            self._tell(Cue.REFUSED, answer)
        elif isinstance(answer, Exception):
            self._trouble.store_failed(answer)
            self._tell(Cue.STORE_FAILED)
        else:
            self._tell(success, answer)

    def _note_stale(self, stale: Stale) -> None:
        self._cancel = stale.cancel
        if stale.went_back:
            self._note_went_back()
        elif self._flush is not None and stale.cancel is None and self._store.metrics:
            self._store.metrics.conflicts(1, "fence")

    def _note_went_back(self) -> None:
        self._applied, self._cancel = 0, None
        self._trouble.store_went_back()

    def _in_task(self, work: Coroutine[Any, Any, Any], success: Cue) -> None:
        def finished(task: asyncio.Task[Any]) -> None:
            if not task.cancelled():
                self._task = None
                self._answered(success, task.exception() or task.result())

        self._task = self._store.loop.create_task(work)
        self._task.add_done_callback(finished)

    # Taking and replaying.

    def _retake(self, _: object) -> Found:
        self._drop_machine()
        self._flush = None
        self._inbox.asking_the_store()
        last_seen = None if self._run is None else self._committed.fence
        request = Retake(self._store.id, self.run_id, last_seen)
        self._store.submit(request, partial(self._answered, Cue.TAKEN))
        return None

    def _load(self, taken: Taken) -> Found:
        run, earlier = taken.run, self._run
        if taken.went_back:
            self._note_went_back()
        if earlier is not None and earlier.log != run.log:
            self._steps.abandon()
            self._applied = 0
        extras = None if run.packed_extras is None else run.extras()
        self._run = run
        self._committed = flushes.Committed(run, extras)
        self._inbox.start_over(taken.inbox)
        if extras is not None and extras.standing is not None:
            self._steps.has_priority = extras.standing.priority != 0
        if run.status == "paused":
            return Cue.PAUSED, None
        spec = self._home.workflow_for(run.workflow, is_arriving=earlier is None)
        if spec is None:
            return Cue.NOT_FOR_HERE, None
        self._spec = spec
        self._needs_place = spec.limit is not None and admission.needs_a_place(run)
        if extras is not None and (error := trial.verdict(run.workflow, extras)):
            return Cue.CANNOT_GO_ON, events.failed(failures.capture(error))
        if extras is not None and extras.deaths.count:
            self._trial = trial.Trial(self._store, self._terms.trials, run.id, extras.deaths.count)
            if self._trial.is_of_a_suspect:
                self._in_task(self._begin_trial(self._trial, taken), Cue.LOG_PAGE)
                return None
        return (Cue.LOG_PAGE, taken.events) if taken.events else self._read_log(run, 0)

    async def _begin_trial(self, of_body: trial.Trial, taken: Taken) -> list[events.AnyEvent]:
        await of_body.begin()
        return taken.events or await reading.log_page(self._store, taken.run, 0)

    def _end_trial(self) -> None:
        if self._trial is not None:
            self._trial.end()
            self._trial = None

    def _read_log(self, run: RunRow, first: int) -> Found:
        self._in_task(reading.log_page(self._store, run, first), Cue.LOG_PAGE)
        return None

    def _ask_for_place(self, page: list[events.AnyEvent]) -> Found:
        def answered(answer: object) -> None:
            cue = Cue.LOG_PAGE if answer is True else Cue.ENDED
            self._answered(cue, page if isinstance(answer, bool) else answer)

        assert isinstance(page[0], events.RunCreated) and self._run is not None
        self._needs_place = False
        request = admission.request_for(self._spec, self._run, page[0])
        if request is None:
            return Cue.LOG_PAGE, page
        if isinstance(request, events.RunFailed):
            return Cue.CANNOT_GO_ON, request
        self._store.submit(request, answered)
        return None

    def _replay(self, page: list[events.AnyEvent]) -> Found:
        run = self._run
        assert run is not None
        if self._needs_place:
            return Cue.NEEDS_PLACE, page
        if self._machine is None:
            assert isinstance(page[0], events.RunCreated)
            self._machine = Machine(
                self._spec,
                run.id,
                page[0],
                make_token=partial(generate_token, run.secret),
                stored=run.length,
                applied=max(run.applied, self._applied),
                choices=self._committed.choices,
            )
        output = self._advance(page)
        if output.applied < run.length:
            return self._read_log(run, output.applied)
        if self._trial is not None:
            self._store.loop.call_soon(self._end_trial)  # after the turn that follows
        self._steps.adopt(output, self._committed.deaths)
        self._steps.launch(output)
        return _CAUGHT_UP

    def _advance(self, given: list[events.AnyEvent] | News) -> Output:
        assert self._machine is not None
        self._output = self._machine.advance(given)
        if self._hung:  # the body took the interruption for an error of its own
            raise TimeoutError
        if (slip := self._output.slip) is not None:
            assert self._run is not None
            is_checked = self._output.applied >= self._run.length  # a divergence says more
            if is_checked and holding.stalls_for(slip, self._run, self._terms):
                raise slip
        return self._output

    def _drop_machine(self) -> None:
        if self._trial is not None:
            self._end_trial()
        if self._machine is not None:
            machine, self._machine = self._machine, None
            machine.drop()
            self._hung = False  # if it hung as it unwound, it is gone now all the same

    # Turns and flushes.

    def _end_rest(self, _: object) -> Found:
        self._home.working(self)
        return self._schedule_turn(None)

    def _schedule_turn(self, _: object) -> Found:
        self._store.soon(self._tell, _DUE)
        return None

    def _turn(self, _: object) -> Found:
        # Once its module has run again, a body holds instances of classes that are no more.
        if self._machine is None or (self._spec.replaced_by and not self._steps.need_their_body):
            return Cue.NEEDS_REPLAY, None
        inbox, steps, clock = self._inbox, self._steps, self._store.clock.now
        if steps.outcomes_go_first:
            return _NEEDS_FLUSH, flushes.only_outcomes(self._committed.fence, steps.outcomes)
        output = self._advance(
            News(
                clock,
                inbox.messages,
                inbox.complete_at,
                inbox.has_cancel,
                steps.outcomes,
                self._cancel,
            )
        )
        now = clock()
        taken = inbox.take(output.messages_taken) if output.messages_taken else ()
        if taken and self._store.metrics is not None:
            for message in taken:
                self._store.metrics.wake_duration(max(now - message.accepted_at, 0) / SECOND)
        for conflict in output.conflicts:
            self._conflicts[conflict.hook_id] = conflict
        starts = steps.reserve(output, now)
        if steps.commands:
            output.commands = [*output.commands, *steps.take_commands()]
        flush = flushes.next_flush(self._committed, output, inbox, taken, starts, now)
        if flush is None:
            return Cue.NOTHING_TO_WRITE, None
        flush.build = self._terms.build
        return (Cue.HAS_MISFITS if output.misfits else _NEEDS_FLUSH), flush

    def _check_misfits(self, flush: Flush) -> Found:
        async def checked() -> Flush:
            await holding.check_misfits(self._store, self.run_id, self._output)
            return flush

        self._in_task(checked(), _NEEDS_FLUSH)
        return None

    def _submit_flush(self, flush: Flush) -> Found:
        if flush.size > 2 * bounds.PIECE_BYTES and (
            pieces := uploads.pieces_ahead_of(flush, self._store)
        ):
            self._in_task(uploads.upload(self._store, flush, pieces), _NEEDS_FLUSH)
            return None
        if self._failed_drains >= flushes.FINAL_DRAIN_TRIES and flushes.is_final_drain(flush):
            logs.warn("hook_events_dropped", run_id=self.run_id, workflow=self.workflow)
            flush = flushes.without_hook_events(flush)
        if flush.commands:
            self._outfit(flush, self._output.created.trace)
        self._flush = flush
        self._inbox.asking_the_store()
        self._tokens.flush(flush, partial(self._answered, _COMMITTED))
        return None

    def _apply_answer(self, answer: Flushed) -> Found:
        flush, self._flush, self._failures = self._flush, None, 0
        assert flush is not None
        if (telemetry := self._store.telemetry) is not None:
            logged = [
                *flush.facts,
                *answer.events,
                *([flush.closing.ending] if flush.closing else ()),
            ]
            telemetry.flushed(self.run_id, self._output.created, logged, self._store.clock.now())
        self._committed.now_has(flush, answer)
        if flush.applied is None:  # the body has yet to see what it wrote
            return Cue.NEEDS_REPLAY, None
        if self._output.outcomes_taken:
            self._steps.committed(self._output.outcomes_taken)
        if flush.closing is not None:
            for event in answer.events:
                if type(event) is events.HookConflict:
                    self._conflicts[event.hook_id] = event
            return (Cue.NEEDS_REPLAY if flush.closing.created else Cue.ENDED), None
        if not answer.are_whole:
            return Cue.NEEDS_REPLAY, None
        if answer.inbox is not None:
            self._inbox.add(answer.inbox)
        # The turn comes after the steps' first moves, so that a quick one shares the next commit.
        if answer.events:
            self._steps.launch(self._advance(answer.events))
        return _CAUGHT_UP

    def _rest(self, _: object) -> Found:
        steps = self._steps
        self._applied = self._output.applied
        if self._inbox.messages and not steps.has_attempts:  # left for a step that has not started
            return Cue.WAKE, None
        times = (self._output.next_deadline, steps.next_retry())
        self._alarm.set(min((when for when in times if when is not None), default=None), self.wake)
        if not (self._home.keeps_bodies or steps.need_their_body):
            self._drop_machine()
        if steps.has_attempts:
            return None
        self._report_conflicts()
        if self._home.is_draining:
            return Cue.EVICT, None
        if not steps.need_a_slot:
            self._home.resting(self, len(self._output.open_steps), is_needed=steps.need_their_body)
        return None

    def _report_conflicts(self) -> None:
        """Only once the body has had its chance to ask about them, which makes them no warning."""
        for hook_id, event in self._conflicts.items():
            level = logging.INFO if hook_id in self._output.asked_about else logging.WARNING
            logs.log_event(logs.get_logger(), self.run_id, self._spec.name, event, level)
        self._conflicts.clear()

    # When it cannot go on here.

    def _back_off(self, _: object) -> Found:
        self._drop_machine()
        if self._flush is not None and flushes.is_final_drain(self._flush):
            self._failed_drains += 1
        self._flush = None
        self._failures += 1
        self._store.loop.call_later(pause_after(self._failures), self._tell, Cue.DUE)
        return None

    def _hold(self, refusal: Exception | None) -> Found:
        assert self._run is not None
        self._flush, fence = None, self._committed.fence
        self._alarm.set(None, self.wake)
        self._holding = Holding(self._store, self._steps, self._terms, self._run, fence, refusal)
        return self._write_hold(None)

    def _write_hold(self, _: object) -> Found:
        self._in_task(self._holding.write(), _COMMITTED)
        return None

    def _read_hold(self, held: Held) -> Found:
        if held.fence is None:
            return Cue.ENDED, None
        self._committed.fence = held.fence
        return (_NEEDS_FLUSH if self._steps.outcomes else Cue.NOTHING_TO_WRITE), None

    def _fail(self, ending: events.RunFailed) -> Found:
        flush = flushes.failure(self._committed.fence, ending)
        self._tokens.flush(flush, partial(self._answered, _COMMITTED))
        return None

    def _release(self, _: object) -> Found:
        if self._steps.need_a_slot:
            return self._release_now(None)
        return self._release_until(self._alarm.at)

    def _release_now(self, _: object) -> Found:
        return self._release_until(self._store.clock.now())

    def _set_aside(self, _: object) -> Found:
        """The run is kept as it is, for a mended release to take."""
        return self._release_until(self._store.clock.now() + _SET_ASIDE_FOR)

    def _release_until(self, wake_at: int | None) -> Found:
        self._home.working(self)
        self._drop_machine()
        request = Release(self._committed.fence, wake_at, self._applied or None)
        self._store.submit(request, partial(self._answered, Cue.COMMITTED))
        return None

    def _leave(self, _: object) -> Found:
        self._home.left(self)
        if self._task is not None:
            self._task.cancel()
        self._alarm.set(None, self.wake)
        self._steps.close()
        if self._conflicts:
            self._report_conflicts()
        self._drop_machine()
        self._store.switchboard.notify(RunLeft(self.run_id))  # a caller may count on it being here
        return None


def at_work(frame: FrameType | None) -> tuple[RunActor, FrameType] | None:
    """The innermost actor on a stack, as one may evict another, and the frame of its cue."""
    while frame is not None:
        if frame.f_code is RunActor._tell.__code__:
            return inspect.getargvalues(frame).locals["self"], frame
        frame = frame.f_back
    return None


_ACTIONS: dict[Action, Callable[[RunActor, Any], Found]] = {
    Action.NOTHING: lambda actor, detail: None,
    Action.RETAKE: RunActor._retake,
    Action.LOAD: RunActor._load,
    Action.ASK_FOR_PLACE: RunActor._ask_for_place,
    Action.REPLAY: RunActor._replay,
    Action.END_REST: RunActor._end_rest,
    Action.SCHEDULE_TURN: RunActor._schedule_turn,
    Action.TURN: RunActor._turn,
    Action.FLUSH: RunActor._submit_flush,
    Action.APPLY_ANSWER: RunActor._apply_answer,
    Action.REST: RunActor._rest,
    Action.BACK_OFF: RunActor._back_off,
    Action.CHECK_MISFITS: RunActor._check_misfits,
    Action.HOLD: RunActor._hold,
    Action.WRITE_HOLD: RunActor._write_hold,
    Action.READ_HOLD: RunActor._read_hold,
    Action.FAIL: RunActor._fail,
    Action.RELEASE: RunActor._release,
    Action.RELEASE_NOW: RunActor._release_now,
    Action.SET_ASIDE: RunActor._set_aside,
    Action.LEAVE: RunActor._leave,
}
_MOVES = {
    phase: {cue: (to, _ACTIONS[action]) for cue, (to, action) in moves.items()}
    for phase, moves in CYCLE.items()
}
