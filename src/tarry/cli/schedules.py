"""`tarry schedules` and `tarry schedule`: listing schedules, and acting on one."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

import click
from msgspec import to_builtins

from tarry.cli import output, parameters
from tarry.cli.output import Cell
from tarry.cli.parameters import MOMENT, TEXT, json_option, on_store
from tarry.client.runs import Run
from tarry.client.schedules import Schedule, ScheduleInfo, get_schedule, list_schedules
from tarry.model.clock import to_datetime
from tarry.store.store import Store

_id_argument = click.argument("name", metavar="ID", type=parameters.name("schedule id"))


@click.command(short_help="List the schedules.")
@click.option("--prefix", type=TEXT, help="Only those whose ids start so.")
@parameters.limit_option
@json_option
@on_store
async def schedules(store: Store, prefix: str | None, limit: int, as_json: bool) -> None:
    """List the schedules, by id."""
    found: list[ScheduleInfo] = []
    async with aclosing(list_schedules(prefix)) as listed:
        while len(found) <= limit and (info := await anext(listed, None)):
            found.append(info)
    if as_json:
        seconds = [each.every and each.every.total_seconds() for each in found]
        output.as_json([to_builtins(e) | {"every": s} for e, s in zip(found[:limit], seconds)])  # noqa: B905
    elif not found:
        output.note("No schedules match.")
    else:
        headings = ("SCHEDULE", "WORKFLOW", "TICKS", "OVERLAP", "NEXT", "LAST RUN")
        output.table(headings, map(_row, found[:limit]))
    if len(found) > limit:
        output.note("There are more: narrow --prefix, or raise --limit.")


def _row(info: ScheduleInfo) -> tuple[Cell, ...]:
    every = f"every {info.every}" if info.every else "(altered)"
    ticks = f"{info.cron} {info.timezone}" if info.cron else every
    next_at = "paused" if info.paused else info.next_at
    return info.id, info.workflow, ticks, info.overlap, next_at, info.last_run_id


@click.group(short_help="Pause, unpause, delete, trigger or backfill a schedule.")
def schedule() -> None:
    """Act on a schedule. ID is as `tarry schedules` has it."""


def _add_command(act: Callable[[Schedule], Awaitable[None]], done: str, text: str) -> None:
    @schedule.command(act.__name__, help=text)
    @_id_argument
    @json_option
    @on_store
    async def command(store: Store, name: str, as_json: bool) -> None:
        await act(get_schedule(name))
        output.as_json({"id": name, "ok": True}) if as_json else output.line(f"{name} {done}")


_add_command(Schedule.pause, "paused", "Start no runs until it is unpaused.")
_add_command(Schedule.unpause, "unpaused", "Go on from the next tick.")
_add_command(Schedule.delete, "deleted", "Delete it. Its runs go on.")


@schedule.command()
@_id_argument
@json_option
@on_store
async def trigger(store: Store, name: str, as_json: bool) -> None:
    """Start one run now, and print its id."""
    _print_runs([await get_schedule(name).trigger()], as_json)


@schedule.command(short_help="Start the runs that past ticks did not have.")
@_id_argument
@click.option("--since", type=MOMENT, required=True, help="A time in UTC, or as long ago.")
@click.option("--until", type=MOMENT, help="Only ticks before then.  [default: now]")
@click.option("--force", is_flag=True, help="Even if runs of those ticks may have been pruned.")
@json_option
@on_store
async def backfill(
    store: Store, name: str, since: int, until: int | None, force: bool, as_json: bool
) -> None:
    """Start a run for each past tick that has had none, and print their ids."""
    end = to_datetime(store.clock.now() if until is None else until)
    started = await get_schedule(name).backfill(to_datetime(since), end, force)
    _print_runs(started, as_json)
    if not started:
        output.note("No tick in that time is without a run.")


def _print_runs(runs: list[Run[object]], as_json: bool) -> None:
    if as_json:
        return output.as_json([{"run_id": run.run_id} for run in runs])
    for run in runs:
        output.line(run.run_id)
