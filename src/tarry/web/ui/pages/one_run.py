"""One run's page, and its actions."""

from urllib.parse import urlencode

from tarry.client import reviving
from tarry.errors import EntityConflictError
from tarry.model.clock import to_micros
from tarry.operating import finding, history, runs
from tarry.operating import timeline as log
from tarry.operating.acting import Verb
from tarry.operating.values import display
from tarry.store import reading
from tarry.store.rows import RunRow
from tarry.web.ui import timeline
from tarry.web.ui.axis import Axis
from tarry.web.ui.pages import resuming
from tarry.web.ui.pages import runs as many
from tarry.web.ui.visit import NotFoundError, Page, Redirect, Visit, whole_number

EVENTS = 200
CHILDREN = 20
_FORMS = 5


async def _row(visit: Visit) -> RunRow:
    return await finding.find(visit.store, visit.path["run_id"])


async def _chosen_log(visit: Visit, row: RunRow) -> RunRow:
    return await history.as_of(visit.store, row, _log_number(visit, row))


def _log_number(visit: Visit, row: RunRow) -> int:
    return whole_number("A log's", visit.text("log")) if visit.text("log") else row.log


def _unless_outdated(news: str, summary: runs.Summary) -> str:
    holds = {"stored": summary.inbox, "paused": summary.pause, "unpaused": not summary.pause}
    return news if holds.get(news, True) else ""


async def run(visit: Visit) -> Page | Redirect:
    store, found = visit.store, await finding.starting_with(visit.store, visit.path["run_id"], 2)
    if len(found) != 1:
        return await many.with_id(visit, visit.path["run_id"])
    summary = await runs.summary(store, found[0], brief=True)
    row, first = await _chosen_log(visit, found[0]), visit.text("from")
    start = min(whole_number("An event's", first), row.length - 1) if first else None
    events = await log.read(store, row, start, window := log.fitting(row, EVENTS))
    past = await history.with_undone(store, row, events, EVENTS)
    # A payload is dated when it was made, which may be long before the events around it.
    began, ended = past[0].event.time, max(each.event.time for each in past)
    is_current = row.log == summary.log
    if is_current and row.ended_at is None and events[-1].seq == row.length - 1:
        ended = max(ended, store.clock.now())
    waits = summary.waiting_for[: runs.MOST_WAITS]
    cut_off = {
        wait.op: to_micros(wait.since)
        for wait in summary.waiting_for
        if is_current and wait.kind == "cut_off" and wait.since
    }
    lanes = timeline.lanes(past, began, cut_off)
    tokens = [wait.subject for wait in waits if wait.kind == "hook" and wait.subject][:_FORMS]
    return Page(
        "run.html",
        summary=summary,
        run=summary.run,
        log=row.log,
        length=row.length,
        most_children=CHILDREN,
        waits=waits,
        forms={token: await resuming.form_for(store, token) for token in tokens},
        events=[log.describe(each) for each in events],
        window=window,
        lanes=lanes,
        axis=Axis(lanes, began, ended),
        done=_unless_outdated(visit.text("done"), summary),
    )


async def event(visit: Visit) -> Page:
    row = await _chosen_log(visit, await _row(visit))
    seq = whole_number("An event's", visit.path["seq"])
    for view in await log.page(visit.store, row, seq, 1, brief=False):
        return Page("event.html", run_id=row.id, event=view)
    raise NotFoundError(f"Run {row.id} has no event {seq}. Its last is {row.length - 1}.")


async def state(visit: Visit) -> Page:
    stored = await reading.state(visit.store, (await _row(visit)).id)
    return Page("value.html", title="State", value=display(stored))


async def act(verb: Verb, visit: Visit) -> Redirect:
    row = await _row(visit)
    (outcome,) = await many.carry_out(visit, verb, {row.id: _log_number(visit, row)})
    if outcome.error is not None:
        raise EntityConflictError(outcome.error)
    place = "/runs" if verb == "delete" else f"/runs/{row.id}"
    return Redirect(f"{place}?{urlencode({'done': outcome.outcome})}")


async def rewind(visit: Visit) -> Redirect:
    row = await _row(visit)
    if visit.text("log") != str(row.log):  # such as the same form, sent twice
        raise EntityConflictError(
            f"Run {row.id} has begun another log since. Close this, and look at it again."
        )
    seq, force = whole_number("An event's", visit.text("seq").strip()), visit.text("force") == "on"
    await reviving.rewind(visit.store, row, seq, force=force)
    return Redirect(f"/runs/{row.id}?done=rewound")
