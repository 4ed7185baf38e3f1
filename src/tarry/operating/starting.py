"""Starting a run with JSON, for a starter who does not have the workflow's code."""

import json
import os
from typing import Any

from msgspec.structs import replace

from tarry.client.runs import get_run
from tarry.errors import UsageError
from tarry.model import ids, limits
from tarry.model.commands import ENTROPY_BYTES
from tarry.operating import arrivals
from tarry.operating.values import display_failure
from tarry.runtime.references import workflow_ref
from tarry.store import deleting, reading
from tarry.store.rows import RunRow, WorkflowRow
from tarry.store.rules.scheduling import Seed, Trigger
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
    run = workflow_ref(workflow).with_options(key=key).new_run((), given, store.clock.now())
    return await store.call(Start(replace(run, run_id=_checked(run_id)), repeated=True))


async def trigger(store: Store, schedule: str, run_id: str) -> None:
    """A repeat with that id starts nothing."""
    seed = Seed(_checked(run_id), os.urandom(ENTROPY_BYTES))
    await store.call(Trigger(schedule, seed, repeated=True))


def _checked(run_id: str) -> str:
    if ids.time_in(run_id) is None or run_id != run_id.upper():
        raise UsageError(f"{run_id!r:.40} is no run id.")
    return run_id


def _is_yet_to_begin(run: RunRow) -> bool:
    return run.status in ("pending", "running") and not run.has_begun


async def take_back_if_refused(store: Store, run_id: str) -> str | None:
    """Only a worker has the arguments' classes. If it refuses them, this says why."""
    run = await arrivals.for_a_moment(
        store, run_id, lambda: reading.run(store, run_id), _is_yet_to_begin
    )
    stall = run.extras().stall if run.status == "stalled" else None
    if stall is None or not stall.is_in_arguments:
        return None
    await get_run(run_id).terminate()
    ended = await reading.run(store, run_id)
    if ended.length > run.length + 1:  # another build took it meanwhile
        return None
    await deleting.delete(store, run_id, [])  # which frees its key
    return str(display_failure(stall.failure, brief=True)["message"])
