"""Appending to a run's streams."""

from hashlib import blake2b

from tarry.errors import EntityConflictError
from tarry.store import channels
from tarry.store.requests import WriteStream
from tarry.store.rows import ChunkRow, StreamRow
from tarry.store.rules import runs
from tarry.store.tx.snapshot import Tx


def _step_of(write_id: str) -> str:
    return write_id.partition(" ")[0]


def _receipt_seq(write_id: str) -> int:
    """Each write leaves an empty chunk at a negative place, where no reader looks."""
    return -1 - (int.from_bytes(blake2b(write_id.encode(), digest_size=8).digest()) >> 1)


def write(tx: Tx, write: WriteStream) -> None:
    run, writers_run = runs.existing(tx, write.run_id), runs.existing(tx, write.writer[0])
    key = (run.id, write.name)
    stream = tx.get(StreamRow, key) or StreamRow(*key)
    receipt = (*key, _receipt_seq(write.write_id))
    if write.repeated and tx.get(ChunkRow, receipt):
        return
    # A step that closed the stream and was then cut off runs again, and must not fail for that.
    closed_it = _step_of(stream.last_write) == _step_of(write.write_id)
    if stream.closed and (closed_it or not write.values):
        return
    if stream.closed or run.ended_at is not None:
        raise EntityConflictError(f"The stream {write.name!r} of run {run.id} is closed.")
    if writers_run.owner != write.writer[1]:
        raise EntityConflictError(f"Run {writers_run.id} has ended or moved to another worker.")
    for seq, value in enumerate(write.values, stream.length):
        tx.add((*key, seq), ChunkRow(*key, seq, value))
    tx.add(receipt, ChunkRow(*receipt, b""))
    stream.length += len(write.values)
    stream.closed = int(write.close)
    stream.last_write = write.write_id
    tx.add(key, stream)
    tx.ring(channels.stream(run.id))
