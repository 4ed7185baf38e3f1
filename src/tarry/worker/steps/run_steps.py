"""One run's steps: which wait, which run, and which have an outcome for the log."""

import heapq
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice

from tarry.model import bounds, events, limits, lines
from tarry.model.commands import QueueCommand, RebindStep, WithdrawStep
from tarry.model.deaths import NO_DEATHS, STEP_IS_SUSPECT_AT, Deaths
from tarry.runtime.machine import Output
from tarry.runtime.steps import StepCall
from tarry.worker.steps.attempt import Attempt
from tarry.worker.steps.congestion import Congestion
from tarry.worker.steps.dock import Seat
from tarry.worker.steps.gates import Gate, Gates
from tarry.worker.steps.outcomes import Stop
from tarry.worker.steps.outgoing import Router, context_of
from tarry.worker.steps.runner import Runner

_NONE: Mapping[int, StepCall] = {}


class RunSteps:
    """A call waits at its gate, is reserved a slot, is launched once its start is committed, and
    keeps its outcome until that is committed too. One that has a limit or a queue, or that would
    wait long, is sent to wait in the store instead, and is then the dispatcher's.

    The attempts outlive the run's machine, so a replay never costs a result or repeats a step.
    Only the run's actor calls this.
    """

    __slots__ = (
        *("_attempts", "_delayed", "_gates", "_finished", "_ready", "_reserved", "_run_id"),
        *("_runner", "_seats", "_wake", "outcomes", "outcomes_go_first"),
        *("_congestion", "_outgoing", "_router", "bound", "commands", "has_priority"),
    )

    def __init__(
        self,
        runner: Runner,
        gates: Gates,
        congestion: Congestion,
        router: Router,
        run_id: str,
        wake: Callable[[], None],
    ) -> None:
        self._runner, self._congestion, self._router = runner, congestion, router
        self.has_priority = False  # which only the store's lines heed
        self._outgoing: deque[StepCall] | None = None
        self.commands: list[QueueCommand] = []  # for the next flush
        self.bound: Mapping[int, StepCall] = _NONE  # queued, and in need of the body
        self._gates = gates
        self._run_id = run_id
        self._wake = wake
        self._delayed: list[tuple[int, int]] = []  # a heap of (time of the retry, op)
        self._ready: dict[Gate, deque[StepCall]] = {}
        self._attempts: dict[tuple[int, int], Attempt] = {}  # by op, and which start it is
        self._reserved: list[Attempt] = []
        self._finished: list[Attempt] = []
        self.outcomes: list[events.AnyEvent] = []  # theirs
        self.outcomes_go_first = (
            False  # into the log, before the body sees them: one is a suspect's
        )
        self._seats: dict[int, Seat] = {}  # by op: of suspects that have yet to begin

    @property
    def has_attempts(self) -> bool:
        return bool(self._attempts)

    @property
    def are_running(self) -> bool:
        return len(self._attempts) > len(self._finished)

    @property
    def need_their_body(self) -> bool:
        return bool(self.bound) or any(each.needs_its_body for each in self._attempts.values())

    @property
    def need_a_slot(self) -> bool:
        return bool(self._ready or self._seats or self._outgoing)

    def take_commands(self) -> list[QueueCommand]:
        commands, self.commands = self.commands, []
        return commands

    def next_retry(self) -> int | None:
        return self._delayed[0][0] if self._delayed else None

    def adopt(self, replayed: Output, deaths: Deaths) -> None:
        """Matches the attempts in hand to a machine that has just replayed the log."""
        self.outcomes_go_first, self.bound = False, replayed.bound_steps
        if not (replayed.open_steps or self._attempts or self.need_a_slot or self._delayed):
            return
        self._outgoing = None
        self.commands = [RebindStep(c.op, c.starts) for c in self.bound.values() if not c.running]
        for op in [*self._seats]:
            if (waiting := replayed.open_steps.get(op)) is None or waiting.running:
                self._leave_seat(op)
        earlier, self._attempts = self._attempts, {}
        self._reserved, self._delayed, self._finished, self.outcomes = [], [], [], []
        for queue in self._ready.values():
            queue.clear()
        for call in replayed.open_steps.values():
            if not call.running or call.is_queued:
                continue
            attempt = earlier.get((call.op, call.starts))
            # If the run has been away, the start in the log may be another worker's.
            if attempt is not None and attempt.reserved_at == call.this_start_at:
                del earlier[attempt.key]
            else:
                attempt = self._cut_off(call, deaths)
            self._attempts[attempt.key] = attempt
            if attempt.outcome is not None:
                self._add_outcome(attempt, attempt.outcome)
            elif not attempt.is_launched:
                self._reserved.append(attempt)
        for attempt in earlier.values():
            attempt.disown()

    def _cut_off(self, call: StepCall, deaths: Deaths) -> Attempt:
        began, now = call.this_start_at, self._runner.clock.now()
        attempt = Attempt(self._runner, call, None, self._on_outcome, began)
        attempt.was_cut_off(call.lost or call.cut_offs.one_more(began, deaths, now))
        return attempt

    def keep_only(self, running: Mapping[int, int]) -> None:
        """No other may begin. `running` has the starts that the log has no outcome for, by op."""
        self._stop_waiting()
        for attempt in [*self._attempts.values()]:
            if running.get(attempt.op) != attempt.reserved_at:
                del self._attempts[attempt.key]
                attempt.disown()
            elif not attempt.is_launched:
                attempt.stop(Stop.SHUTDOWN)
        self._finished = [each for each in self._finished if each.key in self._attempts]
        self.outcomes = [each.outcome for each in self._finished if each.outcome is not None]

    def _stop_waiting(self) -> None:
        for gate in self._ready:
            gate.take(self._wake, 0)
            self._congestion.no_longer_waits(gate, self._wake)
        self._ready, self._reserved, self._delayed = {}, [], []
        self._outgoing, self.commands, self.bound = None, [], _NONE
        for op in [*self._seats]:
            self._leave_seat(op)

    def _on_outcome(self, attempt: Attempt) -> None:
        if self._attempts.get(attempt.key) is attempt and attempt.outcome is not None:
            self._add_outcome(attempt, attempt.outcome)
            self._wake()

    def _add_outcome(self, attempt: Attempt, outcome: events.AnyEvent) -> None:
        self._finished.append(attempt)
        self.outcomes.append(outcome)
        if attempt.seat is not None:
            self.outcomes_go_first = True

    def reserve(self, output: Output, now: int) -> list[events.AnyEvent]:
        """Takes slots for as many steps as can have one, and gives the events that start them."""
        if output.changed_steps or self._delayed:
            self._review(output, now)
        if output.is_finished:
            self.commands.clear()
            return []
        if not (self._ready or self._outgoing):
            return []
        starts: list[events.AnyEvent] = []
        held_back = output.is_frozen or self._runner.lease.is_draining
        if (dock := self._runner.dock).is_barring and not self._has_seat():
            held_back = True
            dock.when_open(self._wake)
        is_last = output.applied >= limits.LOG_EVENTS  # the log has no room for retries
        for gate, queue in [*self._ready.items()]:
            if gate.is_congested:
                self._send_away(queue, output)
            wanted = 0 if held_back else 1 if len(queue) == 1 else _fitting(queue)
            granted = gate.take(self._wake, wanted)
            for _ in range(granted):
                call = queue.popleft()
                if call.abandoned or (call.cut_offs.count and not self._may_begin(call)):
                    gate.give_back()
                    continue
                attempt = Attempt(self._runner, call, gate, self._on_outcome, now, is_last)
                if self._seats and (seat := self._seats.pop(call.op, None)):
                    dock.begin(seat, now)
                    attempt.seat = seat
                self._attempts[attempt.key] = attempt
                self._reserved.append(attempt)
                arguments = None if call.starts or call.was_queued else call.arguments
                starts.append(
                    events.StepStarted(0, now, call.op, call.step.name, call.attempt + 1, arguments)
                )
            while queue and queue[0].abandoned:
                queue.popleft()
            if not queue:
                if granted < wanted:
                    gate.take(self._wake, 0)  # it need no longer wait there
                self._congestion.no_longer_waits(gate, self._wake)
                del self._ready[gate]
            elif not (held_back or gate.is_congested):
                self._congestion.waits(gate, self._wake)
                if granted < wanted and self.has_priority:
                    self._congestion.begin(gate)
            if queue and not starts and not held_back and granted == wanted:
                self._wake()
        if self._outgoing and not held_back:
            starts += self._router.send_some(self._outgoing, output, now, self.commands)
        return starts

    def _send_away(self, queue: deque[StepCall], output: Output) -> None:
        """Those that any worker can run. A suspect has its seat here."""
        while queue and queue[0].op not in self._seats:
            if self._router.route(queue[0], output.created.workflow).queue == lines.BOUND:
                break
            self._send(queue.popleft())

    def _send(self, call: StepCall) -> None:
        if self._outgoing is None:
            self._outgoing = deque()
        self._outgoing.append(call)

    def _review(self, output: Output, now: int) -> None:
        """Takes in the steps that the body has issued or given up, and the retries now due."""
        calls = [*output.changed_steps]
        while self._delayed and self._delayed[0][0] <= now:
            if call := output.open_steps.get(heapq.heappop(self._delayed)[1]):
                calls.append(call)
        for call in calls:
            if call.is_queued:
                if call.abandoned and (call.step.cancellable or not call.running):
                    self.commands.append(WithdrawStep(call.op, call.starts - call.running))
            elif call.running and (call.op, call.starts) not in self._attempts:
                self._add_lost(call)
            elif call.abandoned:
                self._leave_seat(call.op)
                attempt = self._attempts.get((call.op, call.starts))
                if attempt is not None and call.step.cancellable:
                    attempt.stop(Stop.CANCELLED)
            elif call.running:
                continue
            elif call.retry_at > now:
                heapq.heappush(self._delayed, (call.retry_at, call.op))
            elif call.step.is_always_queued:
                self._send(call)
            elif call.cut_offs.count and not self._may_begin(call):
                continue
            elif (gate := self._gates.of[call.step.slot]) in self._ready:
                self._ready[gate].append(call)
            else:
                self._ready[gate] = deque([call])

    def _add_lost(self, call: StepCall) -> None:
        attempt = self._cut_off(call, NO_DEATHS)
        self._attempts[attempt.key] = attempt
        self._on_outcome(attempt)

    def _may_begin(self, call: StepCall) -> bool:
        """If not, it is a suspect, and comes up again like a retry once it has a seat."""
        if call.cut_offs.count < STEP_IS_SUSPECT_AT:
            return True
        seat = self._seats.get(call.op)
        if seat is None or seat.is_left:
            seat = Seat(self._run_id, call.cut_offs, partial(self._on_seated, call.op))
            self._seats[call.op] = seat
            self._runner.dock.ask(seat)
        return seat.is_given

    def _on_seated(self, op: int) -> None:
        heapq.heappush(self._delayed, (0, op))
        self._wake()

    def _has_seat(self) -> bool:
        return any(seat.is_given for seat in self._seats.values())

    def _leave_seat(self, op: int) -> None:
        if (seat := self._seats.pop(op, None)) is not None:
            self._runner.dock.leave(seat)

    def committed(self, outcomes: int) -> None:
        """The log now has the first `outcomes` outcomes."""
        for attempt in self._finished[:outcomes]:
            del self._attempts[attempt.key]
        del self._finished[:outcomes], self.outcomes[:outcomes]

    def launch(self, output: Output) -> None:
        """Starts the attempts whose start is now committed."""
        if not self._reserved:
            return
        reserved, self._reserved, run = self._reserved, [], context_of(output)
        for attempt in reserved:
            call = output.open_steps[attempt.op]
            if output.is_finished or call.abandoned:
                attempt.stop(Stop.CANCELLED)
            elif self._runner.lease.is_draining:
                attempt.stop(Stop.SHUTDOWN)
            else:
                attempt.launch(call, self._run_id, run, self._runner.store.id)

    def abandon(self) -> None:
        """The log has ended or moved. Running steps go on, unless cancellable, but do not count."""
        attempts, self._attempts = self._attempts, {}
        self._stop_waiting()
        self._finished, self.outcomes, self.outcomes_go_first = [], [], False
        for attempt in attempts.values():
            attempt.disown()
            if attempt.step.cancellable:
                attempt.stop(Stop.CANCELLED)

    def close(self) -> None:
        if self._attempts or self.need_a_slot:
            self.abandon()
        del self._wake  # no cycle with the actor is left, so the memory is free at once


def _fitting(queue: deque[StepCall]) -> int:
    """How many of these calls one flush should start."""
    count = size = 0
    for call in islice(queue, bounds.FLUSH_STEPS):
        count += 1
        size += len(call.arguments)
        if size > bounds.FLUSH_BYTES:
            break
    return count
