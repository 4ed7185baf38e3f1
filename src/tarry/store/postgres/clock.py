"""The store's clock on PostgreSQL, which all machines share."""

import time

from tarry.model.clock import SECOND, Clock
from tarry.store.postgres.link import Connection


class ServerClock(Clock):
    """The server's time, carried forward from the last reading by this machine's steady clock."""

    def __init__(self) -> None:
        self._offset = time.time_ns() // 1000 - _steady()
        self._read_at: int | None = None
        self.server_started_at: object = None  # another value means another server, or a restart

    def now(self) -> int:
        return _steady() + self._offset

    @property
    def is_stale(self) -> bool:
        return self._read_at is None or _steady() - self._read_at > SECOND

    async def synchronise(self, connection: Connection) -> None:
        asked = _steady()
        ((server, self.server_started_at),) = await connection.fetch(
            "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint, "
            "pg_postmaster_start_time()"
        )
        self._read_at = answered = _steady()
        # The true offset lies between these two, so a slow answer moves a good estimate nowhere.
        self._offset = min(max(self._offset, server - answered), server - asked)


def _steady() -> int:
    return time.monotonic_ns() // 1000
