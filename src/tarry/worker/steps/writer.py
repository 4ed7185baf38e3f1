"""What one attempt writes to one stream, on its way to the store in order."""

import asyncio
from collections import deque
from itertools import starmap
from typing import Any, NamedTuple

from tarry.errors import EntityConflictError
from tarry.model import bounds, ids
from tarry.runtime.current import Stream
from tarry.store import reading
from tarry.store.failures import UnavailableError
from tarry.store.rows import ChunkRow, Row, Values
from tarry.store.rules.streams import SaveCheckpoint, WriteStream
from tarry.store.store import Store

_PAST_ALL_CHUNKS = 2**62


class Mark(NamedTuple):
    """How far a step has come in a stream."""

    chunks: int = 0
    is_closed: bool = False


class Author:
    """An attempt's way to the store. An outage there costs the step no retry."""

    def __init__(self, store: Store, run_id: str, step_id: str, name: str) -> None:
        self.store, self.run_id, self.step_id = store, run_id, step_id
        self.worker = name
        self._unanswered: list[WriteStream | SaveCheckpoint] = []

    def disown(self) -> None:
        self.worker = ""
        for request in self._unanswered:  # they may yet be repeated
            request.worker = ""

    async def call(self, request: WriteStream | SaveCheckpoint) -> None:
        self._unanswered.append(request)
        try:
            while True:
                try:
                    return await self.store.call(request)
                except UnavailableError:
                    request.repeated = True
        finally:
            self._unanswered.remove(request)

    async def read(self, query: str, of: type[Row] = Row, **parameters: Any) -> list[Values]:
        while True:
            try:
                found = await self.store.read(query, step_id=self.step_id, **parameters)
                return await self.store.decrypted(of, found)
            except UnavailableError:
                continue


class Earlier:
    """What earlier attempts have left in the stream, and this one has yet to write again."""

    def __init__(self, author: Author, stream: Stream, skip: int, *, has_close: bool) -> None:
        self._author, self._stream, self._skip = author, stream, skip
        self.has_close = has_close
        self._page: deque[Values] = deque()
        self._first, self._count = 0, 4

    async def next(self) -> tuple[int, bytes | None]:
        """The place and the value of the next chunk."""
        if not self._page and self._first < _PAST_ALL_CHUNKS:
            run_id, name = self._stream
            where = {"first": self._first, "skip": self._skip, "limit": self._count}
            rows = await self._author.read(
                "chunks_of_step", ChunkRow, run_id=run_id, name=name, **where
            )
            self._page += [(each.seq, each.value) for each in starmap(ChunkRow, rows)]
            is_full = len(self._page) == self._count
            self._first, self._skip = self._page[-1][0] + 1 if is_full else _PAST_ALL_CHUNKS, 0
            self._count = reading.next_chunk_count(self._count, [each for _, each in self._page])
        return self._page[0] if self._page else (_PAST_ALL_CHUNKS, None)

    async def past_the_same(self, values: list[bytes]) -> list[bytes]:
        for place, value in enumerate(values):
            if (await self.next())[1] != value:
                return values[place:]
            self._page.popleft()
        return []


class Writer:
    def __init__(
        self, author: Author, stream: Stream, mark: Mark, earlier: Earlier | None = None
    ) -> None:
        self._author, self._stream, self._earlier = author, stream, earlier
        self._chunks, self._closed = mark
        self._values: list[bytes] = []
        self._size = 0
        self._closing = self._ending = False
        self._sending: asyncio.Task[None] | None = None

    @property
    def mark(self) -> Mark:
        return Mark(self._chunks, self._closed)

    async def write(self, value: bytes) -> None:
        if self._closed:
            raise EntityConflictError(f"The stream {self._stream[1]!r} is closed.")
        self._values.append(value)
        self._chunks += 1
        self._size += len(value)
        sending = self._send_soon()
        if (
            sending.done()
            or len(self._values) >= bounds.STREAM_BUFFER_CHUNKS
            or self._size >= bounds.STREAM_BUFFER_BYTES
        ):
            await self.drain()

    async def close(self) -> None:
        if not self._closed:
            self._closing = self._closed = True
            self._send_soon()
        await self.drain()

    def end(self) -> None:
        """What this attempt has not written again is to be withdrawn."""
        if self._earlier is not None:
            self._ending = True
            self._send_soon()

    async def drain(self) -> None:
        if (sending := self._sending) is not None:
            await asyncio.wait([sending])  # not shield(), which logs the error if this is cancelled
            sending.result()

    def _send_soon(self) -> asyncio.Task[None]:
        if self._sending is None:  # after a failure it stays, so that nothing overtakes the gap
            self._sending = asyncio.create_task(self._send())
            # A step that is cut off never asks how it went.
            self._sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._sending

    async def _send(self) -> None:
        while self._values or self._closing or self._ending:
            values, close, is_last = self._values, self._closing, self._closing or self._ending
            self._values, self._size, self._closing, self._ending = [], 0, False, False
            withdraw_from = None
            if (earlier := self._earlier) is not None:
                values = await earlier.past_the_same(values)
                if not (values or is_last):
                    continue
                self._earlier = None
                withdraw_from, left = await earlier.next()
                if not values and left is None and close == earlier.has_close:
                    continue
            if values or close or withdraw_from is not None:
                await self._author.call(self._request(values, withdraw_from, close=close))
        self._sending = None

    def _request(self, values: list[bytes], first: int | None, *, close: bool) -> WriteStream:
        author, (run_id, name) = self._author, self._stream
        return WriteStream(
            run_id=run_id,
            name=name,
            write_id=ids.new_id(author.store.clock.now()),
            values=values,
            close=close,
            withdraw_from=first,
            step_id=author.step_id,
            step_run_id=author.run_id,
            worker=author.worker,
        )
