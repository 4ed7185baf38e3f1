"""The doorbell between machines: PostgreSQL's LISTEN and NOTIFY, on a connection of its own.

Notices are sent after their commit, not within it. NOTIFY takes a lock on the whole server until
its transaction ends, and holding that through each fsync would put all workers in single file.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from contextvars import Context
from functools import partial

from tarry.errors import StoreError
from tarry.store.postgres.channels import Channels, channel_of
from tarry.store.postgres.link import Connection, Link
from tarry.store.postgres.presence import Presences
from tarry.store.waking.notices import Notice, Topic, from_lines, to_messages

_PAYLOAD_BYTES = 7900
_CHECK_SECONDS = 1.0
_RECONNECT_SECONDS = 0.25  # a worker with no session soon counts as dead
_POOLED_POLL_SECONDS = 0.2
_NOTIFY = "SELECT count(pg_notify(c, t)) FROM unnest($1::text[], $2::text[]) AS v (c, t)"


class NotifyDoorbell:
    def __init__(self, link: Link) -> None:
        self.poll_seconds = 1.0
        self.presence = 0
        self._link = link
        self._presences = Presences()
        self._channels, self._tidied_at = Channels(), 0.0
        self._listening: Connection | None = None
        self._unsent: list[Notice] = []
        self._received: list[str] = []
        self._wake = asyncio.Event()
        self._closing = False
        self._task: asyncio.Task[None] | None = None

    async def open(self, own_id: str, on_notice: Callable[[Notice], None]) -> None:
        self._own_id, self._on_notice = own_id, on_notice
        await self._link.use(self._listen_and_send)
        self._task = asyncio.create_task(self._serve(), context=Context())

    @property
    def tunings(self) -> int:
        return self._channels.tunings

    def hear(self, topic: Topic, since: int) -> None:
        if not self._channels.want(topic, since):
            self._make_up(topic)
        if self._channels.unheard and not self._link.pooled:
            self._wake.set()

    def stop_hearing(self, topic: Topic) -> None:
        self._channels.no_longer_want(topic)

    def _make_up(self, topic: Topic) -> None:
        kind, key = topic
        if kind.sent_fields == 1:  # the polls make up for any other
            asyncio.get_running_loop().call_soon(self._on_notice, kind(key))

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
            connection.on_notification = self._receive
            connection.add_termination_listener(lambda _: self._wake.set())
            self._listening, self.presence = connection, self._link.presence
            self._presences.note(connection)
            self._channels.are_all_lost()
        if self._unsent:
            await self._send(connection)
        if not self._link.pooled:
            await self._tune(connection)

    async def _send(self, connection: Connection) -> None:
        by_channel = defaultdict(list)
        for notice in self._unsent:
            by_channel[channel_of(type(notice), notice.key)].append(notice)
        self._unsent, channels, texts = [], [], []
        for channel, notices in by_channel.items():
            for message in to_messages(notices, _PAYLOAD_BYTES):
                channels.append(channel)
                texts.append(self._own_id + message.decode())
        await connection.execute(_NOTIFY, channels, texts)

    async def _tune(self, connection: Connection) -> None:
        new, idle, now = [*self._channels.unheard], [], asyncio.get_running_loop().time()
        if now >= self._tidied_at + _CHECK_SECONDS / 2:
            idle, self._tidied_at = self._channels.drop_idle(), now
        if new or idle:
            commands = [*map("UNLISTEN {};".format, idle), *map("LISTEN {};".format, new)]
            await connection.execute("".join(commands))
            for topic in self._channels.are_heard(new):
                self._make_up(topic)

    def _receive(self, text: str) -> None:
        if not text.startswith(self._own_id):
            if not self._received:
                asyncio.get_running_loop().call_soon(self._pass_on)
            self._received += text[len(self._own_id) :].splitlines()

    def _pass_on(self) -> None:
        lines, self._received = self._received, []
        for notice in from_lines(lines):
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
