"""Finding runs, newest first, by way of the indexes that narrow them."""

import sys
from collections.abc import AsyncIterator, Collection
from itertools import cycle
from typing import Any, get_args

from tarry.model import bounds, limits
from tarry.model.events import RunStatus
from tarry.model.failure import Failure
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.sql import as_list
from tarry.store.store import Store

STATUSES: tuple[RunStatus, ...] = get_args(RunStatus)
NEWEST = (2**62, "")
_SKIPPED_PER_ROW = 8  # runs that the database passes over in the time that it takes to read one


def prefix_range(prefix: str) -> tuple[str, str]:
    """The least and the greatest name that start so."""
    return prefix, prefix + chr(sys.maxunicode) * (limits.NAME_BYTES // 4)


async def workflows_with(store: Store, status: RunStatus) -> list[str]:
    return [name for (name,) in await store.read("workflows_with_status", status=status)]


async def runs(
    store: Store,
    *,
    statuses: tuple[RunStatus, ...] = STATUSES,
    workflows: Collection[str] | None = None,
    key: str | None = None,
    attributes: dict[str, str] | None = None,
    parent: str | None = None,
    since: int = 0,
    limit: int | None = None,
    before: tuple[int, str] = NEWEST,
) -> AsyncIterator[RunRow]:
    """`before` is the (created_at, id) to go on from."""
    if limit == 0:
        return
    wanted = (attributes or {}).items()
    indexes = await _indexes(store, statuses, workflows, key, attributes or {}, parent)
    sizes = [min(bounds.LISTING_PAGE_RUNS, limit or bounds.LISTING_PAGE_RUNS)] * len(indexes)
    paces = [0.0] * len(indexes)  # the time that each one's last page covered, for each row
    # Each index holds every match in the same order, so any of them can give the next page. Taking
    # turns, the one with the fewest other runs carries the search, and no statistics are needed.
    for turn, (query, parameters) in cycle(enumerate(indexes)):
        page, began = sizes[turn], before[0]
        rows, floor = await _page(store, query, parameters, before, page)
        for run in rows:
            before = run.created_at, run.id
            if run.created_at < since:
                return
            if run.status not in statuses or parent not in (None, run.parent):
                continue
            if workflows is not None and run.workflow not in workflows:
                continue
            if not wanted or wanted <= run.extras().attributes.items():
                yield run
                if limit is not None and not (limit := limit - 1):
                    return
        if len(rows) < page:
            if floor <= since:
                return
            before = floor, ""
        paces[turn] = (began - before[0]) / page
        if paces[turn] == max(paces):
            sizes[turn] = min(bounds.LISTING_PAGE_RUNS, page * 2)


async def _page(
    store: Store, query: str, parameters: dict[str, Any], before: tuple[int, str], size: int
) -> tuple[list[RunRow], int]:
    """With the time down to which the query looks. One that skips runs must stop somewhere."""
    where = {"before": before[0], "before_id": before[1], "limit": size, **parameters}
    if query == "runs_listed_with_attribute":
        stretch = {"groups": where["groups"], "before": before[0], "reach": size * _SKIPPED_PER_ROW}
        ((where["floor"],),) = await store.read("listed_floor", **stretch)
    return await store.rows(RunRow, query, **where), where.get("floor", 0)


async def with_failures(
    store: Store, found: AsyncIterator[RunRow]
) -> AsyncIterator[tuple[RunRow, Failure | None]]:
    """Each run, with what failed or stalled it."""
    while True:
        page: list[RunRow] = []
        while len(page) < bounds.LISTING_ENDINGS and (run := await anext(found, None)):
            page.append(run)
        failures = await reading.failures(store, page)
        for each in page:
            yield each, failures.get(each.id)
        if len(page) < bounds.LISTING_ENDINGS:
            return


async def _indexes(
    store: Store,
    statuses: tuple[RunStatus, ...],
    workflows: Collection[str] | None,
    key: str | None,
    attributes: dict[str, str],
    parent: str | None,
) -> list[tuple[str, dict[str, Any]]]:
    if key is not None:
        return [("runs_with_key", {"key": key})]
    found = [("runs_with_attribute", {"key": k, "value": v}) for k, v in attributes.items()]
    if parent is not None:
        found.append(("runs_with_parent", {"parent": parent}))
    if found and workflows is None and statuses == STATUSES:
        return found
    names = await _workflows_among(store, statuses) if workflows is None else workflows
    # Every name under every status, as a run may move on before it is read.
    groups = {"groups": as_list([(status, name) for status in statuses for name in names])}
    if attributes:
        return [*found, ("runs_listed_with_attribute", groups | found[0][1])]
    return [*found, ("runs_listed", groups)]


async def _workflows_among(store: Store, statuses: tuple[RunStatus, ...]) -> list[str]:
    # In the order of a run's life, so that one which moves on meanwhile is still met.
    names = [name for status in statuses for name in await workflows_with(store, status)]
    return list(dict.fromkeys(names))
