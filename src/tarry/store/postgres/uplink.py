"""Time for a large write to reach the server, which counts the session as idle meanwhile."""

import time
from collections.abc import Sequence
from typing import Any

from tarry.model import bounds
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.postgres.link import Connection

# In bytes a second. A worker that vanishes in mid-write keeps its locks for all of the time
# allowed, so a slow link is assumed only once it has been met.
_USUAL_RATE = 2**18
_LEAST_RATE = 2**12


class Uplink:
    def __init__(self) -> None:
        self._rate = _USUAL_RATE

    def seconds_for(self, size: int) -> float:
        is_slow = size > bounds.LIGHT_BATCH_BYTES or self._rate < _USUAL_RATE
        return size / self._rate if is_slow else 0

    async def write(
        self, connection: Connection, statement: str, arguments: Sequence[Any], size: int
    ) -> list[Any]:
        began, seconds = time.monotonic(), self.seconds_for(size)
        try:
            if seconds and connection.is_in_transaction():
                idle = round(1000 * (PATIENCE_SECONDS + seconds))
                await connection.execute(f"SET LOCAL idle_in_transaction_session_timeout = {idle}")
            limit = 2 * PATIENCE_SECONDS + seconds if seconds else None
            rows = await connection.fetch(statement, *arguments, timeout=limit)
        except Exception:
            if size > _LEAST_RATE and time.monotonic() > began + PATIENCE_SECONDS:
                self._rate = max(self._rate // 8, _LEAST_RATE)
            raise
        if size > bounds.LIGHT_BATCH_BYTES and time.monotonic() < began + size / _USUAL_RATE:
            self._rate = _USUAL_RATE
        return rows
