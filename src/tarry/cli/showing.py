"""`tarry show`: one run's status, what it waits for, and its timeline."""

from collections.abc import Iterator
from typing import Any

import click
import msgspec

from tarry.cli import output
from tarry.cli.output import Cell, cell
from tarry.cli.parameters import json_option, on_store
from tarry.operating import finding, history, runs, timeline
from tarry.operating.timeline import EventView
from tarry.operating.values import as_text
from tarry.operating.waits import Wait
from tarry.store.store import Store

_WAITS = {
    "worker": "a worker that has {subject}, since {since}",
    "start": "its delayed start, at {until}",
    "cancel": "its cancellation to finish, since {since}",
    "hook": "a payload for the token {subject}, since {since}",
    "step": "the step {subject}, since {since}",
    "cut_off": "a worker to retry or fail the step {subject}, whose worker has gone",
    "retry": "another attempt of the step {subject}, at {until}",
    "run": "the run {subject}, since {since}",
    "timer": "a timer, due {until}",
    "limit": "the limit {limit}, since {since}",
    "slot": "a slot in the queue {queue} for the step {subject}, since {since}",
}


@click.command(short_help="Print a run, and what it is waiting for.")
@click.argument("run")
@click.option("--limit", type=click.IntRange(0), default=100, help="How many events to show.")
@click.option(
    "--from", "first", type=click.IntRange(0), metavar="SEQ", help="Start there, not near the end."
)
@click.option("--log", type=click.IntRange(0, 2**62), help="Show the events of that earlier log.")
@click.option("--full", is_flag=True, help="Cut no value short, and give steps' tracebacks.")
@json_option
@on_store
async def show(
    store: Store,
    run: str,
    limit: int,
    first: int | None,
    log: int | None,
    full: bool,
    as_json: bool,
) -> None:
    """Print a run's status, result and timeline, and what it is waiting for."""
    row = await finding.find(store, run)
    brief = not (full or as_json)
    summary = await runs.summary(store, row, brief=brief)
    row = await history.as_of(store, row, row.log if log is None else log)
    events = await timeline.page(store, row, first, limit, brief=brief)
    if as_json:
        fields = msgspec.to_builtins(summary)
        output.as_json(fields.pop("run") | fields | {"events": events})
        return
    output.table(None, [(label, value) for label, value in _facts(summary) if value is not None])
    if summary.error and "\n" in summary.error["traceback"].strip():  # else it says nothing more
        output.line()
        for text in output.escape_lines(summary.error["traceback"]):
            output.line(f"    {text}")
    if events:
        output.line()
        output.table(("SEQ", "TIME", "EVENT", "DETAILS"), map(_event_row, events))
    if events and len(events) < row.length:
        shown = f"Events {events[0].seq} to {events[-1].seq} of {row.length:,}"
        output.note(f"{shown}. For others, use --from and --limit.")


def _facts(summary: runs.Summary) -> Iterator[tuple[str, Cell]]:
    run = summary.run
    yield from [("Run", run.run_id), ("Workflow", run.workflow), ("Status", run.outcome)]
    if stall := summary.stall:
        yield "Stalled", stall.since
        yield from [("Cause", stall.cause), ("Builds", stall.builds)]
        yield from [("What to do", stall.advice), ("Fails at", stall.fails_at)]
    if pause := summary.pause:
        yield from [("Paused", pause.since), ("Paused as", pause.reason)]
    for wait in summary.waiting_for[: runs.MOST_WAITS]:
        yield "Waiting for", _describe(wait)
        if wait.checkpoint is not None:
            yield "Its checkpoint", as_text(wait.checkpoint)
    if len(summary.waiting_for) > runs.MOST_WAITS:
        yield "Waiting for", "more, which --json lists"
    if summary.looked_from:
        yield "Not listed", f"steps, timers and runs awaited before event {summary.looked_from}"
    yield from [("Created", run.created_at), ("Ended", run.ended_at), ("Worker", run.worker_id)]
    yield from [("First build", run.first_build), ("Last build", run.last_build)]
    yield from [("Key", run.key), ("Parent", run.parent_run_id)]
    if summary.first_log < summary.log:
        yield "Earlier logs", f"{summary.first_log} to {summary.log - 1}, which --log shows"
    yield "Attributes", pairs(run.attributes) or None
    yield "Arguments", as_text(summary.arguments)
    if run.status == "completed":
        yield "Result", as_text(summary.result)
    if summary.state is not None:
        yield "State", as_text(summary.state)
    if error := summary.error:
        yield from [("Error", f"{error['type']}: {error['message']}"), ("Code", run.error_code)]
    yield "Terminated as" if run.terminated else "Cancelled as", summary.cancel_reason
    if summary.untaken:
        yield "Not taken", output.counted(summary.untaken, "payload")
    for event in summary.inbox:
        yield "In its inbox", f"{event.type} {_details(event)}"
    if (more := summary.inbox_count - len(summary.inbox)) > 0:
        yield "In its inbox", f"{more:,} more"
    for child in summary.children:
        yield "Child", f"{child.run_id} {child.workflow} {child.outcome}"
    if len(summary.children) == runs.LISTED:
        yield "Child", f"perhaps more: `tarry runs --parent {run.run_id}`"


def _describe(wait: Wait) -> str:
    limit = wait.limit if wait.per is None else f"{wait.limit} of {wait.per}"
    text = _WAITS[wait.kind].format(
        subject=wait.subject,
        since=cell(wait.since),
        until=cell(wait.until),
        limit=f"{limit} for the step {wait.subject}" if wait.subject else limit,
        queue=wait.queue,
    )
    return text if wait.certain else f"{text}, unless the body has cancelled it"


def _event_row(event: EventView) -> tuple[Cell, ...]:
    moment = f"{event.at:%Y-%m-%d %H:%M:%S}.{event.at.microsecond // 1000:03}Z"
    return str(event.seq), moment, event.type, _details(event)


def _details(event: EventView) -> str:
    return " ".join(filter(None, [event.subject, pairs(event.details)]))


def pairs(fields: dict[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in fields.items())
