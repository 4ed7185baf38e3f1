"""Putting the large values of a run's events into envelopes, and taking them out."""

from contextlib import suppress

from tarry.errors import RunNotFoundError
from tarry.model.events import AnyEvent
from tarry.store import envelope
from tarry.store.custody import Fence, Stale
from tarry.store.envelope import E
from tarry.store.rows import PieceKeyRow, PieceRow, RunRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_EVERY_LOG = 2**62


def sealed(tx: Tx, run: RunRow, events: list[AnyEvent]) -> list[AnyEvent]:
    """The events as they are stored. The run's size counts each value whole, as replay does."""

    def seal(value: bytes) -> bytes:
        value = kept(tx, run, value)
        if value.startswith(envelope.MARK):  # also one that is copied from an earlier log
            run.size += envelope.size_of(value) - len(value)
        return value

    return [envelope.with_values(event, seal) for event in events]


def kept(tx: Tx, run: RunRow, value: bytes) -> bytes:
    """The value itself, or if it is large an envelope, whose pieces the run then has."""
    if large := tx.bulk.sealer.seal(value):
        _keep(tx, run, large.pieces)
        return large.stored
    if value.startswith(envelope.MARK):
        for digest in envelope.digests_of(value):
            _is_kept(tx, run, digest)
    return value


def _keep(tx: Tx, run: RunRow, pieces: dict[str, memoryview]) -> None:
    # A start key is compared with the first arguments for as long as the run is there.
    is_keyed = not (run.log or run.length) and run.extras().key is not None
    for digest, piece in pieces.items():
        if not (_is_kept(tx, run, digest) or tx.will_run_again):
            log = _EVERY_LOG if is_keyed else run.log
            tx.add((run.id, digest), envelope.piece_row(run.id, digest, log, piece))


def _is_kept(tx: Tx, run: RunRow, digest: str) -> bool:
    """If so, it is kept for this log too."""
    key = run.id, digest
    row = tx.get(PieceRow, key) if tx.has_added(PieceRow, key) else tx.get(PieceKeyRow, key)
    if row is not None:
        row.log = max(row.log, run.log)
    return row is not None


class KeepPiece(Request[Stale | None]):
    """Stores a piece ahead of the flush that names it, so that no one commit takes long."""

    fence: Fence
    digest: str
    piece: memoryview

    @property
    def size(self) -> int:
        return len(self.piece)

    def subjects(self) -> tuple[str, ...]:
        return (self.fence.run_id,)

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.fence.run_id)
        rows.want(PieceKeyRow, (self.fence.run_id, self.digest))

    def apply(self, tx: Tx) -> Stale | None:
        run = tx.get(RunRow, self.fence.run_id)
        if run is None or not self.fence.holds_for(run):
            return Stale(went_back=self.fence.is_ahead_of(run))
        _keep(tx, run, {self.digest: self.piece})
        return None


def opened(tx: Tx, run_id: str, event: E) -> E:
    digests = envelope.digests_in(envelope.envelopes_in(event))
    if not digests:
        return event
    rows = {row.digest: row for row in tx.get_all(PieceRow, [(run_id, each) for each in digests])}
    if len(rows) < len(set(digests)):
        raise RunNotFoundError(run_id)
    return envelope.opened(event, rows)


def all_opened(tx: Tx, run_id: str, events: list[E]) -> list[E]:
    """For those that leave the log. All are tried, so that one more pass has all their pieces."""
    whole = []
    for event in events:
        with suppress(RunNotFoundError):
            whole.append(opened(tx, run_id, event))
    if len(whole) < len(events):
        raise RunNotFoundError(run_id)
    return whole
