"""Deleting finished runs."""

from tarry.store import rows
from tarry.store.requests import Prune
from tarry.store.snapshot import Tx

_OWNED_BY_A_RUN = (rows.LogRow, rows.PastHookRow, rows.StreamRow, rows.ChunkRow)


def prune(tx: Tx, prune: Prune) -> int:
    found = tx.get_all(rows.RunRow, prune.run_ids)
    old = [run for run in found if run.ended_at is not None and run.ended_at < prune.ended_before]
    parents = tx.get_all(rows.RunRow, {run.parent: None for run in old if run.parent})
    # A failed parent may yet be retried, unless it goes too.
    going = {run.id for run in old}
    needy = {
        parent.id
        for parent in parents
        if parent.ended_at is None or (parent.status == "failed" and parent.id not in going)
    }
    pruned = 0
    for run in old:
        tokens = tx.find(rows.TokenRow, "run_id", run.id)
        if run.parent not in needy and not any(row.is_retained(tx.now) for row in tokens):
            pruned += 1
            if not prune.dry_run:
                _delete(tx, run, tokens)
    return pruned


def _delete(tx: Tx, run: rows.RunRow, tokens: list[rows.TokenRow]) -> None:
    for row in tokens:
        if row.held_first < row.held_end or row.reserved_for is not None:
            row.hook_id = row.run_id = row.metadata = row.webhook = None
        else:
            tx.delete(rows.TokenRow, row.token)
    for claim in tx.find(rows.RunResumeRow, "run_id", run.id):
        tx.delete(rows.ResumeRow, (claim.token, claim.resume_id))
        tx.delete(rows.RunResumeRow, (run.id, claim.resume_id))
    extras = run.extras()
    if extras.key is not None:
        tx.delete(rows.StartKeyRow, extras.key)
    for key, value in extras.attributes.items():
        tx.delete(rows.AttributeRow, (key, value, run.created_at, run.id))
    for table in _OWNED_BY_A_RUN:
        tx.erase(table, "run_id", run.id)
    tx.delete(rows.RunRow, run.id)
