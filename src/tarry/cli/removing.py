"""The commands that remove runs: `delete` and `prune`."""

from contextlib import suppress

import click

from tarry.cli import output
from tarry.cli.acting import for_each, runs_argument
from tarry.cli.parameters import AGE, all_outboxes, find_all, json_option, on_store, outbox_option
from tarry.errors import RunNotFoundError
from tarry.model import durations
from tarry.model.clock import to_datetime
from tarry.store import deleting, pruning
from tarry.store.rows import RunRow
from tarry.store.store import Store


@click.command(short_help="Remove ended runs for good.")
@runs_argument
@outbox_option
@json_option
@on_store
async def delete(
    store: Store, prefixes: tuple[str, ...], outboxes: tuple[str, ...], as_json: bool
) -> int | None:
    """Remove ended runs and their descendants for good, but for detached ones."""

    async def delete_rows(run: RunRow) -> None:
        with suppress(RunNotFoundError):  # it has gone with an ancestor
            await deleting.delete_rows(store, run, opened)

    async with all_outboxes(store, outboxes) as opened:
        try:
            found = await find_all(store, prefixes)
        except RunNotFoundError:
            if await deleting.scrub(store):
                output.note("An earlier delete has now been cleared from the store's files.")
            raise
        outcome = await for_each(found, delete_rows, "deleted", as_json)
    await deleting.scrub(store)
    return outcome


@click.command(short_help="Delete old finished runs.")
@click.option(
    "--older-than",
    "age",
    type=AGE,
    required=True,
    help="How long ago a run must have ended, such as 30d.",
)
@click.option("--dry-run", is_flag=True, help="Only count.")
@outbox_option
@json_option
@on_store
async def prune(
    store: Store, age: str, dry_run: bool, outboxes: tuple[str, ...], as_json: bool
) -> None:
    """Delete finished runs, but for retained claims and what a live parent needs.

    The logs that other runs had left behind by then go too.
    """
    ended_before = max(0, store.clock.now() - durations.parse(age).micros)
    totals = pruning.Progress(0, 0, 0)
    async with all_outboxes(store, outboxes) as opened:
        with output.progress("Counting" if dry_run else "Pruning", 1) as advance:
            async for totals in pruning.prune(store, ended_before, dry_run=dry_run):
                advance(totals.fraction)
        await pruning.forget_records(store, [] if dry_run else opened)
    pruned, spared, cutoff = totals.pruned, totals.spared, to_datetime(ended_before)
    if as_json:
        output.as_json(
            {"pruned": pruned, "spared": spared, "ended_before": cutoff, "dry_run": dry_run}
        )
        return
    verb = "Would prune" if dry_run else "Pruned"
    output.line(f"{verb} {output.counted(pruned, 'run')} that ended before {output.cell(cutoff)}.")
    if spared:
        output.line(f"Spared {spared:,}, for a retained token or a parent that needs them.")
