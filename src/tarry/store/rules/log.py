"""Appending to a run's log, and reading it back."""

from typing import cast

from msgspec import DecodeError

from tarry.errors import RunNotFoundError
from tarry.model import bounds, limits
from tarry.model.events import AnyEvent, Ending, RunCreated, decode_events, encode
from tarry.store import envelope
from tarry.store.rows import LogRow, PastLogRow, RunRow
from tarry.store.rules import pieces
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx

_ADVICE = "start a fresh log with tarry.continue_as_new()"


def append(tx: Tx, run: RunRow, events: list[AnyEvent], *, copied: bool = False) -> bool:
    """Returns whether the events are whole. If not, some of their values are only stand-ins."""
    if not events:
        return True
    seq = run.length
    for event in events:
        event.seq = seq
        seq += 1
    length, size = run.length, run.size
    if copied or tx.bulk.sealer:
        are_whole = _add_rows(tx, run, pieces.sealed(tx, run, events), are_sealed=True)
    else:
        are_whole = _add_rows(tx, run, events, are_sealed=False)
    if not copied:
        tx.logged.append((run.id, run.workflow, events))
        most_events, most_bytes = limits.LOG_EVENTS_WARNING, limits.LOG_BYTES_WARNING
        is_long = run.length >= most_events or run.size >= most_bytes
        if is_long and length < most_events and size < most_bytes:
            fields = {"run_id": run.id, "workflow": run.workflow, "advice": _ADVICE}
            tx.warnings.append(("log_is_long", fields | {"events": run.length, "bytes": run.size}))
    return are_whole


def _add_rows(tx: Tx, run: RunRow, events: list[AnyEvent], *, are_sealed: bool) -> bool:
    count, each = len(events), bounds.LOG_ROW_EVENTS
    if count <= each:
        data, each = encode(events), 1
        may_be_large = len(data) >= bounds.SHARED_VALUE_BYTES and not are_sealed
        if may_be_large and envelope.has_large_value(events):
            return _add_rows(tx, run, pieces.sealed(tx, run, events), are_sealed=True)
        size = tx.bulk.size_of(data) if tx.bulk.has_stand_ins else len(data)
        if size <= bounds.LOG_ROW_BYTES or count == 1:
            run.length += count
            run.size += size
            tx.add((run.id, run.log, run.length), LogRow(run.id, run.log, run.length, data))
            return not tx.bulk.has_stand_ins or tx.bulk.is_whole(data)
    are_whole = True
    for first in range(0, count, each):
        are_whole &= _add_rows(tx, run, events[first : first + each], are_sealed=are_sealed)
    return are_whole


def begin_another(tx: Tx, run: RunRow) -> None:
    tx.add((run.id, run.log), PastLogRow(run.id, run.log, run.log, tx.now))
    run.log += 1
    run.length = run.size = run.applied = run.buffered = run.buffered_bytes = 0


def want_ending(rows: Loaded, run: RunRow) -> None:
    rows.want(LogRow, (run.id, run.log, run.length))


def ending(tx: Tx, run: RunRow) -> Ending:
    row = tx.get(LogRow, (run.id, run.log, run.length))
    if row is None:
        raise RunNotFoundError(run.id)
    return cast(Ending, pieces.opened(tx, run.id, decode_events(row.events)[-1]))


def first_event(tx: Tx, run_id: str) -> RunCreated | None:
    row = tx.get(LogRow, (run_id, 0, 1))
    if row is None:
        return None
    return cast(RunCreated, pieces.opened(tx, run_id, decode_events(row.events)[0]))


def whole(tx: Tx, run: RunRow) -> list[AnyEvent]:
    """A log of any length, its envelopes unopened. Any of its positions may end a row."""
    rows = tx.get_all(LogRow, [(run.id, run.log, upto) for upto in range(1, run.length + 1)])
    return [event for row in rows for event in decode_events(row.events)]


def want_if_short(rows: Loaded, run: RunRow) -> None:
    if _is_short(run):
        rows.want_found(LogRow, "run_id", run.id)


def if_short(tx: Tx, run: RunRow) -> list[AnyEvent]:
    """The log, if it is worth handing over along with the run. Otherwise no events."""
    rows = tx.find(LogRow, "run_id", run.id) if _is_short(run) else []
    if not all(tx.bulk.is_whole(row.events) for row in rows):
        return []
    rows.sort(key=lambda row: row.upto)
    try:
        events = [event for row in rows for event in decode_events(row.events)]
    except DecodeError:  # the run's own actor will find that, and not fail the others taken
        return []
    has_envelope = run.size >= envelope.least_bytes() and any(map(envelope.envelopes_in, events))
    return [] if has_envelope else events


def _is_short(run: RunRow) -> bool:
    return (
        run.log == 0
        and run.length <= bounds.SHORT_LOG_EVENTS
        and run.size <= bounds.SHORT_LOG_BYTES
        and not run.is_spoilt
    )
