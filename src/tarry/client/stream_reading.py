"""Reading a run's stream as it grows, and as its steps withdraw chunks."""

import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tarry.client import connection
from tarry.client.connection import Client
from tarry.codec.typed import ANY, codec_for
from tarry.errors import RunNotFoundError, StreamRewoundError, TypeValidationError, UsageError
from tarry.model import ids, limits
from tarry.store import reading
from tarry.store.rows import ChunkRow
from tarry.store.store import Store
from tarry.store.waking.notices import RunLeft, StreamWritten

T = TypeVar("T")
_CURSOR = re.compile(r"(\w+)\.(?:(\d{1,18})\.(\d{1,18})|i(-?\d{1,18}))", re.ASCII)
_FRESH_SECONDS = 0.01  # after which a page in hand is checked again for withdrawals
_NO_WITHDRAWAL = 2**62


@dataclass(frozen=True)
class StreamInfo:
    tail_index: int  # -1 before anything is written
    done: bool


class _Place(NamedTuple):
    """A reader has had the chunks before `seq`, as they stood after that many withdrawals."""

    withdrawals: int
    seq: int


class _Page(NamedTuple):
    length: int
    standing: int
    done: bool
    withdrawals: int
    first_withdrawn: int  # since the place that was asked from
    chunks: list[tuple[int, bytes]]


async def _page(store: Store, run_id: str, name: str, place: _Place, count: int) -> _Page:
    where = {"seen": place.withdrawals, "first": place.seq, "limit": count}
    if not (rows := await store.read("stream_page", run_id=run_id, name=name, **where)):
        raise RunNotFoundError(run_id)
    ended_at, length, withdrawn, closed, withdrawals, first_withdrawn, _, _ = rows[0]
    chunks = [(run_id, name, *row[-2:]) for row in rows if row[-1] is not None]
    return _Page(
        length or 0,
        (length or 0) - (withdrawn or 0),
        bool(closed) or ended_at is not None,
        withdrawals or 0,
        _NO_WITHDRAWAL if first_withdrawn is None else first_withdrawn,
        [chunk[-2:] for chunk in await store.decrypted(ChunkRow, chunks)],
    )


async def _state(store: Store, run_id: str, name: str) -> _Page:
    return await _page(store, run_id, name, _Place(_NO_WITHDRAWAL, 0), 0)


async def info(client: Client, run_id: str, name: str) -> StreamInfo:
    state = await _state(client.store, run_id, name)
    return StreamInfo(state.standing - 1, state.done)


async def names(client: Client, run_id: str) -> list[str]:
    await reading.run(client.store, run_id)
    return [name for (name,) in await client.store.read("streams", run_id=run_id)]


