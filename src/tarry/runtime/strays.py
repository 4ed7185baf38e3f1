"""Payloads whose hook a rewind has undone."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, Protocol

from tarry.model.events import HookReceived

REFUSED: Any = object()


class Taker(Protocol):
    hook_id: str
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
        self._refused: set[tuple[str, str]] = set()  # by the hook's id and the resume's

    def all(self) -> list[HookReceived]:
        return [event for waiting in self._waiting.values() for event in waiting]

    def asks_for(self, token: str) -> list[str]:
        return [event.resume_id for event in self._waiting.get(token, ()) if event.asks]

    def has(self, token: str) -> bool:
        return bool(self._waiting.get(token))

    def add(self, event: HookReceived) -> None:
        self._waiting[event.token].append(event)
        for taker in self._takers[event.token]:
            taker.offer_stray()

    def expect(self, taker: Taker) -> None:
        self._takers[taker.token].append(taker)

    def forget(self, taker: Taker) -> None:
        if taker in self._takers[taker.token]:
            self._takers[taker.token].remove(taker)

    def take(self, taker: Taker) -> tuple[HookReceived, Any] | None:
        """The first that fits."""
        waiting = self._waiting[taker.token]
        for place, event in enumerate(waiting):
            if (pair := (taker.hook_id, event.resume_id)) not in self._refused:
                if (payload := self._read(taker, event)) is not REFUSED:
                    del waiting[place]
                    return event, payload
                self._refused.add(pair)
        return None
