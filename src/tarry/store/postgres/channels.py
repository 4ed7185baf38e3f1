"""Which channel a notice goes on, and which channels a process listens to. No I/O."""

from collections import defaultdict
from zlib import crc32

from tarry.store.waking.notices import EVERYONE, RunAlert, Topic

# The server walks a session's channels for each notification, so they are kept few.
_SHARED = [f"tarry_{number}" for number in range(256)]


def channel_of(kind: type, key: str) -> str:
    if key == EVERYONE:
        return "tarry_workers"
    if kind is RunAlert:
        return f"tarry_worker_{crc32(key.encode())}"
    return _SHARED[crc32(key.encode(errors="replace")) % len(_SHARED)]


class Channels:
    """The server wakes every session that listens to anything, so an idle one listens to none."""

    def __init__(self) -> None:
        self.tunings = 0
        self.unheard: set[str] = set()  # wanted, and not yet listened to
        self._topics: dict[str, set[Topic]] = defaultdict(set)
        self._heard_since: dict[str, int] = {}
        self._used: set[str] = set()  # since the last look for idle ones

    def want(self, topic: Topic, since: int) -> bool:
        """False if its channel has come to be heard only since then."""
        self._topics[channel := channel_of(*topic)].add(topic)
        self._used.add(channel)
        if channel not in self._heard_since:
            self.unheard.add(channel)
        return self._heard_since.get(channel, since) <= since

    def no_longer_want(self, topic: Topic) -> None:
        topics = self._topics[channel := channel_of(*topic)]
        topics.discard(topic)
        if not topics:
            del self._topics[channel]

    def are_heard(self, channels: list[str]) -> list[Topic]:
        """Gives the topics whose notices may have been missed until now."""
        self.tunings += 1
        self.unheard.difference_update(channels)
        self._heard_since.update(dict.fromkeys(channels, self.tunings))
        return [topic for channel in channels for topic in self._topics.get(channel, ())]

    def drop_idle(self) -> list[str]:
        idle = [*(self._heard_since.keys() - self._topics.keys() - self._used)]
        for channel in idle:
            del self._heard_since[channel]
        self._used.clear()
        return idle

    def are_all_lost(self) -> None:
        self._heard_since.clear()
        self.unheard = {*self._topics}
