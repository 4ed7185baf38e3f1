"""Which workers still have a session on the server. Each session holds its process's own lock."""

import math
import time
from collections.abc import Container, Mapping

from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.postgres.link import Connection

_GONE_AFTER_SECONDS = 1.0  # in which a live worker has connected again
_PRESENT = """
    SELECT key FROM pg_locks, LATERAL (SELECT classid::bigint << 32 | objid::bigint AS key) AS k
    WHERE locktype = 'advisory' AND objsubid = 1 AND key = ANY($1::bigint[])
"""


class Presences:
    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._trusted_from = -math.inf
        self._absent_since: dict[str, float] = {}
        self.gone: Container[str] = ()

    def note(self, connection: Connection) -> None:
        """Whatever ended this process's session may have ended the others' too."""
        if self._connection not in (None, connection):
            self._trusted_from = time.monotonic() + PATIENCE_SECONDS
        self._connection = connection

    async def absent(self, connection: Connection, others: Mapping[str, int]) -> Container[str]:
        self.note(connection)
        earlier, self._absent_since, self.gone = self._absent_since, {}, ()
        if (asked := time.monotonic()) < self._trusted_from:
            return ()
        present = {key for (key,) in await connection.fetch(_PRESENT, [*others.values()])}
        now = time.monotonic()
        absent = {name: earlier.get(name, now) for name in others if others[name] not in present}
        self._absent_since = absent
        self.gone = {name for name in absent if asked >= absent[name] + _GONE_AFTER_SECONDS}
        return absent
