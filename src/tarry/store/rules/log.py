"""Appending to a run's log, and reading it back."""

from tarry.codec.wire import pack
from tarry.model import bounds
from tarry.model.events import AnyEvent, decode_events
from tarry.store.rows import LogRow, RunRow
from tarry.store.tx.snapshot import Tx


def append(tx: Tx, run: RunRow, events: list[AnyEvent], *, copied: bool = False) -> None:
    if not events:
        return
    for seq, event in enumerate(events, run.length):
        event.seq = seq
    _add_rows(tx, run, events)
    if not copied:
        tx.logged.append((run.id, run.workflow, events))


def _add_rows(tx: Tx, run: RunRow, events: list[AnyEvent]) -> None:
    count = len(events)
    if count > bounds.LOG_ROW_EVENTS or (
        len(data := pack(events)) > bounds.LOG_ROW_BYTES and count > 1
    ):
        each = bounds.LOG_ROW_EVENTS if count > bounds.LOG_ROW_EVENTS else 1
        for first in range(0, count, each):
            _add_rows(tx, run, events[first : first + each])
        return
    run.length += count
    run.size += len(data)
    tx.add((run.id, run.log, run.length), LogRow(run.id, run.log, run.length, data))


def begin_another(run: RunRow) -> None:
    run.log += 1
    run.length = run.size = run.applied = run.buffered = run.buffered_bytes = 0


def last_event(tx: Tx, run: RunRow) -> AnyEvent:
    (row,) = tx.get_all(LogRow, [(run.id, run.log, run.length)])
    return decode_events(row.events)[-1]


def whole(tx: Tx, run: RunRow) -> list[AnyEvent]:
    rows = [row for row in tx.find(LogRow, "run_id", run.id) if row.log == run.log]
    rows.sort(key=lambda row: row.upto)
    return [event for row in rows for event in decode_events(row.events)]


def is_short(run: RunRow) -> bool:
    """Whether it is worth loading along with the run."""
    return (
        run.log == 0
        and run.length <= bounds.SHORT_LOG_EVENTS
        and run.size <= bounds.SHORT_LOG_BYTES
    )
