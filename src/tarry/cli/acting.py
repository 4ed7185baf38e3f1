"""The commands that change runs: from `cancel` to `rewind`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from tarry.cli import output
from tarry.cli.parameters import BAD_NEWS, TEXT, filter_options, find_all, json_option, on_store
from tarry.client import reviving
from tarry.errors import EntityConflictError, RunNotFoundError, UsageError
from tarry.operating import acting, finding
from tarry.operating.acting import Order, Outcome
from tarry.operating.finding import Filters
from tarry.store.rows import RunRow
from tarry.store.store import Store

_reason_option = click.option("--reason", type=TEXT, help="Recorded in the run's log.")


class Choice(NamedTuple):
    prefixes: tuple[str, ...]
    filters: Filters
    dry_run: bool
    yes: bool
    as_json: bool


def choosing(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the ways to choose runs, as its argument `choice`."""

    @functools.wraps(command)
    def gathering(**given: Any) -> Any:
        return command(choice=Choice(*map(given.pop, Choice._fields)), **given)

    for option in (
        json_option,
        click.option("--yes", "-y", is_flag=True, help="With filters: do not ask first."),
        click.option("--dry-run", is_flag=True, help="Only list the runs."),
        filter_options,
        click.argument("prefixes", metavar="[RUN]...", nargs=-1),
    ):
        gathering = option(gathering)  # type: ignore[assignment]
    return gathering


@click.command(short_help="Cancel runs, and let them clean up.")
@choosing
@_reason_option
@on_store
async def cancel(store: Store, choice: Choice, reason: str | None) -> int | None:
    """Cancel runs. Their running steps settle, and then their clean-up runs."""
    return await act(store, Order("cancel", reason), choice)


@click.command()
@choosing
@_reason_option
@on_store
async def terminate(store: Store, choice: Choice, reason: str | None) -> int | None:
    """End runs now, with no clean-up, and free their tokens."""
    return await act(store, Order("terminate", reason), choice)


@click.command(short_help="Revive failed runs, or try stalled ones now.")
@choosing
@click.option("--diverged", is_flag=True, help="Every run that a bad deploy failed.")
@click.option("--force", is_flag=True, help="Even if steps ran after the failure.")
@on_store
async def retry(store: Store, choice: Choice, diverged: bool, force: bool) -> int | None:
    """Revive failed runs, from where each failure began, or try stalled runs now."""
    order = Order("retry", force=force)
    if not diverged:
        return await act(store, order, choice)
    if choice.prefixes or choice.filters != Filters():
        raise UsageError("Choose the runs to retry, or give --diverged, but not both.")
    if not (found := await finding.failed_by_deploy(store)):
        output.note("No run has failed by divergence.")
    return await _act_on(store, order, _in_order(order, found), choice)


@click.command(short_help="Hold runs until they are unpaused.")
@choosing
@click.option("--reason", type=TEXT, help="Shown while the run is paused.")
@on_store
async def pause(store: Store, choice: Choice, reason: str | None) -> int | None:
    """Hold runs. Their running steps finish, and payloads are kept for them."""
    return await act(store, Order("pause", reason), choice)


@click.command()
@choosing
@on_store
async def unpause(store: Store, choice: Choice) -> int | None:
    """Let paused runs go on."""
    return await act(store, Order("unpause"), choice)


@click.command(short_help="Take a run back to just before an event.")
@click.argument("prefix", metavar="RUN")
@click.argument("seq", type=click.IntRange(0))
@click.option("--force", is_flag=True, help="Even if steps, children, sends or replies follow.")
@json_option
@on_store
async def rewind(store: Store, prefix: str, seq: int, force: bool, as_json: bool) -> int | None:
    """Have an ended, stalled or paused run go on from just before the event SEQ."""
    run = await finding.find(store, prefix)
    try:
        await reviving.rewind(store, run, seq, force=force)
    except (EntityConflictError, RunNotFoundError) as error:
        return _report([Outcome(run.id, False, None, str(error))], as_json)
    return _report([Outcome(run.id, True, "rewound")], as_json)


async def act(store: Store, order: Order, choice: Choice) -> int | None:
    if bool(choice.prefixes) == (choice.filters != Filters()):
        raise UsageError(f"Name the runs to {order.verb}, or give filters, but not both.")
    if choice.prefixes:
        runs = await find_all(store, choice.prefixes)
        if choice.dry_run:
            runs = [run for run in runs if _is_for(order.verb, run)]
        return await _act_on(store, order, _in_order(order, runs), choice)
    filters = await finding.as_meant(store, choice.filters)
    order.logs, order.only = await acting.chosen(store, order.verb, filters), filters.status
    if not choice.dry_run:
        _confirm(order.verb, len(order.logs), choice.yes)
    return await _act_on(store, order, [*order.logs], choice)


def _is_for(verb: acting.Verb, run: RunRow) -> bool:
    if not (fits := run.status in acting.FITS[verb]):
        output.note(f"Run {run.id} is {run.status}, so it is not one to {verb}.")
    return fits


def _deed(verb: str, count: int) -> str:
    family = ", with any descendants" if verb == "delete" and count else ""
    return f"{verb} {output.counted(count, 'run')}{family}"


def _in_order(order: Order, runs: list[RunRow]) -> list[str]:
    if order.verb == "retry":  # newest first, so that a parent finds its child alive again
        runs = sorted(runs, key=lambda run: run.created_at, reverse=True)
    return [run.id for run in runs]


def _confirm(verb: str, count: int, is_sure: bool) -> None:
    what = _deed(verb, count)
    if not count:
        output.note(f"No run that matches is one to {verb}.")
    elif is_sure:
        output.note(f"Going to {what}.")
    elif not sys.stdin.isatty():
        raise UsageError(f"This would {what}, and there is no terminal to ask at. Add --yes.")
    else:
        click.confirm(f"{what.capitalize()}?", abort=True, err=True)


async def _act_on(store: Store, order: Order, ids: list[str], choice: Choice) -> int | None:
    """What was done is told, whatever happens."""
    if choice.dry_run:
        output.note(f"Would {_deed(order.verb, len(ids))}.")
        return _report([Outcome(run_id, True, None) for run_id in ids], choice.as_json)
    outcomes: list[Outcome] = []
    try:
        with output.progress(output.counted(len(ids), "run"), len(ids)) as advance:
            async for outcome in acting.on_each(store, order, ids):
                outcomes.append(outcome)
                advance(len(outcomes))
    finally:
        code = _report(outcomes, choice.as_json)
    if any(each.outcome == acting.TO_BE_TRIED for each in outcomes):
        output.note("A stalled run stalls again, unless a worker's code can now go on with it.")
    return code


def _report(outcomes: list[Outcome], as_json: bool) -> int | None:
    if as_json:
        output.as_json(outcomes)
    for each in [] if as_json else outcomes:
        if each.error is None:
            output.line(" ".join(filter(None, [each.run_id, each.outcome])))
        else:
            output.error(each.error)
    return None if all(each.ok for each in outcomes) else BAD_NEWS
