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

    async def write(
        self, connection: Connection, statement: str, arguments: Sequence[Any], size: int
    ) -> None:
        began, seconds = time.monotonic(), None
        try:
            if size > bounds.LIGHT_BATCH_BYTES or self._rate < _USUAL_RATE:
                seconds = PATIENCE_SECONDS + size / self._rate
                await connection.execute(
                    f"SET LOCAL idle_in_transaction_session_timeout = {round(1000 * seconds)}"
                )
                seconds += PATIENCE_SECONDS
            await connection.execute(statement, *arguments, timeout=seconds)
        except Exception:
            if size > _LEAST_RATE and time.monotonic() > began + PATIENCE_SECONDS:
                self._rate = max(self._rate // 8, _LEAST_RATE)
            raise
        if size > bounds.LIGHT_BATCH_BYTES and time.monotonic() < began + size / _USUAL_RATE:
            self._rate = _USUAL_RATE
