"""`tarry migrate`: bringing a store to this release's format."""

import asyncio

import click

from tarry.cli import output
from tarry.cli.parameters import json_option, store_option
from tarry.model.events import FORMAT
from tarry.store import formats
from tarry.store.locations import backend_for
from tarry.store.store import Store


@click.command(short_help="Bring a store to this release's format.")
@store_option
@json_option
def migrate(store: str | None, as_json: bool) -> None:
    """Bring a store to this release's format, in one transaction.

    It refuses while a worker of an older release is live. Older releases cannot use the store
    afterwards.
    """
    name, was = asyncio.run(_migrate(store))
    if as_json:
        output.as_json({"store": name, "was": was, "format": FORMAT})
    elif was == FORMAT:
        output.line(f"{name} already has format {FORMAT}.")
    else:
        output.line(f"Migrated {name} from format {was} to format {FORMAT}.")


async def _migrate(location: str | None) -> tuple[str, int]:
    store = Store(backend_for(location))
    await store.open(create=False, if_older=formats.read_as_it_is)
    try:
        if (was := store.backend.format) < FORMAT:
            await formats.migrate(store.backend)
    finally:
        await store.close()
    return store.backend.name, was
