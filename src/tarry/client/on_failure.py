"""The run that a worker starts for one that fails or stalls."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from tarry import logs
from tarry.client.info import RunInfo
from tarry.errors import TarryError
from tarry.model.commands import NewRun
from tarry.model.failure import Failure
from tarry.runtime.definitions import Workflow
from tarry.store.rows import RunRow


def handler_for(
    workflows: Mapping[str, Workflow[..., Any]],
    now: Callable[[], int],
    run: RunRow,
    failure: Failure,
) -> NewRun | None:
    """Nothing that goes wrong with it may keep the failure from the log."""
    failed = workflows.get(run.workflow)
    if failed is None or (given := failed.on_failure) is None or given.name in failed.names:
        return None
    handler: Workflow[..., Any] = copy.copy(workflows.get(given.name, given))
    handler.options, info = given.options, RunInfo.of(run, failure)
    try:
        args, kwargs = ((), {"info": info}) if handler.is_by_name else ((info,), {})
        new = handler.new_run(args, kwargs, now())
    except TarryError as error:
        logs.error("on_failure_refused", error, run_id=run.id, workflow=handler.name)
        return None
    new.detached, new.handles_failure, new.is_by_name = True, True, False
    return new
