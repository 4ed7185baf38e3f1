"""Reads that need no transaction."""

from collections.abc import AsyncIterator
from typing import cast

from tarry.errors import RunNotFoundError, SerializationError
from tarry.model import bounds
from tarry.model.events import AnyEvent, Ending, RunFailed, decode_events
from tarry.model.failure import Failure
from tarry.store import envelope
from tarry.store.rows import (
    LogRow,
    PieceRow,
    Row,
    RunRow,
    StateRow,
    TermsRow,
    TokenRow,
    Values,
    WorkerRow,
)
from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.store.tx.operations import PAGE, Load, first_key

_LONGEST_ROW = 256  # events, in any store: a page always reaches the end of its first row


async def run(store: Store, run_id: str) -> RunRow:
    for row in await store.rows(RunRow, "run", run_id=run_id):
        return row
    raise RunNotFoundError(run_id)


async def ending(store: Store, run_id: str) -> Ending | None:
    for row in await store.rows(LogRow, "run_ending", run_id=run_id):
        if not row.events:
            return None
        return cast(Ending, (await opened(store, run_id, decode_events(row.events)[-1:]))[0])
    raise RunNotFoundError(run_id)


async def state(store: Store, run_id: str) -> bytes | None:
    for row in await store.rows(StateRow, "state", run_id=run_id):
        return row.value
    await run(store, run_id)
    return None


async def failures(store: Store, runs: list[RunRow]) -> dict[str, Failure]:
    """Of those that have failed or are stalled, by id."""
    stalls = {run.id: run.extras().stall for run in runs if run.status == "stalled"}
    found = {run_id: stall.failure for run_id, stall in stalls.items() if stall is not None}
    ended = await endings(store, [run.id for run in runs if run.status == "failed"])
    return found | {key: end.failure for key, end in ended.items() if isinstance(end, RunFailed)}


async def endings(store: Store, run_ids: list[str]) -> dict[str, AnyEvent]:
    """Their large values are not opened."""
    rows = await store.rows(LogRow, "run_endings", runs=as_list(run_ids)) if run_ids else []
    return {row.run_id: decode_events(row.events)[-1] for row in rows if row.events}


async def registered_schema(store: Store, token: str, hook_id: str) -> str | None:
    """Of the payload class that a hook was created with."""
    rows = await store.read("schema_of_hook", token=token, hook_id=hook_id)
    return rows[0][0] if rows else None


async def token(store: Store, token: str) -> TokenRow | None:
    return next(iter(await store.rows(TokenRow, "token", token=token)), None)


async def counter(store: Store, name: str) -> int:
    return next((value for (value,) in await store.read("counter", name=name)), 0)


async def workers(store: Store) -> list[WorkerRow]:
    return [WorkerRow(*values) for values in await store.read("workers")]


async def terms(store: Store) -> AsyncIterator[TermsRow]:
    after = ""
    while rows := await store.read("terms", after=after, limit=bounds.LISTING_PAGE_ROWS):
        for values in rows:
            yield TermsRow(*values)
        if len(rows) < bounds.LISTING_PAGE_ROWS:
            return
        after = rows[-1][0]


async def digests_stored(store: Store, run_id: str, digests: list[str]) -> set[str]:
    rows = await store.read("digests_stored", run_id=run_id, digests=as_list(digests))
    return {digest for (digest,) in rows}


async def log_page(store: Store, run: RunRow, first: int) -> list[AnyEvent]:
    """Some of the events from `first` on, of the log as it stood when `run` was read."""
    if run.is_spoilt:
        raise SerializationError(f"The row of run {run.id} has been altered, and is refused.")
    rows = await store.rows(
        LogRow,
        "log_page",
        run_id=run.id,
        log=run.log,
        after=first,
        upto=min(first + max(bounds.LOG_PAGE_EVENTS, _LONGEST_ROW), run.length),
        limit=bounds.LOG_PAGE_EVENTS,
        bytes=bounds.LOG_PAGE_BYTES,
    )
    if not rows:  # pruned meanwhile
        raise RunNotFoundError(run.id)
    try:
        events = [
            event for row in rows for event in decode_events(row.events) if event.seq >= first
        ]
        if any(envelope.OPENING in row.events for row in rows):
            return await opened(store, run.id, events)
    except envelope.DAMAGE as error:
        raise SerializationError(
            f"The log of run {run.id} cannot be read from event {first} on: {error}"
        ) from None
    return events


async def opened(store: Store, run_id: str, events: list[AnyEvent]) -> list[AnyEvent]:
    """The events with their large values whole, up to the one that fills a page."""
    sealed: dict[int, list[str]] = {}
    room = bounds.LOG_PAGE_BYTES
    for place, event in enumerate(events):
        if envelopes := envelope.envelopes_in(event):
            sealed[place] = envelope.digests_in(envelopes)
            if (room := room - sum(each.size for each in envelopes)) <= 0:
                del events[place + 1 :]
                break
    if sealed:
        digests = {digest for each in sealed.values() for digest in each}
        rows = await store.rows(PieceRow, "pieces", run_id=run_id, digests=as_list(digests))
        if len(rows) < len(digests):  # pruned meanwhile
            raise RunNotFoundError(run_id)
        pieces = {row.digest: row for row in rows}
        for place in sealed:
            events[place] = envelope.opened(events[place], pieces)
    return events


async def log(store: Store, run: RunRow, first: int = 0) -> AsyncIterator[list[AnyEvent]]:
    while first < run.length:
        page = await log_page(store, run, first)
        first += len(page)
        yield page


async def pages(
    store: Store, table: type[Row], after: Values | None = None
) -> AsyncIterator[list[Values]]:
    """A whole table in the order of its keys, as it is stored."""
    after = after or first_key(table)
    while True:
        query, (parameters,) = Load(table, PAGE, [after]).as_search(store.clock.now)
        if not (rows := await store.read(query, **parameters)):
            return
        after = rows[-1][: table.key_width]
        yield rows


def next_chunk_count(count: int, values: list[bytes]) -> int:
    """For a stream's next page, from the last, as the chunks' sizes are not known beforehand."""
    fitting = bounds.STREAM_PAGE_BYTES // max(map(len, values), default=1)
    return max(1, min(bounds.STREAM_PAGE_CHUNKS, 4 * count, fitting))
