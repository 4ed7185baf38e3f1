"""Putting the large values of a run's events into envelopes, and taking them out."""

from tarry.errors import RunNotFoundError
from tarry.model.events import AnyEvent
from tarry.store import envelope
from tarry.store.envelope import E
from tarry.store.rows import PieceKeyRow, PieceRow, RunRow
from tarry.store.tx.view import Tx


def sealed(tx: Tx, run: RunRow, events: list[AnyEvent]) -> list[AnyEvent]:
    """The events as they are stored. The run's size counts each value whole, as replay does."""
    least = envelope.least_bytes()

    def seal(value: bytes) -> bytes:
        if value.startswith(envelope.MARK):  # copied from an earlier log
            run.size += envelope.size_of(value) - len(value)
            return value
        if len(value) < least:
            return value
        if id(value) not in tx.sealed:
            tx.sealed[id(value)] = value, *envelope.seal(value)
        _, stored, pieces = tx.sealed[id(value)]
        for digest, piece in pieces.items():
            key = run.id, digest
            if not (tx.get(PieceKeyRow, key) or tx.has_added(PieceRow, key) or tx.will_run_again):
                tx.add(key, envelope.piece_row(run.id, digest, piece))
        run.size += len(value) - len(stored)
        return stored

    return [envelope.with_values(event, seal) for event in events]


def opened(tx: Tx, run_id: str, event: E) -> E:
    digests = envelope.digests_in(envelope.envelopes_in(event))
    if not digests:
        return event
    rows = {row.digest: row for row in tx.get_all(PieceRow, [(run_id, each) for each in digests])}
    if len(rows) < len(set(digests)):
        raise RunNotFoundError(run_id)
    return envelope.opened(event, rows)
