"""What each page reads from the store."""

from urllib.parse import urlencode

from tarry.client.listing import list_runs
from tarry.errors import UsageError
from tarry.operating import health, hooks, runs
from tarry.operating import timeline as log
from tarry.store import listing
from tarry.store.rows import RunRow
from tarry.web.ui import actions, throughput, timeline
from tarry.web.ui.axis import Axis
from tarry.web.ui.visit import NotFoundError, Page, Redirect, Visit, event_number

ROWS = 50
EVENTS = 200
_EVENT_BYTES = 8 * 2**20
_FAILURES = 6
_WAITS = 20
_FORMS = 5


async def overview(visit: Visit) -> Page:
    store, period = visit.store, visit.text("period") or "1h"
    if period not in throughput.PERIODS:
        raise UsageError(f"The period is one of {', '.join(throughput.PERIODS)}.")
    return Page(
        "overview.html",
        health=await health.health(store),
        throughput=await throughput.read(store, throughput.PERIODS[period]),
        period=period,
        periods=throughput.PERIODS,
        failures=await runs.listed(store, statuses=("failed",), limit=_FAILURES),
    )


async def run_list(visit: Visit) -> Page | Redirect:
    if prefix := visit.text("id").strip():
        return Redirect(f"/runs/{(await runs.find(visit.store, prefix)).id}")
    filters = {name: visit.text(name) for name in ("status", "workflow", "key", "attr", "value")}
    if filters["value"] and not filters["attr"]:
        raise UsageError("To filter by an attribute's value, also name the attribute.")
    matching = list_runs(
        status=filters["status"] or None,  # type: ignore[arg-type]
        workflow=filters["workflow"] or None,
        key=filters["key"] or None,
        attributes={filters["attr"]: filters["value"]} if filters["attr"] else None,
        limit=ROWS + 1,
        after=visit.text("after") or None,
    )
    found = [each async for each in matching]
    return Page(
        "runs.html",
        runs=found[:ROWS],
        has_more=len(found) > ROWS,
        is_first="after" not in visit.given,
        filters=filters,
        query=urlencode({name: value for name, value in filters.items() if value}),
        statuses=listing.STATUSES,
        workflows=await throughput.workflows(visit.store),
    )


def _window(row: RunRow) -> int:
    """How many events one page shows: fewer if they are large."""
    return max(1, min(EVENTS, _EVENT_BYTES * row.length // row.size))


async def run(visit: Visit) -> Page:
    store = visit.store
    row = await runs.find(store, visit.path["run_id"])
    summary = await runs.summary(store, row, brief=True)
    first = min(event_number(visit.text("from")), row.length - 1) if visit.text("from") else None
    events = await log.read(store, row, first, _window(row))
    # A payload is dated when it was made, which may be long before the events around it.
    began, ended = events[0].time, max(each.time for each in events)
    if row.ended_at is None and events[-1].seq == row.length - 1:
        ended = max(ended, store.clock.now())
    lanes = timeline.lanes(events, began)
    waits = summary.waiting_for[:_WAITS]
    tokens = [wait.subject for wait in waits if wait.kind == "hook" and wait.subject][:_FORMS]
    return Page(
        "run.html",
        summary=summary,
        run=summary.run,
        log=row.log,
        most_children=runs.LISTED,
        waits=waits,
        forms={token: await actions.resume_form(store, token) for token in tokens},
        events=[log.describe(each) for each in events],
        window=_window(row),
        lanes=lanes,
        axis=Axis(lanes, began, ended),
        done=visit.text("done"),
    )


async def event(visit: Visit) -> Page:
    row = await runs.find(visit.store, visit.path["run_id"])
    seq = event_number(visit.path["seq"])
    for view in await log.page(visit.store, row, seq, 1, brief=False):
        return Page("event.html", run=runs.RunView.of(row), event=view)
    raise NotFoundError(f"Run {row.id} has no event {seq}. Its last is {row.length - 1}.")


async def hook_list(visit: Visit) -> Page:
    prefix, after = visit.text("prefix"), visit.given.get("after")
    found = await hooks.in_use(visit.store, prefix, after=after, limit=ROWS + 1)
    return Page(
        "hooks.html",
        hooks=found[:ROWS],
        has_more=len(found) > ROWS,
        is_first=after is None,
        prefix=prefix,
    )


async def token(visit: Visit) -> Page:
    if "token" not in visit.given:
        return Page("token.html", view=None)
    name = visit.text("token")
    view = await hooks.token(visit.store, name, limit=ROWS)
    if view is None:
        raise NotFoundError(f"No hook has claimed the token {name!r}, and nothing is held for it.")
    form = await actions.resume_form(visit.store, name)
    return Page("token.html", view=view, form=form, limit=ROWS)
