"""The doorbell between machines: PostgreSQL's LISTEN and NOTIFY, on a connection of its own.

Notices are sent after their commit, not within it. NOTIFY takes a lock on the whole server until
its transaction ends, and holding that through each fsync would put all workers in single file.
"""

import asyncio
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from contextvars import Context
from functools import partial

from tarry.errors import StoreError
from tarry.store.postgres.link import Connection, Link
from tarry.store.postgres.presence import Presences
from tarry.store.waking.notices import Notice, from_lines, to_messages

_PAYLOAD_BYTES = 7900
_CHECK_SECONDS = 2.0
_RECONNECT_SECONDS = 0.25  # a worker with no session soon counts as dead
_POOLED_POLL_SECONDS = 0.2


class NotifyDoorbell:
    def __init__(self, link: Link) -> None:
        self.poll_seconds = 1.0
        self.presence = 0
        self._link = link
        self._presences = Presences()
        self._listening: Connection | None = None
        self._unsent: list[Notice] = []
        self._wake = asyncio.Event()
        self._closing = False
        self._task: asyncio.Task[None] | None = None

    async def open(self, own_id: str, on_notice: Callable[[Notice], None]) -> None:
        self._own_id, self._on_notice = own_id, on_notice
        await self._link.use(self._listen_and_send)
        self._task = asyncio.create_task(self._serve(), context=Context())

    def send(self, notices: list[Notice]) -> None:
        self._unsent += notices
        self._wake.set()

    async def _serve(self) -> None:
        loop, pause = asyncio.get_running_loop(), _CHECK_SECONDS
        while not self._closing or self._unsent:
            if not self._unsent:
                check = loop.call_later(pause, self._wake.set)
                await self._wake.wait()
                check.cancel()
                self._wake.clear()
            try:
                await self._link.use(self._listen_and_send)
                pause = _CHECK_SECONDS
            except StoreError:
                pause = _RECONNECT_SECONDS
                self._unsent.clear()  # the polls make up for them

    async def _listen_and_send(self, connection: Connection) -> None:
        if self._link.pooled:  # LISTEN is session state, which a pooler does not keep
            self.poll_seconds, self.presence = _POOLED_POLL_SECONDS, 0
        elif self._listening is not connection:
            await connection.add_listener("tarry", self._receive)
            connection.add_termination_listener(lambda _: self._wake.set())
            self._listening, self.presence = connection, self._link.presence
            self._presences.note(connection)
        if self._unsent:
            notices, self._unsent = self._unsent, []
            # Notices carry ids and hashes, never users' text.
            texts = [message.decode() for message in to_messages(notices, _PAYLOAD_BYTES)]
            await connection.execute("".join(f"NOTIFY tarry, '{self._own_id}{t}';" for t in texts))

    def _receive(self, connection: object, pid: int, channel: str, payload: object) -> None:
        text = str(payload)
        if not text.startswith(self._own_id):
            for notice in from_lines(text[len(self._own_id) :].splitlines()):
                self._on_notice(notice)

    async def absent(self, others: Mapping[str, int]) -> Container[str]:
        """Behind a pooler, a process has no session of its own, to show or to judge by."""
        watched = {name: presence for name, presence in others.items() if presence}
        if self._link.pooled or not watched:
            return ()
        return await self._link.use(partial(self._presences.absent, others=watched))

    def is_gone(self, other_id: str) -> bool:
        return other_id in self._presences.gone

    async def close(self) -> None:
        if self._task is not None:
            self._closing = True
            self._wake.set()
            await asyncio.wait([self._task], timeout=1)
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task
        await self._link.close()
