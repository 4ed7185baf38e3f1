"""What an operator does to runs, and what really came of it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from tarry.client import reviving
from tarry.client.runs import get_run
from tarry.errors import EntityConflictError, RunNotFoundError
from tarry.model.events import RunStatus
from tarry.operating import finding
from tarry.operating.finding import UNFINISHED, Filters
from tarry.store import deleting, reading
from tarry.store.outbox.database import Outbox
from tarry.store.rows import RunRow
from tarry.store.store import Store

Verb = Literal["cancel", "terminate", "retry", "pause", "unpause", "delete"]
FITS: dict[Verb, tuple[RunStatus, ...]] = {
    "retry": ("stalled", "failed"),
    "pause": ("pending", "running", "stalled"),
    "unpause": ("paused",),
    "cancel": UNFINISHED,
    "terminate": UNFINISHED,
    "delete": ("completed", "failed", "cancelled"),
}
TO_BE_TRIED = "is to be tried again"
_AT_ONCE = 50  # they share a commit


class Order(Struct):
    verb: Verb
    reason: str | None = None
    force: bool = False
    outboxes: Sequence[Outbox] = ()
    only: RunStatus | None = None  # the status for which the runs were chosen
    logs: Mapping[str, int] = {}  # the log that each run was on then, so that a retry is done once


class Outcome(Struct):
    run_id: str
    ok: bool
    outcome: str | None  # such as "terminated", or "was already cancelled"
    error: str | None = None


async def chosen(
    store: Store, verb: Verb, filters: Filters, limit: int | None = None
) -> dict[str, int]:
    """The matching runs that the action is for, newest first, each with its log's number."""
    runs = finding.matching(store, filters, FITS[verb], limit=limit)
    return {run.id: run.log async for run in runs}


async def on_each(store: Store, order: Order, ids: list[str]) -> AsyncIterator[Outcome]:
    """One run's refusal does not stop the others."""

    async def attempt(run_id: str) -> Outcome:
        try:
            return Outcome(run_id, True, await on_one(store, order, run_id))
        except (EntityConflictError, RunNotFoundError) as error:
            return Outcome(run_id, False, None, str(error))

    for first in range(0, len(ids), _AT_ONCE):
        some = map(attempt, ids[first : first + _AT_ONCE])
        outcomes = await asyncio.gather(*some, return_exceptions=True)
        for each in sorted(outcomes, key=lambda each: isinstance(each, BaseException)):
            if isinstance(each, BaseException):
                raise each
            yield each


async def on_one(store: Store, order: Order, run_id: str) -> str:
    if order.verb == "delete":
        with suppress(RunNotFoundError):  # it has gone with an ancestor
            row = await _as_chosen(store, order, run_id)
            await deleting.delete_rows(store, row, [*order.outboxes])
        return "deleted"
    row, run = await _as_chosen(store, order, run_id), get_run(run_id)
    match order.verb:
        case "retry":
            await reviving.retry(store, row, force=order.force)
            return TO_BE_TRIED if row.status == "stalled" else "revived"
        case "pause":
            pause = row.extras().pause
            await run.pause(order.reason)
            return "was already paused" if pause and not pause.waits_for else "paused"
        case "unpause":
            await run.unpause()
            return "unpaused" if row.status == "paused" else "was not paused"
    await (run.cancel if order.verb == "cancel" else run.terminate)(reason=order.reason)
    return await _how_it_stopped(store, order, row)


async def _as_chosen(store: Store, order: Order, run_id: str) -> RunRow:
    row = await reading.run(store, run_id)
    if order.only not in (None, row.status):
        raise EntityConflictError(f"Run {run_id} is no longer {order.only}, and was left alone.")
    if order.verb == "retry" and order.logs.get(run_id, row.log) != row.log:
        raise EntityConflictError(f"Run {run_id} has been retried since, and was left alone.")
    return row


async def _how_it_stopped(store: Store, order: Order, before: RunRow) -> str:
    if order.verb == "cancel" and before.ended_at is None:
        return "was already asked to cancel" if before.extras().cancel else "cancel requested"
    is_terminated = getattr(await reading.ending(store, before.id), "terminated", False)
    if is_terminated:
        return "terminated" if before.ended_at is None else "was already terminated"
    return "was already cancelled"
