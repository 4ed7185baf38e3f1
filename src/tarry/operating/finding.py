"""Finding runs, by an id or by filters as a person types them."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tarry.client.info import RunFacts, facts_of
from tarry.errors import RunNotFoundError, UsageError, WorkflowRunFailedError
from tarry.model import bounds, events, limits
from tarry.model.events import RunStatus
from tarry.model.failure import Failure
from tarry.operating.values import display, display_failure
from tarry.store import listing, reading
from tarry.store.rows import RunRow
from tarry.store.secrecy.keys import MissingKeyError
from tarry.store.sql import as_list
from tarry.store.store import Store

UNFINISHED: tuple[RunStatus, ...] = ("pending", "running", "stalled", "paused")
_CANDIDATES = 4


@dataclass(frozen=True, kw_only=True)
class RunView(RunFacts):
    error: dict[str, Any] | None  # its type and the start of its message, in a list of runs
    terminated: bool  # which its status calls cancelled
    worker_id: str | None  # of the worker that has it in memory
    event_count: int

    @classmethod
    def of(cls, run: RunRow, ending: events.Event | None = None) -> "RunView":
        stall = run.extras().stall if run.status == "stalled" else None
        failure = getattr(stall or ending, "failure", None) if run.status != "cancelled" else None
        return cls(
            *facts_of(run),
            error=failure and display_failure(failure, brief=True),
            terminated=getattr(ending, "terminated", False),
            worker_id=run.owner,
            event_count=run.length,
        )

    @property
    def outcome(self) -> str:
        return "terminated" if self.terminated else self.status


async def views(store: Store, runs: list[RunRow]) -> list[RunView]:
    endings: dict[str, events.Event] = {}
    ids = [run.id for run in runs if run.status in ("failed", "cancelled")]
    for first in range(0, len(ids), bounds.LISTING_ENDINGS):
        with suppress(MissingKeyError):  # the runs can be listed without it
            endings |= await reading.endings(store, ids[first : first + bounds.LISTING_ENDINGS])
    return [RunView.of(run, endings.get(run.id)) for run in runs]


async def starting_with(store: Store, prefix: str, limit: int) -> list[RunRow]:
    """The runs whose ids start so, in either case."""
    first, last = listing.prefix_range(limits.check_name("run id", prefix.strip()).upper())
    return await store.rows(RunRow, "runs_between", first=first, last=last, limit=limit)


async def find(store: Store, prefix: str) -> RunRow:
    found = await starting_with(store, prefix, _CANDIDATES + 1)
    if not found:
        raise RunNotFoundError(prefix.strip())
    if len(found) > 1:
        some = ", ".join(run.id for run in found[:_CANDIDATES])
        more = " and more" if len(found) > _CANDIDATES else ""
        raise UsageError(f"Several runs start with {prefix.strip()!r}: {some}{more}.")
    return found[0]


class Filters(Struct, kw_only=True):
    status: RunStatus | None = None
    workflow: str | None = None
    key: str | None = None
    attributes: dict[str, str] = {}
    parent: str | None = None  # its id, or the start of that
    since: int | None = None
    until: int | None = None

    @property
    def goes_by_failure(self) -> bool:
        """The plain list of failed runs has the latest to fail first, however old that is."""
        return replace(self, workflow=None) == Filters(status="failed")

    def tidied(self) -> "Filters":
        pairs = [
            (key, value) if value or "=" not in key else key.split("=", 1)
            for key, value in self.attributes.items()
        ]
        return replace(
            self,
            workflow=self.workflow and self.workflow.strip(),
            key=self.key and (self.key.strip() or self.key),
            attributes={key.strip(): value.strip() for key, value in pairs},
        )


async def as_meant(store: Store, typed: Filters) -> Filters:
    """Without stray spaces, and with `key=value` taken apart, unless runs match them as typed."""
    tidied = typed.tidied()
    if tidied != typed:
        async for _ in matching(store, replace(typed, status=None), limit=1):
            return typed
    return tidied


async def matching(
    store: Store,
    filters: Filters,
    among: tuple[RunStatus, ...] = listing.STATUSES,
    *,
    limit: int | None = None,
    after: RunRow | None = None,
) -> AsyncIterator[RunRow]:
    """Newest first."""
    if filters.status not in (None, *listing.STATUSES):
        known = ", ".join(listing.STATUSES)
        raise UsageError(f"{filters.status!r:.80} is no status. Use one of {known}.")
    limits.check_attributes(filters.attributes, allow_reserved=True)
    limits.text_size("workflow name", filters.workflow or "")
    before = listing.NEWEST if filters.until is None else (filters.until, "")
    async for run in listing.runs(
        store,
        statuses=tuple(each for each in among if filters.status in (None, each)),
        workflows=None if filters.workflow is None else (filters.workflow,),
        key=None if filters.key is None else limits.check_name("start key", filters.key),
        attributes=filters.attributes,
        parent=None if filters.parent is None else (await find(store, filters.parent)).id,
        since=filters.since or 0,
        before=before if after is None else min(before, (after.created_at, after.id)),
        limit=limit,
    ):
        yield run


async def listed(
    store: Store, filters: Filters, limit: int, after: str | None = None
) -> list[RunView]:
    """`after` is the last run of an earlier list."""
    last = None if after is None else await find(store, after)
    if filters.goes_by_failure:
        return await views(store, await _last_to_fail(store, filters.workflow, limit, last))
    return await views(store, [r async for r in matching(store, filters, limit=limit, after=last)])


async def _last_to_fail(
    store: Store, workflow: str | None, limit: int, after: RunRow | None
) -> list[RunRow]:
    if after is not None and after.ended_at is None:
        raise UsageError(f"Run {after.id} is no longer among the failed. List them from the top.")
    limits.text_size("workflow name", workflow or "")
    names = await listing.workflows_with(store, "failed") if workflow is None else [workflow]
    before, before_id = listing.NEWEST if after is None else (after.ended_at, after.id)
    where = {"workflows": as_list(names), "before": before, "before_id": before_id}
    return await store.rows(RunRow, "last_to_fail", limit=limit, **where)


async def diverged(store: Store) -> AsyncIterator[RunRow]:
    """The runs that failed because the code no longer matched their logs, newest first."""
    async for run in listing.runs(store, statuses=("failed",)):
        if run.error_code == "REPLAY_DIVERGENCE":
            yield run


async def failed_by_deploy(store: Store) -> list[RunRow]:
    """The diverged runs, and the parents that failed because they awaited one of those."""
    found = [run async for run in diverged(store)]
    seen = {run.id for run in found}
    for run in found:
        if run.parent is not None and run.parent not in seen:
            with suppress(RunNotFoundError):
                ending = await reading.ending(store, run.parent)
                if isinstance(ending, events.RunFailed) and _stems_from(ending.failure, run.id):
                    found.append(await reading.run(store, run.parent))
                    seen.add(run.parent)
    return found


def _stems_from(failure: Failure, run_id: str) -> bool:
    if failure.name == WorkflowRunFailedError.__name__:
        return bool(display(failure.attributes.get("run_id")) == run_id)
    return any(_stems_from(each, run_id) for each in (failure.cause, *failure.members) if each)
