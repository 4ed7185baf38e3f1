"""One run's steps: which wait, which run, and which have an outcome for the log.

The attempts outlive the run's machine, so a replay never costs a result or repeats a step.
"""

import heapq
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING

from tarry.actors.attempt import Attempt, Stop
from tarry.actors.gates import Gate, Waiter
from tarry.model import bounds, events, limits
from tarry.runtime.current import StepScope
from tarry.runtime.machine import Machine
from tarry.runtime.operations import StepCall

if TYPE_CHECKING:
    from tarry.actors.host import Host


class Steps:
    __slots__ = ("_actor", "_delayed", "_host", "_ready", "_reserved", "attempts", "finished")

    def __init__(self, host: "Host", actor: Waiter) -> None:
        self._host = host
        self._actor = actor
        self.attempts: dict[tuple[int, int], Attempt] = {}
        self.finished: deque[Attempt] = deque()
        self._reserved: list[Attempt] = []  # each has a slot, and waits for its start's commit
        self._ready: dict[Gate, deque[StepCall]] = {}
        self._delayed: list[tuple[int, int]] = []

    @property
    def are_queued(self) -> bool:
        return bool(self._ready)

    @property
    def need_a_slot(self) -> bool:
        return self._host.slots in self._ready

    def next_retry(self) -> int | None:
        return self._delayed[0][0] if self._delayed else None

    def adopt(self, machine: Machine) -> None:
        """Matches the attempts in hand to a machine that has just replayed the log."""
        if not (machine.changed_steps or self.attempts or self._ready or self._delayed):
            return
        earlier, self.attempts, self._reserved, self._delayed = self.attempts, {}, [], []
        self.finished.clear()
        for queue in self._ready.values():
            queue.clear()
        calls = [each for each in machine.operations.values() if type(each) is StepCall]
        machine.changed_steps = [call for call in calls if call.abandoned or not call.running]
        for call in calls:
            if not call.running:
                continue
            attempt = earlier.pop((call.op, call.starts), None)
            if attempt is None:
                attempt = Attempt(self._host, call, None, self._on_finished)
                attempt.stop(Stop.CRASH)
            self.attempts[attempt.key] = attempt
            if attempt.outcome is not None:
                self.finished.append(attempt)
            elif attempt.task is None:
                self._reserved.append(attempt)
        for attempt in earlier.values():
            if attempt.task is None:
                attempt.free_slot()
            else:
                attempt.disown()

    def _on_finished(self, attempt: Attempt) -> None:
        if self.attempts.get(attempt.key) is attempt:
            self.finished.append(attempt)
            self._actor.poke()

    def review(self, machine: Machine, now: int) -> None:
        """Takes in the steps that the body has issued or given up, and the retries now due."""
        if not (machine.changed_steps or self._delayed):
            return
        changed, machine.changed_steps = machine.changed_steps, []
        while self._delayed and self._delayed[0][0] <= now:
            if type(call := machine.operations.get(heapq.heappop(self._delayed)[1])) is StepCall:
                changed.append(call)
        for call in changed:
            if call.abandoned:
                if call.step.cancellable and (attempt := self.attempts.get((call.op, call.starts))):
                    attempt.stop(Stop.CANCELLED)
            elif call.retry_at > now:
                heapq.heappush(self._delayed, (call.retry_at, call.op))
            else:
                gate = self._host.gate_for(call.step) if call.step.is_limited else self._host.slots
                if gate not in self._ready:
                    self._ready[gate] = deque()
                self._ready[gate].append(call)

    def reserve(self, machine: Machine, now: int) -> list[events.AnyEvent]:
        """Takes slots for as many steps as can have one, and gives the events that start them."""
        starts: list[events.AnyEvent] = []
        for gate, queue in list(self._ready.items()):
            held_back = machine.frozen or self._host.draining
            for _ in range(gate.take(self._actor, 0 if held_back else _fitting(queue))):
                call = queue.popleft()
                if call.abandoned:
                    gate.give_back()
                    continue
                attempt = Attempt(self._host, call, gate, self._on_finished)
                if machine.position >= limits.LOG_EVENTS:
                    attempt.used = 2**31  # the log has no room for retries
                self.attempts[attempt.key] = attempt
                self._reserved.append(attempt)
                arguments = None if call.starts else call.arguments
                starts.append(
                    events.StepStarted(0, now, call.op, call.step.name, call.attempt + 1, arguments)
                )
            while queue and queue[0].abandoned:
                queue.popleft()
            if not queue:
                if not gate.is_open_to(self._actor):
                    gate.take(self._actor, 0)
                del self._ready[gate]
            elif not starts and not held_back and gate.is_open_to(self._actor):
                self._actor.poke()
        return starts

    def launch(self, machine: Machine) -> None:
        """Starts the attempts whose start is now committed."""
        reserved, self._reserved = self._reserved, []
        for attempt in reserved:
            call = machine.operations[attempt.key[0]]
            assert type(call) is StepCall
            if machine.finished or (call.abandoned and call.step.cancellable):
                attempt.stop(Stop.CANCELLED)
            elif self._host.draining:
                attempt.stop(Stop.SHUTDOWN)
            else:
                scope = StepScope(
                    machine.run_id,
                    f"{machine.run_id}.{call.log}.{call.op}",
                    call.step.name,
                    call.attempt,
                    call.started_at,
                    machine.workflow.name,
                    machine.started_at,
                    self._host.id,
                    machine.created.trace,
                )
                attempt.launch(call.arguments, scope)

    def abandon(self, *, for_good: bool = False) -> None:
        """The run has left. Running steps go on, unless cancellable, and count for nothing."""
        attempts, self.attempts = self.attempts, {}
        for gate in self._ready:
            gate.take(self._actor, 0)
        self._ready, self._reserved, self._delayed = {}, [], []
        self.finished.clear()
        for attempt in attempts.values():
            if attempt.task is not None:
                attempt.disown()
            if attempt.task is None or attempt.step.cancellable:
                attempt.stop(Stop.CANCELLED)
        if for_good:
            del self._actor  # no cycle is left, so the memory is free at once


def _fitting(queue: deque[StepCall]) -> int:
    if len(queue) == 1:
        return 1
    count = size = 0
    for call in islice(queue, bounds.FLUSH_STEPS):
        count += 1
        size += len(call.arguments)
        if size > bounds.FLUSH_BYTES:
            break
    return count
