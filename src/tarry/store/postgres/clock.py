"""The store's clock on PostgreSQL, which all machines share."""

import time

from tarry.model.clock import SECOND, Clock
from tarry.store.postgres.link import Connection

NOW = "(date_part('epoch', clock_timestamp()) * 1000000)::bigint"
STARTED_AT = "date_part('epoch', pg_postmaster_start_time())"


class ServerClock(Clock):
    """The server's time, carried forward from the last reading by this machine's steady clock."""

    def __init__(self) -> None:
        self._offset = time.time_ns() // 1000 - steady()
        self._read_at: int | None = None
        self.round_trip = 0
        self.server_started_at = 0.0  # another value means another server, or a restart

    def now(self) -> int:
        return time.monotonic_ns() // 1000 + self._offset

    def is_older_than(self, seconds: int) -> bool:
        return self._read_at is None or steady() - self._read_at > seconds * SECOND

    async def synchronise(self, connection: Connection) -> None:
        statement, asked = f"SELECT {NOW}, {STARTED_AT}", steady()
        ((server, started_at),) = await connection.fetch(statement)
        self.round_trip = steady() - asked
        self.note(asked, server, started_at)

    def note(self, asked: int, server: int, started_at: float) -> None:
        """A reading that has just come, and was asked for then by the steady clock."""
        self._read_at = answered = steady()
        self.server_started_at = started_at
        # The true offset lies between these two, so a slow answer moves a good estimate nowhere.
        self._offset = min(max(self._offset, server - answered), server - asked)


def steady() -> int:
    return time.monotonic_ns() // 1000
