"""What a run's actor has of its inbox, and the order in which things that happened are applied."""

from collections import deque

from tarry.actors.attempt import Attempt
from tarry.model import bounds
from tarry.model.events import CancelRequested
from tarry.runtime.machine import Machine
from tarry.store.requests import Inbox, Message
from tarry.telemetry import Telemetry


class Mailbox:
    __slots__ = (
        "_messages",
        "_next_seq",
        "_telemetry",
        "complete_at",
        "has_cancel",
        "is_behind",
        "taken_bytes",
    )

    def __init__(self, telemetry: Telemetry | None) -> None:
        self._telemetry = telemetry
        self._messages: deque[Message] = deque()
        self._next_seq = 0
        self.complete_at = 0  # every message accepted before this is here, or in the log
        self.is_behind = False  # the store may have more
        self.has_cancel = False  # somewhere in the inbox
        self.taken_bytes = 0

    @property
    def holds_messages(self) -> bool:
        return bool(self._messages)

    @property
    def taken_upto(self) -> int:
        return self._messages[0].seq if self._messages else self._next_seq

    def refill(self, inbox: Inbox) -> None:
        self.taken_bytes, self.has_cancel = 0, inbox.has_cancel
        if inbox.messages is None:
            return
        self._messages.clear()
        self._messages += inbox.messages
        self._next_seq = inbox.next_seq
        if inbox.complete_at is None:
            self.is_behind = True
        else:
            self.complete_at = inbox.complete_at

    def offer(self, message: Message | None) -> None:
        """A message straight from a sender in this process, or None for word of one elsewhere."""
        if message is None or message.seq > self._next_seq:
            self.is_behind = True
        elif message.seq == self._next_seq:
            self._messages.append(message)
            self._next_seq += 1
            self.has_cancel |= type(message.event) is CancelRequested

    def feed(self, machine: Machine, finished: deque[Attempt], now: int) -> list[Attempt]:
        """Applies messages, outcomes and timers in the order they happened. Gives the attempts."""
        messages, recorded = self._messages, []
        while not machine.finished:
            outcome = finished[0].outcome if finished else None
            holds_back = machine.buffered >= bounds.READ_AHEAD and self._may_hold_back(machine, now)
            if (
                messages
                and not holds_back
                and (outcome is None or messages[0].accepted_at <= outcome.time)
            ):
                if not machine.fire_timer(messages[0].accepted_at):
                    if self._telemetry is not None:
                        self._telemetry.woke(now - messages[0].accepted_at)
                    self.taken_bytes += messages[0].size
                    machine.admit(messages.popleft().event)
            elif outcome is not None:
                known_until = messages[0].accepted_at if messages else self.complete_at
                if machine.fire_timer(min(known_until, outcome.time)):
                    continue
                if (due := machine.next_deadline()) is not None and due <= outcome.time:
                    break  # that timer is first, once the store has said that no payload is
                recorded.append(finished.popleft())
                machine.record(outcome)
            elif not machine.fire_timer(self.complete_at):
                break
        return recorded

    def _may_hold_back(self, machine: Machine, now: int) -> bool:
        """Whether all that is left is more of the same, and a step will bring another turn."""
        deadline = machine.next_deadline()
        return (
            bool(machine.running_steps or machine.changed_steps)
            and len(machine.hooks) == 1
            and not (machine.open_calls or self.has_cancel)
            and (deadline is None or deadline > now)
        )
