"""`tarry outbox`: the tables' SQL, and the entries that were refused."""

from typing import Any

import click

from tarry.cli import output
from tarry.cli.parameters import json_option, limit_option, on_store, outbox_option
from tarry.errors import UsageError
from tarry.operating import outboxes as views
from tarry.store.outbox import tables
from tarry.store.outbox.database import Outbox
from tarry.store.store import Store

_ids_argument = click.argument("ids", metavar="[ID]...", type=int, nargs=-1)
_all_option = click.option("--all", "is_all", is_flag=True, help="Every refused entry.")


@click.group(short_help="Set up an outbox, and see to refused entries.")
def outbox() -> None:
    """Set up an outbox, and see to the entries that it could not deliver."""


@outbox.command()
@click.option("--dialect", type=click.Choice(["postgres", "sqlite"]), default="postgres")
def sql(dialect: Any) -> None:
    """Print the statements that make an outbox's tables."""
    click.echo("".join(f"{statement};\n" for statement in tables.creating(dialect)), nl=False)


@outbox.command()
@outbox_option
@limit_option
@json_option
@on_store
async def refused(store: Store, outboxes: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List the refused entries, each with its reason."""
    found: list[views.Refused] = []
    async with views.opened(store, outboxes) as opened:
        for each in _at_least_one(opened):
            found += await views.refused(each, store.warden.keys, limit - len(found))
    if as_json:
        output.as_json(found)
    elif found:
        rows = [(str(e.id), e.workflow, e.token, e.reason, views.brief(e)) for e in found]
        output.table(("ID", "WORKFLOW", "TOKEN", "REASON", "VALUE"), rows)
    else:
        output.note("No entry has been refused.")


@outbox.command()
@_ids_argument
@_all_option
@outbox_option
@on_store
async def retry(
    store: Store, ids: tuple[int, ...], is_all: bool, outboxes: tuple[str, ...]
) -> None:
    """Have refused entries delivered again."""
    async with views.opened(store, outboxes) as opened:
        chosen = await views.chosen(_at_least_one(opened), _named(ids, is_all))
        for each, names in chosen.items():
            await each.retry(names)
    output.line(f"Entries to be tried again: {sum(map(len, chosen.values())):,}.")


@outbox.command()
@_ids_argument
@_all_option
@outbox_option
@on_store
async def drop(store: Store, ids: tuple[int, ...], is_all: bool, outboxes: tuple[str, ...]) -> None:
    """Delete refused entries."""
    async with views.opened(store, outboxes) as opened:
        chosen = await views.chosen(_at_least_one(opened), _named(ids, is_all))
        for each, names in chosen.items():
            await each.settle(dict.fromkeys(names))
    output.line(f"Entries deleted: {sum(map(len, chosen.values())):,}.")


def _at_least_one(opened: list[Outbox]) -> list[Outbox]:
    if not opened:
        raise UsageError("A SQLite store has no outbox of its own. Name one with --outbox.")
    return opened


def _named(ids: tuple[int, ...], is_all: bool) -> tuple[int, ...] | None:
    if bool(ids) == is_all:
        raise UsageError("Name the entries by their ids, or give --all, but not both.")
    return ids or None
