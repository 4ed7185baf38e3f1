"""Appending to a run's streams."""

from tarry.errors import EntityConflictError
from tarry.store import channels
from tarry.store.requests import WriteStream
from tarry.store.rows import ChunkRow, StreamRow
from tarry.store.rules import runs
from tarry.store.snapshot import Tx

_REMEMBERED_WRITES = 32


def write(tx: Tx, write: WriteStream) -> None:
    run, writers_run = runs.existing(tx, write.run_id), runs.existing(tx, write.writer[0])
    key = (run.id, write.name)
    stream = tx.get(StreamRow, key) or StreamRow(*key)
    recent = stream.recent_writes.split()
    if write.write_id in recent or (stream.closed and not write.values):
        return
    if stream.closed or run.ended_at is not None:
        raise EntityConflictError(f"The stream {write.name!r} of run {run.id} is closed.")
    if writers_run.owner != write.writer[1]:
        raise EntityConflictError(f"Run {writers_run.id} has ended or moved to another worker.")
    first = stream.length
    for seq, value in enumerate(write.values, first):
        tx.add((*key, seq), ChunkRow(*key, seq, value))
    stream.length += len(write.values)
    stream.closed = int(write.close)
    stream.recent_writes = " ".join([*recent, write.write_id][-_REMEMBERED_WRITES:])
    tx.add(key, stream)
    tx.ring(channels.stream(run.id))
