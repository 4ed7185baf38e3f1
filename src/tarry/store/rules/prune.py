"""Deleting finished runs."""

from collections.abc import Container

from tarry.store import rows as tables
from tarry.store.rows import RunRow
from tarry.store.rules import scheduling, starting
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_OWNED_BY_A_RUN = (
    *(tables.LogRow, tables.PieceRow, tables.PastHookRow, tables.CheckpointRow),
    *(tables.StreamRow, tables.StreamWriteRow, tables.ChunkRow, tables.WithdrawalRow),
)


class Prune(Request[list[str]]):
    """Deletes those of these finished runs that nothing needs, and answers with their ids."""

    run_ids: list[str]
    ended_before: int
    dry_run: bool = False
    gone: Container[str] = ()  # in a dry run: failed runs that earlier batches would have deleted

    def needs(self, rows: Loaded) -> None:
        for run_id in self.run_ids:
            rows.want_found(tables.TokenRow, "run_id", run_id)
            rows.want_found(tables.RunResumeRow, "run_id", run_id)
            if (run := rows.peek(RunRow, run_id)) and (key := run.extras().key):
                rows.want(tables.StartKeyRow, key)

    def apply(self, tx: Tx) -> list[str]:
        found = tx.get_all(RunRow, self.run_ids)
        expired = {run.id for run in found if self._has_expired(tx, run)}
        going = [run for run in found if self._may_go(tx, run, expired)]
        if not self.dry_run:
            for run in going:
                _delete(tx, run)
        return [run.id for run in going]

    def _has_expired(self, tx: Tx, run: RunRow) -> bool:
        if run.ended_at is None or run.ended_at >= self.ended_before:
            return False
        tokens = tx.find(tables.TokenRow, "run_id", run.id)
        return not any(row.is_retained(tx.now) for row in tokens)

    def _may_go(self, tx: Tx, run: RunRow, expired: set[str]) -> bool:
        """A failed parent may yet be retried, so its children go only with it or after it."""
        while run.id in expired:
            if run.parent is None or run.parent in self.gone:
                return True
            parent = tx.get(RunRow, run.parent)
            if parent is None or parent.status in ("completed", "cancelled"):
                return True
            run = parent
        return False


def _delete(tx: Tx, run: RunRow) -> None:
    extras = run.extras()
    if extras.shares_resume_ids:
        _delete_resumes_by_token(tx, run)
    for row in tx.find(tables.TokenRow, "run_id", run.id):
        if row.has_held or row.reserved_for is not None:
            row.hook_id = row.run_id = row.metadata = row.webhook = row.retain_until = None
        else:
            tx.delete(tables.TokenRow, row.token)
    for claim in tx.find(tables.RunResumeRow, "run_id", run.id):
        tx.delete(tables.ResumeRow, (claim.token, claim.resume_id))
        tx.delete(tables.RunResumeRow, (run.id, claim.resume_id))
    starting.free_key(tx, run)
    scheduling.note_pruned(tx, run)
    for key, value in extras.attributes.items():
        tx.delete(tables.AttributeRow, (key, value, run.created_at, run.id))
    for table in _OWNED_BY_A_RUN:
        tx.erase(table, run_id=run.id)
    tx.delete(RunRow, run.id)


def _delete_resumes_by_token(tx: Tx, run: RunRow) -> None:
    tokens = [row.token for row in tx.find(tables.TokenRow, "run_id", run.id)]
    tokens += [row.token for row in tx.find(tables.PastHookRow, "run_id", run.id)]
    for token in dict.fromkeys(tokens):
        for resume in tx.find(tables.ResumeRow, "token", token):
            if resume.run_id == run.id:
                tx.delete(tables.ResumeRow, (token, resume.resume_id))
