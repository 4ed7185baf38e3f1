"""Finds the wait that would never end, as no worker has the workflow."""

from collections.abc import Container

from tarry.errors import UsageError
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.store import Store


async def check(
    store: Store, run_id: str, workflows: Container[str], *, alone: bool = False
) -> None:
    """Of the run, and unless `alone` of the children that it waits for with no timer."""
    runs = [await reading.run(store, run_id)]
    for run in runs:
        if run.ended_at is None and run.workflow not in workflows:
            raise UsageError(
                f"Run {run.id} would wait for ever, as the test environment lacks the workflow "
                f"{run.workflow}. Give its Workflows to Environment, or use env.mock()."
            )
        if not alone and run.deadline is None and run.extras().has_children:
            runs += await store.rows(RunRow, "awaited_by", run_id=run.id)
