"""A run's earlier logs, and what a retry or a rewind has undone."""

from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tarry.errors import RunNotFoundError, UsageError
from tarry.model import events
from tarry.operating import timeline
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.store import Store


class Past(NamedTuple):
    log: int
    event: events.AnyEvent
    is_undone: bool


async def as_of(store: Store, run: RunRow, log: int) -> RunRow:
    """The row by which to read that log."""
    if log == run.log:
        return run
    ((length, size),) = await store.read("extent_of_log", run_id=run.id, log=log)
    if not length:
        why = "It has been pruned" if log < run.log else f"Its last is {run.log}"
        raise UsageError(f"Run {run.id} has no log {log}. {why}.")
    return replace(run, log=log, length=length, size=int(size))


async def with_undone(
    store: Store, run: RunRow, log: list[events.AnyEvent], room: int, *, is_undone: bool = False
) -> list[Past]:
    """The events in the order that they happened, with up to `room` of those that were undone."""
    found: list[Past] = []
    seen: set[object] = set()
    for event in log:
        if isinstance(event, events.RunRetried | events.RunRewound) and room > 0:
            with suppress(UsageError, RunNotFoundError):  # pruned
                undone = await _undone_by(store, run, event, room)
                room -= len(undone)
                found += undone
                seen = {_identity(each.event) for each in undone}
        if _identity(event) not in seen:  # a revival copies some of the later events
            found.append(Past(run.log, event, is_undone))
    return found


async def _undone_by(
    store: Store, run: RunRow, mark: events.RunRetried | events.RunRewound, room: int
) -> list[Past]:
    earlier = await as_of(store, run, mark.log - 1)
    if isinstance(mark, events.RunRewound):
        first = mark.to
    else:
        (ending,) = await reading.log_page(store, earlier, earlier.length - 1)
        first = (getattr(ending, "cut", None) or (ending.seq,))[0]
    undone = await timeline.read(store, earlier, first, timeline.fitting(earlier, room))
    return await with_undone(store, earlier, undone, room - len(undone), is_undone=True)


def _identity(event: events.AnyEvent) -> object:
    return event.type, event.time, getattr(event, "op", None), getattr(event, "resume_id", None)
