"""The commands that remove runs: `delete` and `prune`."""

import click

from tarry.cli import output
from tarry.cli.acting import Choice, act, choosing
from tarry.cli.parameters import AGE, json_option, on_store, outbox_option
from tarry.errors import RunNotFoundError
from tarry.model import durations
from tarry.model.clock import to_datetime
from tarry.operating.acting import Order
from tarry.operating.outboxes import opened as all_outboxes
from tarry.store import deleting, pruning
from tarry.store.store import Store


@click.command(short_help="Remove ended runs for good.")
@choosing
@outbox_option
@on_store
async def delete(store: Store, choice: Choice, outboxes: tuple[str, ...]) -> int | None:
    """Remove ended runs and their descendants for good, but for detached ones."""
    async with all_outboxes(store, outboxes) as opened:
        try:
            outcome = await act(store, Order("delete", outboxes=opened), choice)
        except RunNotFoundError:
            if not choice.dry_run and await deleting.scrub(store):
                output.note("An earlier delete has now been cleared from the store's files.")
            raise
    if not choice.dry_run:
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
