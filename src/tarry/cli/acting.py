"""The commands that change runs: from `cancel` to `rewind`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import click

from tarry.cli import output
from tarry.cli.parameters import BAD_NEWS, TEXT, find_all, json_option, on_store
from tarry.client import reviving
from tarry.client.runs import get_run
from tarry.errors import EntityConflictError, RunNotFoundError, UsageError
from tarry.operating import runs
from tarry.store.rows import RunRow
from tarry.store.store import Store

_AT_ONCE = 50  # they share a commit

runs_argument = click.argument("prefixes", metavar="RUN...", nargs=-1, required=True)
_reason_option = click.option("--reason", type=TEXT, help="Recorded in the run's log.")


@click.command(short_help="Cancel runs, and let them clean up.")
@runs_argument
@_reason_option
@json_option
@on_store
async def cancel(
    store: Store, prefixes: tuple[str, ...], reason: str | None, as_json: bool
) -> int | None:
    """Cancel runs. Their running steps settle, and then their clean-up runs."""
    found = await find_all(store, prefixes)
    return await for_each(
        found, lambda run: get_run(run.id).cancel(reason=reason), "cancel requested", as_json
    )


@click.command()
@runs_argument
@_reason_option
@json_option
@on_store
async def terminate(
    store: Store, prefixes: tuple[str, ...], reason: str | None, as_json: bool
) -> int | None:
    """End runs now, with no clean-up, and free their tokens."""
    found = await find_all(store, prefixes)
    return await for_each(
        found, lambda run: get_run(run.id).terminate(reason=reason), "terminated", as_json
    )


@click.command(short_help="Revive failed runs, or try stalled ones now.")
@click.argument("prefixes", metavar="[RUN]...", nargs=-1)
@click.option("--diverged", is_flag=True, help="Every run that a bad deploy failed.")
@click.option("--force", is_flag=True, help="Even if steps ran after the failure.")
@json_option
@on_store
async def retry(
    store: Store, prefixes: tuple[str, ...], diverged: bool, force: bool, as_json: bool
) -> int | None:
    """Revive failed runs, from where each failure began, or try stalled runs now."""
    if bool(prefixes) == diverged:
        raise UsageError("Name the runs to retry, or give --diverged, but not both.")
    found = await (runs.failed_by_deploy(store) if diverged else find_all(store, prefixes))
    if not found:
        output.note("No run has failed by divergence.")
    if any(run.status == "stalled" for run in found):
        output.note("A stalled run stalls again, unless a worker's code can now go on with it.")
    # Newest first, so that a parent finds its child alive again.
    found.sort(key=lambda run: run.created_at, reverse=True)
    return await for_each(found, partial(reviving.retry, store, force=force), "revived", as_json)


@click.command(short_help="Hold runs until they are unpaused.")
@runs_argument
@click.option("--reason", type=TEXT, help="Shown while the run is paused.")
@json_option
@on_store
async def pause(
    store: Store, prefixes: tuple[str, ...], reason: str | None, as_json: bool
) -> int | None:
    """Hold runs. Their running steps finish, and payloads are kept for them."""
    found = await find_all(store, prefixes)
    return await for_each(found, lambda run: get_run(run.id).pause(reason), "paused", as_json)


@click.command()
@runs_argument
@json_option
@on_store
async def unpause(store: Store, prefixes: tuple[str, ...], as_json: bool) -> int | None:
    """Let paused runs go on."""
    found = await find_all(store, prefixes)
    return await for_each(found, lambda run: get_run(run.id).unpause(), "unpaused", as_json)


@click.command(short_help="Take a run back to just before an event.")
@click.argument("prefix", metavar="RUN")
@click.argument("seq", type=click.IntRange(0))
@click.option("--force", is_flag=True, help="Even if steps, children, sends or replies follow.")
@json_option
@on_store
async def rewind(store: Store, prefix: str, seq: int, force: bool, as_json: bool) -> int | None:
    """Have an ended, stalled or paused run go on from just before the event SEQ."""
    act = partial(reviving.rewind, store, seq=seq, force=force)
    return await for_each([await runs.find(store, prefix)], act, "rewound", as_json)


async def for_each(
    found: list[RunRow], act: Callable[[RunRow], Awaitable[None]], done: str, as_json: bool
) -> int | None:
    """One run's refusal does not stop the others, and what was done is told whatever happens."""
    refusals: dict[str, str | None] = {}

    async def attempt(run: RunRow) -> None:
        try:
            await act(run)
            refusals[run.id] = None
        except (EntityConflictError, RunNotFoundError) as error:
            refusals[run.id] = str(error)

    try:
        with output.progress(output.counted(len(found), "run"), len(found)) as advance:
            for first in range(0, len(found), _AT_ONCE):
                await asyncio.gather(*map(attempt, found[first : first + _AT_ONCE]))
                advance(len(refusals))
    finally:
        _report(refusals, done, as_json)
    return BAD_NEWS if any(refusals.values()) else None


def _report(refusals: dict[str, str | None], done: str, as_json: bool) -> None:
    if as_json:
        output.as_json(
            [{"run_id": key, "ok": not why, "error": why} for key, why in refusals.items()]
        )
        return
    for run_id, why in refusals.items():
        if why is None:
            output.line(f"{run_id} {done}")
        else:
            output.error(why)
