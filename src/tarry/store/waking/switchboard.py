"""Routes notices, from this process or another, to whoever listens."""

import asyncio
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tarry.errors import StoreError
from tarry.store.waking.doorbell import Doorbell
from tarry.store.waking.notices import Closed, Notice, Topic

N = TypeVar("N", bound=Notice)
_POLLS_A_SECOND = 200  # by all who wait, together


class Switchboard:
    """One for each open store. Listeners are called on the store's loop, and must not raise."""

    def __init__(self, doorbell: Doorbell) -> None:
        self._doorbell = doorbell
        self._listeners: dict[Topic, dict[Callable[[Any], None], None]] = {}
        self._near: dict[Topic, int] = {}  # not yet asked of the doorbell, with its tunings then
        self._polled_next: dict[Callable[[], None], None] = {}
        self._polled_later: dict[Callable[[], None], None] = {}
        self._poll: asyncio.TimerHandle | None = None
        self.closed = False

    @property
    def poll_seconds(self) -> float:
        return max(self._doorbell.poll_seconds, len(self._listeners) / _POLLS_A_SECOND)

    def listen(self, kind: type[N], key: str, listener: Callable[[N], None]) -> None:
        self.listen_here(kind, key, listener)
        self.reach((kind, key))

    def listen_here(self, kind: type[N], key: str, listener: Callable[[N], None]) -> None:
        """Other processes' notices may not come until `reach()`, which most waits never need."""
        if listeners := self._listeners.get(topic := (kind, key)):
            listeners[listener] = None
        else:
            self._listeners[topic], self._near[topic] = {listener: None}, self._doorbell.tunings

    def reach(self, topic: Topic) -> None:
        if (since := self._near.pop(topic, None)) is not None and topic[0].sent_fields:
            self._doorbell.hear(topic, since)

    def unlisten(self, kind: type[N], key: str, listener: Callable[[N], None]) -> None:
        if listeners := self._listeners.get(topic := (kind, key)):
            listeners.pop(listener, None)
            if not listeners:
                del self._listeners[topic]
                if self._near.pop(topic, None) is None:
                    self._doorbell.stop_hearing(topic)

    def notify(self, notice: Notice) -> None:
        if listeners := self._listeners.get((type(notice), notice.key)):
            for listener in [*listeners]:
                listener(notice)

    def watch(self, *topics: Topic) -> "Watch":
        return Watch(self, topics)

    def poll_soon(self, look: Callable[[], None]) -> None:
        """Calls back after between half of `poll_seconds` and all of it.

        One timer serves all who wait, as most get a notice long before that.
        """
        self._polled_later[look] = None
        if self._poll is None:
            self._set_timer()

    def stop_polling(self, look: Callable[[], None]) -> None:
        self._polled_later.pop(look, None)
        self._polled_next.pop(look, None)

    def _set_timer(self) -> None:
        self._poll = asyncio.get_running_loop().call_later(self.poll_seconds / 2, self._on_timer)

    def _on_timer(self) -> None:
        looks, self._polled_next, self._polled_later = self._polled_next, self._polled_later, {}
        self._poll = None
        if self._polled_next:
            self._set_timer()
        for look in looks:
            look()

    def close(self) -> None:
        self.closed = True
        if self._poll is not None:
            self._poll.cancel()
        for look in [*self._polled_next, *self._polled_later]:
            look()
        self.notify(Closed())


class Watch:
    """Enter it, look at the store, then wait: a notice in between is not missed."""

    __slots__ = ("_first", "_is_woken", "_switchboard", "_topics", "_waiter")

    def __init__(self, switchboard: Switchboard, topics: tuple[Topic, ...]) -> None:
        self._switchboard = switchboard
        self._topics = topics
        self._is_woken = False
        self._waiter: asyncio.Future[None] | None = None
        self._first: dict[type, Any] = {}

    def __enter__(self) -> Self:
        for kind, key in self._topics:
            self._switchboard.listen_here(kind, key, self._on_notice)
        return self

    def __exit__(self, *error: object) -> None:
        for kind, key in self._topics:
            self._switchboard.unlisten(kind, key, self._on_notice)

    def also(self, *topics: Topic) -> None:
        self._topics += topics
        self.__enter__()

    def first(self, kind: type[N]) -> N | None:
        """The first notice of that class since the watch began."""
        return self._first.get(kind)

    def _on_notice(self, notice: Notice) -> None:
        self._first.setdefault(type(notice), notice)
        self.wake()

    def wake(self) -> None:
        self._is_woken = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, at_most: float | None = None, *, is_near: bool = False) -> None:
        """Until a notice comes, or until it is time to look again anyway.

        If it `is_near`, the notice is sure to come from this process.
        """
        for topic in () if is_near else self._topics:
            self._switchboard.reach(topic)
        if not self._is_woken and not self._switchboard.closed:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            self._switchboard.poll_soon(self.wake)
            limit = None if at_most is None else loop.call_later(at_most, self.wake)
            try:
                await self._waiter
            finally:
                self._switchboard.stop_polling(self.wake)
                if limit is not None:
                    limit.cancel()
        self._is_woken = False
        if self._switchboard.closed:
            raise StoreError("The client is closed.")
