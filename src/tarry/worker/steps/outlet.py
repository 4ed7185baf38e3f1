"""What an attempt gives out while it runs: heartbeats, checkpoints and chunks."""

import asyncio
from contextlib import suppress

from msgspec import msgpack

from tarry.errors import EntityConflictError
from tarry.runtime.current import Stream, StreamVerb, step_scope
from tarry.runtime.retries import Judgement
from tarry.store.rows import CheckpointRow
from tarry.store.rules.streams import SaveCheckpoint
from tarry.store.store import Store
from tarry.worker.steps.writer import Author, Earlier, Mark, Writer

_Marks = list[tuple[Stream, Mark]]
_SAVE_AFTER_SECONDS = 0.5


class Outlet:
    # Most attempts give out nothing, so it begins with no state of its own.
    beats = 0
    is_stopped = False  # the attempt is cancelled, timed out or disowned
    is_used = False
    judged: tuple[BaseException, Judgement | None] | None = None  # by a child process
    _is_shut = False
    _author: Author | None = None
    _latest: tuple[bytes, _Marks] | None = None
    _saved: tuple[bytes, _Marks] | None = None
    _is_save_due = False
    _timer: asyncio.TimerHandle | None = None
    _saving: asyncio.Task[None] | None = None

    def __init__(self, store: Store, run_id: str, step_id: str, name: str) -> None:
        self._store, self._run_id, self._step_id, self._name = store, run_id, step_id, name
        self._writers: dict[Stream, Writer] = {}

    @property
    def author(self) -> Author:
        if self._author is None:
            self._author = Author(self._store, self._run_id, self._step_id, self._name)
        return self._author

    # From the step, in any thread.

    def beat(self, checkpoint: bytes | None) -> None:
        if self.is_stopped:
            raise asyncio.CancelledError("The attempt was cancelled, timed out or disowned.")
        self.beats += 1
        if checkpoint is not None:
            marks = [(stream, each.mark) for stream, each in [*self._writers.items()]]
            self._latest = checkpoint, marks
            if not self._is_save_due:
                self._is_save_due = self.is_used = True
                with suppress(RuntimeError):  # the thread has outlived its worker
                    self._store.loop.call_soon_threadsafe(self._save_later)

    async def send(self, stream: Stream, verb: StreamVerb, chunk: bytes = b"") -> None:
        if asyncio.get_running_loop() is not self._store.loop:
            # A plain `def` step has a loop of its own, which ends before the sending does.
            scope = step_scope.get()
            assert scope is not None
            with scope.lend_thread():
                there = asyncio.run_coroutine_threadsafe(
                    self.send(stream, verb, chunk), self._store.loop
                )
                return await asyncio.wrap_future(there)
        if self._is_shut:
            raise EntityConflictError("This attempt is over, and may write no more.")
        if (writer := self._writers.get(stream)) is None:
            writer = self._writers[stream] = Writer(self.author, stream, Mark())
            self.is_used = True
        if verb == "write":
            return await writer.write(chunk)
        await (writer.close() if verb == "close" else writer.drain())

    # From the attempt.

    async def recall(self) -> bytes | None:
        """Takes up what earlier attempts have left, and gives their last checkpoint."""
        author, checkpoint, marks = self.author, None, {}
        for *_, packed, value in await author.read(
            "checkpoint", CheckpointRow, run_id=self._run_id
        ):
            checkpoint, marks = value, dict(msgpack.decode(packed, type=_Marks))
        found = sorted(await author.read("streams_of_step"))
        for stream, has_close in {
            (run_id, name): bool(shut) for run_id, name, shut in found
        }.items():
            mark = marks.get(stream, Mark())
            earlier = Earlier(author, stream, mark.chunks, has_close=has_close)
            self._writers[stream] = Writer(
                author, stream, mark, None if mark.is_closed else earlier
            )
            self.is_used = True
        return checkpoint

    def judgement_of(self, error: BaseException) -> Judgement | None:
        return self.judged[1] if self.judged and self.judged[0] is error else None

    def disown(self) -> None:
        self.is_stopped = True
        self.author.disown()

    def shut(self) -> None:
        """A thread of the attempt may go on, and must not write beside the next one."""
        self.is_stopped = self._is_shut = True

    async def settle(self, *, was_stopped: bool) -> None:
        """Stores all that the attempt has given out. One that was cut short withdraws nothing."""
        if self._timer is not None:
            self._timer.cancel()
        if not (was_stopped and self._is_shut):
            for writer in self._writers.values():
                writer.end()
        if self._is_shut and self._latest is not None:
            await asyncio.wait([self._save_now()])
        await self._drain()

    async def _drain(self) -> None:
        for writer in [*self._writers.values()]:
            await writer.drain()

    def _save_later(self) -> None:
        if not self._is_shut:
            self._timer = self._store.loop.call_later(_SAVE_AFTER_SECONDS, self._save_now)

    def _save_now(self) -> asyncio.Task[None]:
        self._saving = self._store.loop.create_task(self._save(self._saving))
        self._saving.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._saving

    async def _save(self, previous: asyncio.Task[None] | None) -> None:
        if previous is not None:
            await asyncio.wait([previous])
        self._is_save_due = False
        if (latest := self._latest) is not None and latest is not self._saved:
            await self._drain()  # the chunks before it must be there first
            row = CheckpointRow(self._run_id, self._step_id, msgpack.encode(latest[1]), latest[0])
            await self.author.call(SaveCheckpoint(self.author.worker, row))
            self._saved = latest
