"""`tarry.list_runs()`."""

from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from typing import Any

from tarry.client import connection
from tarry.client.info import RunInfo
from tarry.client.runs import Run, get_run
from tarry.errors import UsageError
from tarry.model import limits
from tarry.model.clock import to_micros
from tarry.model.events import RunStatus
from tarry.model.failure import Failure
from tarry.runtime.definitions import Workflow
from tarry.store import listing
from tarry.store.rows import RunRow


async def list_runs(
    *,
    status: RunStatus | None = None,
    workflow: Workflow[..., Any] | str | None = None,
    key: str | None = None,
    attributes: Mapping[str, str] | None = None,
    parent: Run[Any] | str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int | None = None,
    after: str | RunInfo | None = None,
) -> AsyncIterator[RunInfo]:
    """Runs that match every filter, newest first. `after` is the last run of an earlier listing.

    `since` and `until` go by when a run was created, and `until` itself is left out.
    """
    if status is not None and status not in listing.STATUSES:
        raise UsageError(f"{status!r} is no status. Use one of {', '.join(listing.STATUSES)}.")
    if limit is not None and (type(limit) is not int or limit < 0):
        raise UsageError(f"limit must be a whole number from 0, not {limit!r}.")
    attributes = limits.as_attributes(attributes)
    limits.check_attributes(attributes, allow_reserved=True)
    client = connection.current()
    if not isinstance(after, RunInfo | None):
        after = await get_run(after).info()
    before = listing.NEWEST if after is None else (to_micros(after.created_at), after.run_id)
    if not isinstance(parent, Run | None):
        parent = get_run(parent)
    names = workflow.names if isinstance(workflow, Workflow) else None
    if not isinstance(workflow, Workflow | None):
        limits.text_size("workflow name", workflow)
        names = (workflow,)
    found = listing.runs(
        client.store,
        statuses=listing.STATUSES if status is None else (status,),
        workflows=names,
        parent=None if parent is None else parent.run_id,
        since=0 if since is None else moment("since", since),
        key=key if key is None else limits.check_name("start key", key),
        attributes=attributes,
        limit=limit,
        before=before if until is None else min(before, (moment("until", until), "")),
    )
    described = listing.with_failures(client.store, found)

    async def next_run() -> tuple[RunRow, Failure | None] | None:
        return await anext(described, None)

    while run := await client.run(next_run()):
        yield RunInfo.of(*run)


def moment(what: str, when: datetime) -> int:
    if not isinstance(when, datetime) or when.utcoffset() is None:
        raise UsageError(f"{what} must be a datetime with a time zone, not {when!r:.80}.")
    return to_micros(when)
