"""Appending to a run's streams."""

from tarry.errors import EntityConflictError
from tarry.store.rows import ChunkRow, RunRow, StreamRow, StreamWriteRow
from tarry.store.rules.calls import existing
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import StreamWritten


class WriteStream(Request[None], kw_only=True):
    run_id: str
    name: str
    write_id: str
    values: list[bytes]
    close: bool
    # The step that writes, which may be another run's.
    step_id: str
    step_run_id: str
    worker: str

    @property
    def size(self) -> int:
        return sum(map(len, self.values))

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)
        rows.want(RunRow, self.step_run_id)
        rows.want(StreamRow, (self.run_id, self.name))

    def apply(self, tx: Tx) -> None:
        run, steps_run = existing(tx, self.run_id), existing(tx, self.step_run_id)
        key, receipt = (run.id, self.name), (run.id, self.write_id)
        stream = tx.get(StreamRow, key) or StreamRow(*key)
        if self.repeated and tx.get(StreamWriteRow, receipt):
            return
        # A step that closed the stream and was then cut off runs again, and must not fail for that.
        if stream.closed and (stream.last_step == self.step_id or not self.values):
            return
        if stream.closed or run.ended_at is not None:
            raise EntityConflictError(f"The stream {self.name!r} of run {run.id} is closed.")
        if steps_run.owner != self.worker:
            raise EntityConflictError(f"Run {steps_run.id} has ended or moved to another worker.")
        for seq, value in enumerate(self.values, stream.length):
            tx.add((*key, seq), ChunkRow(*key, seq, value))
        tx.add(receipt, StreamWriteRow(*receipt))
        stream.length += len(self.values)
        stream.closed, stream.last_step = int(self.close), self.step_id
        tx.add(key, stream)
        tx.notify(StreamWritten(run.id))
