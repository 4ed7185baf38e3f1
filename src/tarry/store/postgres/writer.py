"""One lane's connection to PostgreSQL, and how it commits: checked, or failing that under locks."""

import time

import asyncpg

from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.failures import NoRoomError, RefusedError
from tarry.store.postgres import checked, sessions, statements
from tarry.store.postgres.clock import ServerClock
from tarry.store.postgres.link import Connection, Link
from tarry.store.postgres.uplink import Uplink
from tarry.store.tx import unlocked
from tarry.store.tx.operations import Look
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.tx.unlocked import Heavy
from tarry.store.waking.notices import StoreInDoubt

_LOCK_RACES = (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError)
_LOST_RACES = (asyncpg.UniqueViolationError, asyncpg.TransactionRollbackError)
_MOST_RACES = 16
_SECONDS_OF_DRIFT = 10  # a checked write itself shows a clock that has jumped


class Writer:
    def __init__(self, link: Link, clock: ServerClock) -> None:
        self.link, self._clock = link, clock
        self._uplink = Uplink()
        self._configured: Connection | None = None
        self._last_server: object = None

    def note_server(self, connection: Connection) -> bool:
        """Whether it may be another than before."""
        earlier, self._last_server = self._last_server, (connection, self._clock.server_started_at)
        return earlier not in (None, self._last_server)

    async def commit(
        self, work: Transaction, connection: Connection
    ) -> Outcome | Heavy | RefusedError:
        started_at = self._clock.server_started_at
        if self._configured is not connection:
            await sessions.configure(connection, pooled=self.link.pooled)
            await self._clock.synchronise(connection)
            if self._configured is not None:  # versions that a server has lost are used again
                work.own.forget_all()
            self._configured = connection
        elif self._clock.is_older_than(_SECONDS_OF_DRIFT):
            await self._clock.synchronise(connection)
        if self._clock.server_started_at != started_at:
            work.own.forget_all()
        outcome: Outcome | Heavy | RefusedError
        try:
            outcome = await self._checked(work, connection) or await self._locked(work, connection)
        except asyncpg.PostgresError as error:
            if not statements.is_refusal(error):
                raise
            is_full = isinstance(error, asyncpg.InsufficientResourcesError)
            outcome = (NoRoomError if is_full else RefusedError)(self.link.describe(error))
        if self._clock.server_started_at != started_at:
            work.own.forget_all()
        if isinstance(outcome, Outcome) and self.note_server(connection):
            outcome.tx.notify(StoreInDoubt())
        return outcome

    async def _checked(self, work: Transaction, connection: Connection) -> Outcome | Heavy | None:
        attempts = unlocked.attempts(work)
        answer: object = None
        try:
            while True:
                if isinstance(asked := attempts.send(answer), Look):
                    answer = await checked.look(connection, asked, work.now)
                    continue
                try:
                    answer = await checked.write(
                        connection, asked, self._clock, self._uplink, pooled=self.link.pooled
                    )
                except _LOST_RACES:
                    answer = None
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    async def _locked(self, work: Transaction, connection: Connection) -> Outcome:
        give_up_at, lost_races = time.monotonic() + PATIENCE_SECONDS, 0
        while True:
            await connection.execute(sessions.BEGIN_POOLED if self.link.pooled else sessions.BEGIN)
            try:
                if self._clock.is_older_than(1):
                    await self._clock.synchronise(connection)
                outcome = await statements.transact(connection, work, self._uplink)
                await connection.execute("COMMIT")
            except _LOCK_RACES:
                if time.monotonic() > give_up_at:
                    raise
                await connection.execute("ROLLBACK")
            except asyncpg.PostgresError as error:
                if not statements.is_refusal(error):
                    raise
                await connection.execute("ROLLBACK")
                # Another writer may have just made the same new row, which is then there to load.
                lost_races += 1
                if not isinstance(error, asyncpg.UniqueViolationError) or lost_races > _MOST_RACES:
                    raise
            else:
                for table, rows in outcome.tx.rows.items():
                    work.own.forget(table, rows)
                return outcome
