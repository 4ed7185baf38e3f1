"""Deleting finished runs, and the earlier logs of any run."""

from collections.abc import Container

from tarry.errors import EntityConflictError
from tarry.store import rows as tables
from tarry.store.rows import RunRow
from tarry.store.rules import counters, scheduling, starting, work
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_OWNED_BY_A_RUN = (
    *(tables.LogRow, tables.PieceRow, tables.PastLogRow),
    *(tables.PastHookRow, tables.CheckpointRow, tables.StateRow),
    *(tables.StreamRow, tables.StreamWriteRow, tables.ChunkRow, tables.WithdrawalRow),
)


class Prune(Request[list[str]]):
    """Deletes those of these finished runs that nothing needs, and answers with their ids."""

    run_ids: list[str]
    ended_before: int
    dry_run: bool = False
    gone: Container[str] = ()  # in a dry run: failed runs that earlier batches would have deleted

    def needs(self, rows: Loaded) -> None:
        _want_all(rows, self.run_ids)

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


class Delete(Request[None]):
    """Deletes these, which are the root or descend from it, if all of them are still ended."""

    root: str
    run_ids: list[str]

    def needs(self, rows: Loaded) -> None:
        rows.want(tables.CounterRow, counters.DELETES)
        _want_all(rows, self.run_ids)

    def apply(self, tx: Tx) -> None:
        going = tx.get_all(RunRow, self.run_ids)
        if (root := tx.get(RunRow, self.root)) is not None:
            for run in (root, *going, *tx.get_all(RunRow, filter(None, [root.parent]))):
                check_has_ended(root, run)
        for run in going:
            _delete(tx, run)
        counters.named(tx, counters.DELETES).value += 1


def check_has_ended(root: RunRow, run: RunRow) -> None:
    if run.ended_at is None:
        kin = "its parent" if run.id == root.parent else "its descendant"
        which = "it" if run.id == root.id else f"{kin} {run.id}"
        raise EntityConflictError(
            f"Run {root.id} cannot be deleted, as {which} is {run.status}. Cancel that first."
        )


class NoteScrubbed(Request[None]):
    """The files hold nothing of the deletes that had been counted."""

    count: int

    def apply(self, tx: Tx) -> None:
        scrubbed = counters.named(tx, counters.SCRUBBED)
        scrubbed.value = max(scrubbed.value, self.count)


class PruneLogs(Request[None]):
    logs: list[tables.PastLogRow]

    def needs(self, rows: Loaded) -> None:
        for past in self.logs:
            rows.want(RunRow, past.run_id)

    def apply(self, tx: Tx) -> None:
        for past in self.logs:
            tx.delete(tables.PastLogRow, (past.run_id, past.log))
            if (run := tx.get(RunRow, past.run_id)) is not None and past.log < run.log:
                # This also has a flush that counts on one of the pieces decided anew.
                run.set_extras(first_log=max(run.extras().first_log, past.log + 1))
                for log in range(past.first_log, past.log + 1):
                    _delete_log(tx, run, log)


def _delete_log(tx: Tx, run: RunRow, log: int) -> None:
    tx.erase(tables.PieceRow, run_id=run.id, log=log)
    if log or run.extras().key is None:
        return tx.erase(tables.LogRow, run_id=run.id, log=log)
    for row in tx.find(tables.LogKeyRow, "run_id", run.id):
        if row.log == 0 and row.upto > 1:  # a start with its key is compared with the first event
            tx.delete(tables.LogRow, (run.id, 0, row.upto))


def _want_all(rows: Loaded, run_ids: list[str]) -> None:
    for run_id in run_ids:
        rows.want_found(tables.TokenRow, "run_id", run_id)
        rows.want_found(tables.RunResumeRow, "run_id", run_id)
        if (run := rows.peek(RunRow, run_id)) and run.packed_extras is not None:
            rows.want_found(tables.WorkRow, "run_id", run_id)
            if key := run.extras().key:
                rows.want(tables.StartKeyRow, key)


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
    for row in tx.get_all(tables.TokenRow, extras.reserved):
        if row.extras().start_for == run.id and not row.extras().wants_a_run:
            row.set_extras(start=None, start_for=None)  # it has the run's arguments
    for step in tx.find(tables.WorkRow, "run_id", run.id) if run.packed_extras else ():
        if step.name:  # it was running as the run ended
            work.remove(tx, step)
    starting.free_key(tx, run)
    scheduling.note_pruned(tx, run)
    for key, value in extras.attributes.items():
        tx.delete(tables.AttributeRow, (key, value, run.created_at, run.id))
    for table in _OWNED_BY_A_RUN:
        tx.erase(table, run_id=run.id)
    tx.erase(tables.WatcherRow, waiter=run.id)
    tx.delete(RunRow, run.id)


def _delete_resumes_by_token(tx: Tx, run: RunRow) -> None:
    tokens = [row.token for row in tx.find(tables.TokenRow, "run_id", run.id)]
    tokens += [row.token for row in tx.find(tables.PastHookRow, "run_id", run.id)]
    for token in dict.fromkeys(tokens):
        for resume in tx.find(tables.ResumeRow, "token", token):
            if resume.run_id == run.id:
                tx.delete(tables.ResumeRow, (token, resume.resume_id))
