"""A worker's warnings about its store. They come once in a while, and not once for every run."""

import math

from tarry import logs
from tarry.store.store import Store
from tarry.store.waking.notices import StoreInDoubt

_SECONDS_BETWEEN_WARNINGS = 5


class StoreTrouble:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._warned_at: dict[str, float] = {}
        self.failed_at = -math.inf  # on the loop's clock

    def store_failed(self, error: Exception) -> None:
        self.failed_at = self._store.loop.time()
        self._warn("store_error", error=str(error), action="retrying")

    def store_went_back(self) -> None:
        cause = "it lacks commits that this worker made, as after a failover or a restore"
        self._warn("store_went_back", cause=cause, action="replaying from what is there")
        self._store.switchboard.notify(StoreInDoubt())

    def _warn(self, event: str, **fields: str) -> None:
        now = self._store.loop.time()
        if now > self._warned_at.get(event, -math.inf) + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[event] = now
            logs.warn(event, **fields)
