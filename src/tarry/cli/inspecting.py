"""The commands that list and export: `runs`, `hooks`, `health` and `export`."""

import click

from tarry.cli import output, parameters
from tarry.cli.output import Cell
from tarry.cli.parameters import BAD_NEWS, TEXT, json_option, on_store
from tarry.cli.showing import pairs
from tarry.client import checking
from tarry.errors import HookNotFoundError, UsageError
from tarry.operating import arrivals
from tarry.operating import health as store_health
from tarry.operating import hooks as tokens
from tarry.operating.finding import Filters, RunView, as_meant, listed
from tarry.operating.values import as_text
from tarry.store.store import Store

_WORKER_HEADINGS = (
    *("WORKER", "STATE", "PROCESS", "BUILD", "RELEASE"),
    *("RESUMES", "STARTED", "RUNS", "QUEUES", "WORKFLOWS"),
)


@click.command()
@parameters.filter_options
@parameters.limit_option
@click.option("--after", metavar="RUN", help="Go on from the last run of an earlier list.")
@json_option
@on_store
async def runs(
    store: Store, filters: Filters, limit: int, after: str | None, as_json: bool
) -> None:
    """List runs, newest first."""
    found = await listed(store, await as_meant(store, filters), limit + 1, after)
    if as_json:
        output.as_json(found[:limit])
    elif not found:
        output.note("No runs match.")
    else:
        headings = ("RUN", "WORKFLOW", "STATUS", "CREATED", "ENDED", "ATTRIBUTES")
        has_errors = any(run.error for run in found[:limit])
        output.table((*headings, "ERROR" if has_errors else ""), map(_run_row, found[:limit]))
    if len(found) > limit:
        output.note(f"There are more: add --after {found[limit - 1].run_id}, or raise --limit.")


def _run_row(run: RunView) -> tuple[Cell, ...]:
    error = "" if run.error is None else "{type}: {message}".format_map(run.error)
    facts = run.run_id, run.workflow, run.outcome, run.created_at, run.ended_at
    return *facts, pairs(run.attributes), error


@click.command(short_help="List the tokens in use, or look into one.")
@click.argument("token", required=False, type=parameters.name("token"))
@click.option("--prefix", type=TEXT, help="Only tokens that start so.")
@parameters.limit_option
@click.option(
    "--after", type=TEXT, metavar="TOKEN", help="Go on from an earlier list's last token."
)
@click.option(
    "--id",
    "resume_id",
    type=parameters.name("resume id"),
    help="Say whether the payload with this resume id reached TOKEN.",
)
@json_option
@on_store
async def hooks(
    store: Store,
    token: str | None,
    prefix: str | None,
    limit: int,
    after: str | None,
    resume_id: str | None,
    as_json: bool,
) -> int | None:
    """List the tokens in use, or give one TOKEN's owners and held payloads."""
    if token is None:
        if resume_id is not None:
            raise UsageError("--id needs a TOKEN.")
        await _list_hooks(store, prefix or "", after, limit, as_json)
    elif prefix is not None or after is not None:
        raise UsageError("Give either a TOKEN, or --prefix and --after.")
    elif resume_id is not None:
        return await _show_arrival(store, token, resume_id, as_json)
    else:
        await _show_token(store, token, limit, as_json)
    return None


async def _list_hooks(
    store: Store, prefix: str, after: str | None, limit: int, as_json: bool
) -> None:
    found = await tokens.in_use(store, prefix, after=after, limit=limit + 1)
    if as_json:
        output.as_json(found[:limit])
    elif not found:
        output.note("No tokens in use match.")
    else:
        _hook_table(found[:limit])
    if len(found) > limit:
        output.note("There are more: add --after with the last token, or raise --limit.")


def _hook_table(found: list[tokens.HookView]) -> None:
    headings = ("TOKEN", "STATE", "RUN", "SINCE", "HELD", "METADATA")
    output.table(headings, map(_hook_row, found))


def _hook_row(hook: tokens.HookView) -> tuple[Cell, ...]:
    metadata = "" if hook.metadata is None else as_text(hook.metadata)
    return hook.token, hook.state, hook.run_id, hook.created_at, hook.held_count, metadata


