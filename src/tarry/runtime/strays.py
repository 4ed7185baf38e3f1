"""Payloads whose hook a rewind has undone."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

from tarry.model.events import HookReceived

REFUSED: Any = object()


class Taker(Protocol):
    token: str

    def offer_stray(self) -> None: ...


class Strays:
    """They wait under their token, and each goes to the first hook that takes it.

    So a loop that makes a hook for each payload loses none, though all are there at once.
    """

    def __init__(self, read: Callable[[Any, HookReceived], Any]) -> None:
        """`read` gives a payload as a hook's class has it, or else REFUSED."""
        self._read = read
        self._waiting: dict[str, deque[HookReceived]] = defaultdict(deque)
        self._takers: dict[str, list[Taker]] = defaultdict(list)

    def all(self) -> list[HookReceived]:
        return [event for waiting in self._waiting.values() for event in waiting]

    def add(self, event: HookReceived) -> None:
        self._waiting[event.token].append(event)
        for taker in self._takers[event.token]:
            taker.offer_stray()

    def expect(self, taker: Taker) -> None:
        self._takers[taker.token].append(taker)

    def forget(self, taker: Taker) -> None:
        if taker in self._takers[taker.token]:
            self._takers[taker.token].remove(taker)

    def take(self, taker: Taker, before: int | None) -> tuple[HookReceived, Any] | None:
        """The first that fits, if it is ahead of that place in the log."""
        waiting = self._waiting[taker.token]
        for place, event in enumerate(waiting):
            if before is not None and event.seq > before:
                break
            if (payload := self._read(taker, event)) is not REFUSED:
                del waiting[place]
                return event, payload
        return None
