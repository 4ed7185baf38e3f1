"""Starting a run with JSON, for a starter who does not have the workflow's code."""

import json
from typing import Any

from msgspec.structs import replace

from tarry.errors import UsageError
from tarry.model import ids, limits
from tarry.runtime.references import workflow_ref
from tarry.store import reading
from tarry.store.rows import WorkflowRow
from tarry.store.rules.starting import Start
from tarry.store.store import Store


async def workflows(store: Store) -> list[str]:
    """Those that some worker has had."""
    return [name async for page in reading.pages(store, WorkflowRow) for name, _ in page]


async def schema_of(store: Store, workflow: str) -> dict[str, Any] | None:
    """Of its parameters, as the last worker to join has them."""
    limits.text_size("workflow name", workflow)
    return next(
        (json.loads(text) for (text,) in await store.read("signature", name=workflow)), None
    )


async def start(store: Store, workflow: str, given: Any, run_id: str, key: str | None) -> str:
    """A repeat with that id starts nothing."""
    if not isinstance(given, dict):
        raise UsageError(f"The JSON must be an object of arguments for {workflow}.")
    if ids.time_in(run_id) is None or run_id != run_id.upper():
        raise UsageError(f"{run_id!r:.40} is no run id.")
    run = workflow_ref(workflow).with_options(key=key).new_run((), given, store.clock.now())
    return await store.call(Start(replace(run, run_id=run_id), repeated=True))