class StreamReader(AsyncGenerator[T, None]):
    """A stream's chunks. It goes on where it was after an error, such as `StreamRewoundError`."""

    def __init__(
        self,
        run_id: str,
        name: str,
        decode: Callable[[bytes], T],
        start_index: int | None,
        cursor: str | None,
    ) -> None:
        self._run_id = limits.check_name("run id", run_id)
        self._name = limits.check_name("stream name", name)
        self._decode = decode
        if not (
            start_index is None or (isinstance(start_index, int) and abs(start_index) < 10**18)
        ):
            raise UsageError(f"start_index must be the place of a chunk, not {start_index!r:.40}.")
        self._tag = ids.short_hash(f"{run_id} {name}")[:6]
        # An index, until the reader has had a chunk.
        self._place: _Place | int = self._read(cursor) if cursor else start_index or 0
        self._client: Client | None = None
        self._chunks: deque[tuple[int, bytes]] = deque()
        self._withdrawals = 0  # as of those
        self._count = 4
        self._fresh_until, self._commits = 0.0, 0
        self._is_closed = False

    @property
    def cursor(self) -> str:
        """For another reader to go on from here."""
        place = self._place
        text = f"i{place}" if isinstance(place, int) else f"{place.withdrawals}.{place.seq}"
        return f"{self._tag}.{text}"

    def _read(self, cursor: str) -> _Place | int:
        found = _CURSOR.fullmatch(cursor.strip()) if isinstance(cursor, str) else None
        if found is None or found[1] != self._tag:
            raise UsageError(f"{cursor!r:.60} is not the cursor of a reader of this stream.")
        return int(found[4]) if found[4] else _Place(int(found[2]), int(found[3]))

    async def asend(self, value: None) -> T:
        if self._is_closed:
            raise StopAsyncIteration
        client = self._client = self._client or connection.current()
        store = client.store
        if self._chunks and (
            store.loop.time() > self._fresh_until or store.commits != self._commits
        ):
            await client.run(self._check_chunks(store))
        if not self._chunks:
            await client.run(client.waiting_for(self._run_id, self._wait_for_chunks(store)))
        if not self._chunks:
            raise StopAsyncIteration
        seq, data = self._chunks.popleft()
        self._place = _Place(self._withdrawals, seq + 1)
        return self._decode(data)

    def __anext__(self) -> Coroutine[Any, Any, T]:
        return self.asend(None)

    async def athrow(self, error: Any, value: Any = None, traceback: Any = None) -> T:
        self._is_closed = True
        self._chunks.clear()
        raise error

    async def whole(self) -> list[T]:
        """All that stands in the end, from here on."""
        began_at = self._place
        while True:
            chunks = []
            try:
                async for chunk in self:
                    chunks.append(chunk)
                return chunks
            except StreamRewoundError:
                if not chunks:
                    raise
                self._place = began_at

    async def _check_chunks(self, store: Store) -> None:
        self._note_fresh(store)
        if (await _state(store, self._run_id, self._name)).withdrawals != self._withdrawals:
            self._chunks.clear()

    def _note_fresh(self, store: Store) -> None:
        self._fresh_until, self._commits = store.loop.time() + _FRESH_SECONDS, store.commits

    async def _wait_for_chunks(self, store: Store) -> None:
        """None come once the stream has ended."""
        run_id, name = self._run_id, self._name
        with store.switchboard.watch((StreamWritten, run_id), (RunLeft, run_id)) as watch:
            while True:
                place = self._place
                start = await self._find(store, place) if isinstance(place, int) else place
                page = await _page(store, run_id, name, start, self._count)
                if isinstance(place, int):
                    if page.withdrawals != start.withdrawals:
                        continue
                elif page.first_withdrawn < start.seq:
                    await self._rewind(store, _Place(page.withdrawals, page.first_withdrawn))
                    continue
                if page.chunks or page.done:
                    break
                await watch.wait()
        self._chunks, self._withdrawals = deque(page.chunks), page.withdrawals
        self._count = reading.next_chunk_count(self._count, [each for _, each in page.chunks])
        self._note_fresh(store)

    async def _find(self, store: Store, index: int) -> _Place:
        state = await _state(store, self._run_id, self._name)
        if index < 0:
            index = self._place = max(0, state.standing + index)
        seq = state.length + index - state.standing
        if index < state.standing < state.length:
            where = {"run_id": self._run_id, "name": self._name, "skip": index}
            seq = next((seq for (seq,) in await store.read("chunk_at", **where)), 0)
        return _Place(state.withdrawals, seq)

    async def _rewind(self, store: Store, to: _Place) -> None:
        """Raises, unless more was withdrawn while it counted."""
        where = {"run_id": self._run_id, "name": self._name, "seq": to.seq}
        ((keep,),) = await store.read("chunks_before", **where)
        if (await _state(store, self._run_id, self._name)).withdrawals == to.withdrawals:
            self._place = to
            raise StreamRewoundError(keep)


def read_stream(
    run_id: str,
    name: str,
    *,
    type: Any = None,
    start_index: int | None = None,
    cursor: str | None = None,
) -> StreamReader[Any]:
    """From a `cursor`, or else from `start_index`, which counts from the end if it is negative."""
    decode = partial(codec_for(type).decode, what="chunk")
    return StreamReader(run_id, name, decode, start_index, cursor)


def only_bytes(data: bytes) -> bytes:
    if not isinstance(chunk := ANY.decode(data, "chunk"), bytes):
        raise TypeValidationError(f"A chunk is {type(chunk).__name__}, not bytes.")
    return chunk
