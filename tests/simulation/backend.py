"""The real SQL and rules on one database in memory, behind a link that is slow and fails."""

import asyncio
import sqlite3
from functools import cache, partial

from tarry.errors import StoreError
from tarry.model.clock import SECOND, Clock
from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.failures import NoRoomError, UnavailableError
from tarry.store.rows import TABLES
from tarry.store.sqlite import statements as sqlite_statements
from tarry.store.tx import unlocked
from tarry.store.tx.operations import Look, Seen
from tarry.store.tx.transaction import Outcome
from tarry.store.waking.notices import from_lines, to_messages


@cache
def _shared_database():
    # One for all histories, as preparing the statements anew would cost a tenth of each.
    database = sqlite3.connect(":memory:", isolation_level=None, cached_statements=1024)
    database.executescript(";".join(sql.migration("sqlite", 0)))
    return database


def empty_database():
    database = _shared_database()
    for table in TABLES:
        database.execute(f"DELETE FROM {sql.table_name(table.table)}")
    return database


class FaultyBackend:
    name = location = "simulated"
    format = FORMAT
    outbox = None
    _is_usual = True

    def __init__(self, node):
        self._node = node
        self._cluster = node.cluster
        self.clock = Clock()
        self.doorbell = LossyDoorbell(node)
        self._cached = sqlite_statements.RowCache()
        self.is_distant = node.cluster.is_distant

    def another(self):
        spare = FaultyBackend(self._node)
        spare._is_usual = False
        return spare

    async def open(self, *, create):
        return []

    async def close(self):
        pass

    def transact(self, work, done):
        self._cluster.ledger.submitted(self._node, work.requests)
        run_rules = work.run_rules

        def keep_latest(*arguments):  # the ledger must know of a commit whose answer is lost
            work.latest = run_rules(*arguments)
            return work.latest

        work.run_rules = keep_latest
        delay = self._cluster.latency()
        if self._is_usual and self._node.is_worker and self._cluster.strikes("silent link"):
            delay = 2 * self._node.client.supervisor.lease.seconds
            self._node.delayed_until = self._node.timeline.now + delay * SECOND
        if self.is_distant:
            self._try_unlocked(work, unlocked.attempts(work), None, done, delay)
        else:
            self._node.call_later(delay, self._commit, partial(self._apply, work), done)

    def _try_unlocked(self, work, attempts, answer, done, delay=None):
        """Each look and each checked write is a round trip of its own, as on PostgreSQL."""
        cluster = self._cluster

        def carry_out():
            if isinstance(asked, Look):
                return cluster.versions.look(asked, self.clock.now)
            version = cluster.versions.write(asked, self.clock.now())
            cluster.ledger.faults["failed check"] += version is None
            if version is not None:
                cluster.last_writer = None
                self._note_commit(work, work.latest)
            return version

        def go_on(answer):
            if isinstance(answer, StoreError):
                return done(answer)
            self._try_unlocked(work, attempts, answer, done)

        delay = cluster.latency() if delay is None else delay
        try:
            asked = attempts.send(answer)
        except StopIteration as finished:
            if finished.value is None:
                return self._node.call_later(delay, self._commit, partial(self._apply, work), done)
            if isinstance(finished.value, Outcome) and isinstance(answer, Seen | None):
                self._note_commit(work, finished.value)  # it only read
            return self._node.call_soon(done, finished.value)
        self._node.call_later(delay, self._commit, carry_out, go_on)

    def _note_commit(self, work, outcome):
        self._cluster.ledger.committed(self._node, work, outcome)
        if outcome.tx.logged:
            self._cluster.after_progress(self._node)

    def _commit(self, apply, done):
        cluster, node = self._cluster, self._node
        if node.is_cut_off or cluster.strikes("failed commit", node):
            answer = UnavailableError("The commit failed.")
        elif cluster.strikes("refused commit", node):
            answer = NoRoomError("The disk is full.")
        else:
            try:
                answer = apply()
            except sqlite3.Error as error:
                cluster.ledger.violation("no internal error", f"the database refused: {error}")
                answer = StoreError(str(error))
            if cluster.strikes("lost answer", node):
                answer = UnavailableError("The answer was lost.")
        node.call_later(cluster.latency(), done, answer)

    def _apply(self, work):
        cluster = self._cluster
        # All processes share one connection, so SQLite cannot tell when another has committed.
        if cluster.last_writer is not self:
            self._cached.forget()
        cluster.last_writer = self
        outcome = sqlite_statements.transact(cluster.database, work, self.clock.now, self._cached)
        cluster.versions.note(outcome.writes)
        self._note_commit(work, outcome)
        return outcome

    async def read(self, query, each):
        cluster, node = self._cluster, self._node
        failed = node.is_cut_off or cluster.strikes("failed read", node)
        rows = [sqlite_statements.read(cluster.database, query, one) for one in each]
        await asyncio.sleep(cluster.latency())  # so the rows may be stale when they come
        if failed:
            raise UnavailableError("The read failed.")
        return rows


class LossyDoorbell:
    poll_seconds = 1.0
    presence = tunings = 0
    _is_open = False

    def __init__(self, node):
        self._node = node
        self._cluster = node.cluster

    def hear(self, topic, since):
        self._node.topics.add(topic)
        if self._cluster.is_distant and topic[0].sent_fields == 1:
            self._node.call_later(self._cluster.latency(), self._node.hear, [topic[0](topic[1])])

    def stop_hearing(self, topic):
        self._node.topics.discard(topic)

    async def open(self, own_id, heard):
        self._node.id, self._node.heard = own_id, heard
        self._is_open = True

    def send(self, notices):
        cluster, (text,) = self._cluster, to_messages(notices, 2**30)
        for other in cluster.nodes:
            if other is not self._node and other.heard and not cluster.strikes("lost doorbell"):
                other.call_later(
                    cluster.latency(), other.hear, from_lines(text.decode().splitlines())
                )

    async def absent(self, others):
        return {*filter(self.is_gone, others)}

    def is_gone(self, other_id):
        cluster = self._cluster
        return cluster.sees_deaths and all(node.id != other_id for node in cluster.nodes)

    async def close(self):
        if self._is_open:
            self._node.heard = None
