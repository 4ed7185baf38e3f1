"""Reads that need no transaction."""

from collections.abc import AsyncIterator
from typing import cast

from tarry.errors import RunNotFoundError
from tarry.model import bounds
from tarry.model.events import AnyEvent, Ending, decode_events
from tarry.store.rows import RunRow, TokenRow, WorkerRow
from tarry.store.store import Store

_LONGEST_ROW = 256  # events, in any store: a page always reaches the end of its first row


async def run(store: Store, run_id: str) -> RunRow:
    for values in await store.read("run", run_id=run_id):
        return RunRow(*values)
    raise RunNotFoundError(run_id)


async def ending(store: Store, run_id: str) -> Ending | None:
    for (events,) in await store.read("run_ending", run_id=run_id):
        return None if events is None else cast(Ending, decode_events(events)[-1])
    raise RunNotFoundError(run_id)


async def token(store: Store, token: str) -> TokenRow | None:
    return next((TokenRow(*values) for values in await store.read("token", token=token)), None)


async def workers(store: Store) -> list[WorkerRow]:
    return [WorkerRow(*values) for values in await store.read("workers")]


async def log_page(store: Store, run: RunRow, first: int) -> list[AnyEvent]:
    """Some of the events from `first` on, of the log as it stood when `run` was read."""
    rows = await store.read(
        "log_page",
        run_id=run.id,
        log=run.log,
        after=first,
        upto=min(first + max(bounds.LOG_PAGE_EVENTS, _LONGEST_ROW), run.length),
        limit=max(1, min(bounds.LOG_PAGE_BYTES * run.length // run.size, bounds.LOG_PAGE_EVENTS)),
    )
    if not rows:  # pruned meanwhile
        raise RunNotFoundError(run.id)
    return [event for (data,) in rows for event in decode_events(data) if event.seq >= first]


async def log(store: Store, run: RunRow, first: int = 0) -> AsyncIterator[list[AnyEvent]]:
    while first < run.length:
        page = await log_page(store, run, first)
        first += len(page)
        yield page
