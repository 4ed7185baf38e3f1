"""`tarry keys`: making and rotating encryption keys."""

import click

from tarry.cli import output
from tarry.cli.parameters import json_option, on_store, outbox_option
from tarry.operating.outboxes import opened as all_outboxes
from tarry.store import reading, rotating
from tarry.store.rows import OutboxRow
from tarry.store.secrecy.keys import new_key
from tarry.store.store import Store


@click.group(short_help="Make and rotate encryption keys.")
def keys() -> None:
    """Make and rotate the keys in $TARRY_ENCRYPTION_KEYS. The first encrypts, and all decrypt."""


@keys.command()
def new() -> None:
    """Print a new key. It is stored nowhere."""
    output.line(new_key())


@keys.command(short_help="Rewrite what older keys, or none, wrote.")
@outbox_option
@json_option
@on_store
async def rotate(store: Store, outboxes: tuple[str, ...], as_json: bool) -> None:
    """Encrypt with the first key all that older keys, or none, wrote. Workers may go on."""
    count = 0
    async with all_outboxes(store, outboxes) as opened:
        with output.tally() as show:
            async for count in rotating.rotate(store, opened):
                show(f"Rewritten {output.counted(count, 'row')}")
        charter = store.warden.edition.charter
        known = {row[0] async for page in reading.pages(store, OutboxRow) for row in page}
        left = len(known - {await each.id_for(charter) for each in opened})
    key_id = store.warden.keys[0].id
    if as_json:
        output.as_json({"rewritten": count, "key_id": key_id, "outboxes_left": left})
    else:
        output.line(f"Rewrote {output.counted(count, 'row')}. The store needs only key {key_id}.")
    if left:
        output.note(
            f"Outboxes of this store that were not rewritten: {left}. If they are still in use, "
            "run this with --outbox for each before you drop the older keys."
        )
