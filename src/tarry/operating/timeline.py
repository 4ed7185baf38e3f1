"""A run's events, a page at a time, described for display."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from tarry.errors import SerializationError
from tarry.model import events
from tarry.model.clock import to_datetime
from tarry.operating.values import display, display_failure
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.store.store import Store

MOST_BYTES = 8 * 2**20
# The fields of events that are shown, by how. Seeds and bookkeeping are not.
_SUBJECTS = ("token", "workflow", "run_id", "name")
_VALUES = ("arguments", "result", "payload", "value", "answer")
_TIMES = ("deadline", "retry_at", "scheduled_for")
_IF_SET = (
    *("attempt", "resume_id", "resume_ids", "conflicting_run_id", "reason", "code", "attributes"),
    *("to", "asks", "skipped", "terminated", "untaken", "queue", "limit"),
)


class EventView(Struct):
    seq: int
    at: datetime
    type: str
    subject: str | None  # the step, token, workflow or awaited run
    op: int | None  # the same for all events of one step, timer or call
    hook_id: str | None  # the same for all events of one hook
    details: dict[str, Any]


def describe(event: events.AnyEvent, *, brief: bool = True) -> EventView:
    """With `brief`, long values are cut short and tracebacks left out."""
    details: dict[str, Any] = {}
    for name in _IF_SET:
        if value := getattr(event, name, None):
            details[name] = value
    for name in _TIMES:
        if (moment := getattr(event, name, None)) is not None:
            details[name] = to_datetime(moment).isoformat()
    for name in _VALUES:
        if (data := getattr(event, name, None)) is not None:
            details[name] = display(data, brief=brief)
    if isinstance(event, events.HookReceived) and event.taken is not None:
        details["payload"] = display(event.taken, brief=brief)  # it knows which parts are secret
    if isinstance(event, events.HookReceived) and event.skipped and event.problems:
        details["problems"] = event.problems
    if failure := getattr(event, "failure", None):
        details["error"] = display_failure(failure, brief=brief)
    if isinstance(event, events.AwaitedRunEnded):
        details |= {"ending": event.ending.type} | describe(event.ending, brief=brief).details
    subject = next((getattr(event, name) for name in _SUBJECTS if hasattr(event, name)), None)
    return EventView(
        event.seq,
        event.at,
        event.type,
        None if isinstance(event, events.CallMade) else subject,
        getattr(event, "op", None),
        getattr(event, "hook_id", None),
        details,
    )


def fitting(run: RunRow, count: int) -> int:
    """So many of its events, or fewer if they are large."""
    return max(1, min(count, MOST_BYTES * run.length // run.size))


async def read(store: Store, run: RunRow, first: int | None, limit: int) -> list[events.AnyEvent]:
    """Up to `limit` events from `first` on, or with None the last ones."""
    first = max(0, run.length - limit if first is None else first)
    found: list[events.AnyEvent] = []
    try:
        while len(found) < limit and first + len(found) < run.length:
            found += await reading.log_page(store, run, first + len(found))
    except SerializationError:  # the run is still worth showing
        found.append(events.Unreadable(first + len(found), run.created_at))
    return found[:limit]


async def page(
    store: Store, run: RunRow, first: int | None = None, limit: int = 100, *, brief: bool = True
) -> list[EventView]:
    """As `read`, described. For one event in full: `page(store, run, seq, 1, brief=False)`."""
    return [describe(event, brief=brief) for event in await read(store, run, first, limit)]
