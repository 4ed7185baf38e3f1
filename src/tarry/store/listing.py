"""Finding runs, newest first, by way of whichever index narrows them most."""

import json
import sys
from collections.abc import AsyncIterator
from typing import Any, get_args

from tarry import limits
from tarry.events import RunStatus
from tarry.store.rows import RunRow
from tarry.store.store import Store

STATUSES: tuple[RunStatus, ...] = get_args(RunStatus)
_PAGE = 1000
_SAMPLE = 2000


def prefix_range(prefix: str) -> tuple[str, str]:
    """The least and the greatest name that start so."""
    return prefix, prefix + chr(sys.maxunicode) * (limits.NAME_BYTES // 4)


async def workflows_with(store: Store, status: RunStatus) -> list[str]:
    return [name for (name,) in await store.read("workflows_with_status", status=status)]


async def runs(
    store: Store,
    *,
    statuses: tuple[RunStatus, ...] = STATUSES,
    workflow: str | None = None,
    key: str | None = None,
    attributes: dict[str, str] | None = None,
    limit: int | None = None,
    before: tuple[int, str] = (2**62, ""),
) -> AsyncIterator[RunRow]:
    """`before` is the (created_at, id) to go on from."""
    wanted = (attributes or {}).items()
    page = min(_PAGE, limit or _PAGE)
    query, parameters = await _plan(store, statuses, workflow, key, attributes or {})
    while limit is None or limit > 0:
        rows = await store.read(
            query, before=before[0], before_id=before[1], limit=page, **parameters
        )
        for values in rows:
            run = RunRow(*values)
            before = run.created_at, run.id
            if run.status not in statuses or workflow not in (None, run.workflow):
                continue
            if not wanted or wanted <= run.extras().attributes.items():
                yield run
                if limit is not None and not (limit := limit - 1):
                    return
        if len(rows) < page:
            return
        page = min(_PAGE, page * 4)


async def _plan(
    store: Store,
    statuses: tuple[RunStatus, ...],
    workflow: str | None,
    key: str | None,
    attributes: dict[str, str],
) -> tuple[str, dict[str, Any]]:
    if key is not None:
        return "runs_with_key", {"key": key}
    frequencies = [
        (
            (await store.read("attribute_frequency", key=name, value=value, limit=_SAMPLE))[0][0],
            name,
        )
        for name, value in attributes.items()
    ]
    is_narrowed = workflow is not None or statuses != STATUSES
    if frequencies and (min(frequencies)[0] < _SAMPLE or not is_narrowed):
        rarest = min(frequencies)[1]
        return "runs_with_attribute", {"key": rarest, "value": attributes[rarest]}
    groups = [
        (status, name)
        for status in statuses
        for name in (await workflows_with(store, status) if workflow is None else [workflow])
    ]
    return "runs_listed", {"groups": json.dumps(groups)}
