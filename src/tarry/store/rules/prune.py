"""Deleting finished runs."""

from tarry.store import rows
from tarry.store.requests import Prune
from tarry.store.tx.snapshot import Tx

_OWNED_BY_A_RUN = (rows.LogRow, rows.PastHookRow, rows.StreamRow, rows.ChunkRow)


def prune(tx: Tx, prune: Prune) -> int:
    found = tx.get_all(rows.RunRow, prune.run_ids)
    tx.get_all(rows.RunRow, [run.parent for run in found if run.parent])
    batch = {run.id for run in found}
    going = [run for run in found if _may_go(tx, run, prune, batch)]
    if not prune.dry_run:
        for run in going:
            _delete(tx, run)
    return len(going)


def _may_go(tx: Tx, run: rows.RunRow, prune: Prune, batch: set[str]) -> bool:
    """A failed parent may yet be retried, so its children go only with it or after it."""
    while True:
        if run.ended_at is None or run.ended_at >= prune.ended_before:
            return False
        if any(row.is_retained(tx.now) for row in tx.find(rows.TokenRow, "run_id", run.id)):
            return False
        parent = None if run.parent is None else tx.get(rows.RunRow, run.parent)
        if parent is None or parent.status in ("completed", "cancelled"):
            return True
        # In a dry run, the parents of earlier batches are still there.
        if parent.id not in batch and not prune.dry_run:
            return False
        run = parent


def _delete(tx: Tx, run: rows.RunRow) -> None:
    extras = run.extras()
    if extras.shares_resume_ids:
        _delete_resumes_by_token(tx, run)
    for row in tx.find(rows.TokenRow, "run_id", run.id):
        if row.held_first < row.held_end or row.reserved_for is not None:
            row.hook_id = row.run_id = row.metadata = row.webhook = row.retain_until = None
        else:
            tx.delete(rows.TokenRow, row.token)
    for claim in tx.find(rows.RunResumeRow, "run_id", run.id):
        tx.delete(rows.ResumeRow, (claim.token, claim.resume_id))
        tx.delete(rows.RunResumeRow, (run.id, claim.resume_id))
    if extras.key is not None:
        tx.delete(rows.StartKeyRow, extras.key)
    for key, value in extras.attributes.items():
        tx.delete(rows.AttributeRow, (key, value, run.created_at, run.id))
    for table in _OWNED_BY_A_RUN:
        tx.erase(table, "run_id", run.id)
    tx.delete(rows.RunRow, run.id)


def _delete_resumes_by_token(tx: Tx, run: rows.RunRow) -> None:
    tokens = [row.token for row in tx.find(rows.TokenRow, "run_id", run.id)]
    tokens += [row.token for row in tx.find(rows.PastHookRow, "run_id", run.id)]
    for token in dict.fromkeys(tokens):
        for resume in tx.find(rows.ResumeRow, "token", token):
            if resume.run_id == run.id:
                tx.delete(rows.ResumeRow, (token, resume.resume_id))
