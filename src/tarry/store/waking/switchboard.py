"""Routes the doorbell's rings, from this process or another, to whoever listens."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

from tarry.errors import StoreError
from tarry.store.backend import Doorbell

Listener = Callable[[str, Any], None]
_POLLS_A_SECOND = 200  # by all who wait, together


class Switchboard:
    def __init__(self, doorbell: Doorbell) -> None:
        self._doorbell = doorbell
        self._listeners: dict[str, dict[Listener, None]] = {}
        self._polled: dict[Watch, None] = {}
        self._poll: asyncio.TimerHandle | None = None
        self.closed = False

    @property
    def poll_seconds(self) -> float:
        return max(self._doorbell.poll_seconds, len(self._listeners) / _POLLS_A_SECOND)

    def listen(self, channel: str, listener: Listener) -> None:
        self._listeners.setdefault(channel, {})[listener] = None

    def unlisten(self, channel: str, listener: Listener) -> None:
        listeners = self._listeners.get(channel, {})
        listeners.pop(listener, None)
        if not listeners:
            self._listeners.pop(channel, None)

    def notify(self, channel: str, detail: str, value: Any = None) -> None:
        if channel in self._listeners:
            for listener in list(self._listeners[channel]):
                listener(detail, value)

    def watch(self, *channels: str) -> "Watch":
        return Watch(self, channels)

    def poll_soon(self, watch: "Watch") -> None:
        """One timer serves all who wait, as most are rung long before it fires."""
        self._polled[watch] = None
        if self._poll is None:
            self._poll = asyncio.get_running_loop().call_later(self.poll_seconds, self._poll_all)

    def stop_polling(self, watch: "Watch") -> None:
        self._polled.pop(watch, None)

    def _poll_all(self) -> None:
        watches, self._polled, self._poll = self._polled, {}, None
        for watch in watches:
            watch.hear()

    def close(self) -> None:
        self.closed = True
        if self._poll is not None:
            self._poll.cancel()
        for channel in list(self._listeners):
            self.notify(channel, "")


class Watch:
    """Enter it, look at the store, then wait: a ring in between is not missed."""

    def __init__(self, switchboard: Switchboard, channels: tuple[str, ...]) -> None:
        self._switchboard = switchboard
        self._channels = channels
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None
        self.value: Any = None  # of the last ring from this process that had one

    def __enter__(self) -> Self:
        for channel in self._channels:
            self._switchboard.listen(channel, self.hear)
        return self

    def __exit__(self, *error: object) -> None:
        for channel in self._channels:
            self._switchboard.unlisten(channel, self.hear)

    def also(self, *channels: str) -> None:
        self._channels += channels
        self.__enter__()

    def hear(self, detail: str = "", value: Any = None) -> None:
        self._rung = True
        if value is not None:
            self.value = value
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, at_most: float | None = None) -> None:
        """Until a ring, or until it is time to look again anyway."""
        if not self._rung:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            self._switchboard.poll_soon(self)
            limit = None if at_most is None else loop.call_later(at_most, self.hear)
            try:
                await self._waiter
            finally:
                self._switchboard.stop_polling(self)
                if limit is not None:
                    limit.cancel()
        self._rung = False
        if self._switchboard.closed:
            raise StoreError("The client is closed.")
