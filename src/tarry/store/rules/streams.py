"""What a step writes while it runs: chunks to streams, and its checkpoint."""

from tarry.errors import EntityConflictError
from tarry.store.rows import (
    CheckpointRow,
    ChunkKeyRow,
    ChunkRow,
    RunRow,
    StreamRow,
    StreamWriteRow,
    WithdrawalRow,
)
from tarry.store.rules.calls import existing
from tarry.store.rules.ownership import may_write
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
    # First takes back the step's chunks from this place on, and its close.
    withdraw_from: int | None = None
    # The step that writes, which may be another run's.
    step_id: str
    step_run_id: str
    worker: str

    @property
    def size(self) -> int:
        return sum(map(len, self.values))

    def subjects(self) -> tuple[str, ...]:
        return (self.step_run_id,)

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
        withdraws = self.withdraw_from is not None and run.ended_at is None
        is_closed = stream.closed and not (withdraws and stream.last_step == self.step_id)
        if self.values and (is_closed or run.ended_at is not None):
            raise EntityConflictError(f"The stream {self.name!r} of run {run.id} is closed.")
        if not withdraws and (is_closed or run.ended_at is not None):
            return
        if not may_write(tx, steps_run, self.worker):
            raise EntityConflictError(f"Run {steps_run.id} has ended or moved to another worker.")
        if withdraws:
            self._withdraw(tx, stream, self.withdraw_from or 0)
        for seq, value in enumerate(self.values, stream.length):
            tx.add((*key, seq), ChunkRow(*key, seq, value, self.step_id))
        tx.add(receipt, StreamWriteRow(*receipt))
        stream.length += len(self.values)
        if not is_closed:
            stream.closed, stream.last_step = int(self.close), self.step_id
        tx.add(key, stream)
        tx.notify(StreamWritten(run.id))

    def _withdraw(self, tx: Tx, stream: StreamRow, first: int) -> None:
        key = stream.run_id, stream.name
        own = tx.find(ChunkKeyRow, "step_id", self.step_id) if first < stream.length else []
        seqs = [row.seq for row in own if (row.run_id, row.name) == key and row.seq >= first]
        for seq in seqs:
            tx.delete(ChunkRow, (*key, seq))
        if seqs:
            stream.withdrawn += len(seqs)
            stream.withdrawals += 1
            tx.add((*key, stream.withdrawals), WithdrawalRow(*key, stream.withdrawals, first))


class SaveCheckpoint(Request[None]):
    """It does nothing once the run has ended, or moved to another worker."""

    worker: str
    checkpoint: CheckpointRow

    @property
    def size(self) -> int:
        return len(self.checkpoint.value)

    def subjects(self) -> tuple[str, ...]:
        return (self.checkpoint.run_id,)

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.checkpoint.run_id)

    def apply(self, tx: Tx) -> None:
        row = self.checkpoint
        run = tx.get(RunRow, row.run_id)
        if run is not None and may_write(tx, run, self.worker):
            tx.get(CheckpointRow, key := (row.run_id, row.step_id))
            tx.add(key, row)
