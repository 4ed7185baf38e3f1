"""Reading and changing a run's attributes."""

from tarry.errors import EntityConflictError
from tarry.model import limits
from tarry.model.commands import RunState
from tarry.store.rows import AttributeRow, RunRow
from tarry.store.rules.calls import Caller, CallRequest, existing
from tarry.store.rules.ownership import may_write
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx


class Inspect(CallRequest[RunState]):
    logged_as = "run_inspected"
    answer_type = RunState

    run_id: str

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx, caller: Caller | None = None) -> RunState:
        run = existing(tx, self.run_id)
        return RunState(run.status, run.extras().attributes)


class SetAttributes(CallRequest[None]):
    logged_as = "attributes_set"

    run_id: str
    changes: dict[str, str | None]
    worker: str | None = None  # of the step that writes

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx, caller: Caller | None = None) -> None:
        run = existing(tx, self.run_id)
        if run.ended_at is not None:
            raise EntityConflictError(f"Run {run.id} has ended, so its attributes are final.")
        if self.worker is not None and not may_write(tx, run, self.worker):
            raise EntityConflictError(f"Run {run.id} has moved to another worker.")
        change(tx, run, self.changes)


def change(tx: Tx, run: RunRow, changes: dict[str, str | None]) -> None:
    old = run.extras().attributes
    new = {key: value for key, value in {**old, **changes}.items() if value is not None}
    limits.check_attribute_count(len(new))
    for key in changes:
        if key in old and old[key] != new.get(key):
            tx.delete_known(AttributeRow(key, old[key], run.created_at, run.id))
        if key in new and new[key] != old.get(key):
            row_key = (key, new[key], run.created_at, run.id)
            tx.add(row_key, AttributeRow(*row_key))
    run.set_extras(attributes=new)