async def _show_token(store: Store, token: str, limit: int, as_json: bool) -> None:
    view = await tokens.token(store, token, limit=limit)
    if view is None:
        raise HookNotFoundError(token)
    if as_json:
        output.as_json(view)
        return
    _hook_table([view.hook])
    if view.hook.state == "retained":
        output.line(f"It is retained until {output.cell(view.hook.retain_until)}.")
    if view.owners:
        output.line()
        output.table(("OWNER", "SINCE"), [(each.run_id, each.created_at) for each in view.owners])
    if view.held:
        output.line()
        output.table(
            ("HELD RESUME ID", "ACCEPTED", "EXPIRES", "PAYLOAD"),
            [(e.resume_id, e.accepted_at, e.expires_at, as_text(e.payload)) for e in view.held],
        )


async def _show_arrival(store: Store, token: str, resume_id: str, as_json: bool) -> int | None:
    arrival = await arrivals.of(store, token, resume_id)
    if as_json:
        output.as_json(arrival)
    elif arrival.state == "skipped":
        output.line(f"It was accepted, and run {arrival.run_id} skipped it: {arrival.reason}")
    elif arrival.state == "untaken":
        output.line(f"It was accepted, but run {arrival.run_id} never took it.")
    elif arrival.state == "rewound":
        output.line(f"A rewind has left it for the next hook of run {arrival.run_id} to judge.")
    elif arrival.run_id is not None:
        output.line(f"It was accepted for run {arrival.run_id}.")
    elif arrival.accepted:
        output.line("It was accepted, and is held for the token's next hook.")
    else:
        output.line("It has not arrived, or has expired, or its run was pruned.")
    return BAD_NEWS if arrival.state in ("unknown", "skipped", "untaken") else None


@click.command(short_help="Print the workers, the backlog and the stalled runs.")
@json_option
@on_store
async def health(store: Store, as_json: bool) -> int | None:
    """Print the workers and the backlog. Exit 1 if a run is stalled, or work has no worker."""
    report = await store_health.health(store)
    if as_json:
        output.as_json(report)
    else:
        _print_health(report)
    return None if report.healthy else BAD_NEWS


def _print_health(report: store_health.StoreHealth) -> None:
    def bounded(count: int) -> str:
        return f"{count:,}{'+' if count == report.count_limit else ''}"

    output.line(f"Store: {report.store}")
    output.line("Runs: " + ", ".join(f"{bounded(n)} {status}" for status, n in report.runs.items()))
    output.line()
    if report.workers:
        output.table(
            _WORKER_HEADINGS,
            [
                (
                    *(
                        each.worker_id,
                        each.state,
                        f"{each.host}:{each.pid}",
                        each.build,
                        each.release,
                    ),
                    *(f"v{each.resume_version}", each.started_at, bounded(each.runs)),
                    " ".join(each.queues),
                    " ".join(each.workflows),
                )
                for each in report.workers
            ],
        )
    else:
        output.line("No workers.")
    if report.backlog:
        output.line()
        output.table(
            ("WORKFLOW", "UNFINISHED", "STALLED", "DUE", "DUE SINCE", "WORKERS"),
            [
                (
                    e.workflow,
                    *map(bounded, (e.unfinished, e.stalled, e.due)),
                    e.oldest_due,
                    e.workers,
                )
                for e in report.backlog
            ],
        )
    if report.queues:
        output.line()
        rows = [(e.queue, bounded(e.waiting), e.next_since, e.workers) for e in report.queues]
        output.table(("QUEUE", "WAITING FOR A SLOT", "THE NEXT SINCE", "WORKERS"), rows)
    for each in report.queues:
        if each.unserved:
            output.line()
            steps = ", ".join(each.unserved)
            output.line(f"The queue {each.queue} has work, and no live worker for: {steps}")
    if report.stranded:
        output.line()
        output.line(f"No live worker can take the runs of: {', '.join(report.stranded)}")
    for workflow, stall in report.stalls.items():
        output.line()
        output.line(f"Runs of {workflow} are stalled. The newest is {stall.run_id}:")
        for text in (stall.cause, stall.builds, stall.advice):
            output.line(f"  {text}")


@click.command(short_help="Print runs' logs, for replay in tests.")
@click.argument("prefixes", metavar="RUN...", nargs=-1, required=True)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)  # it is JSON anyway
@on_store
async def export(store: Store, prefixes: tuple[str, ...]) -> None:
    """Print runs' logs for tarry.testing.replay(), one JSON object a line."""
    for run in await parameters.find_all(store, prefixes):
        output.as_json(await checking.export(store, run))
