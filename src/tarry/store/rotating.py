"""Rewriting, under the first key, what older keys or none have written."""

from collections.abc import AsyncIterator
from functools import partial

from tarry.errors import UsageError
from tarry.store import reading
from tarry.store.outbox.database import Outbox
from tarry.store.rows import TABLES, Row, Values
from tarry.store.rules.rewriting import Rewrite
from tarry.store.secrecy import keyring
from tarry.store.secrecy.cipher import private_places
from tarry.store.secrecy.keys import VARIABLE, Key
from tarry.store.store import Store

_ROWS_IN_A_COMMIT = 500


async def rotate(store: Store, outboxes: list[Outbox]) -> AsyncIterator[int]:
    """Gives the count of rows so far. It is safe beside workers, and to repeat."""
    if not (keys := store.warden.keys):
        raise UsageError(f"Set {VARIABLE} to the new key, and then any older ones.")
    if refusal := keyring.refusal(keys, store.warden.edition.charter, store.backend.name):
        raise refusal
    await store.amend(partial(keyring.rotating, keys))
    count = 0
    for table in (each for each in TABLES if each.private):
        async for page in reading.pages(store, table):
            older = [row for row in page if _is_older(table, row, keys[0])]
            await store.decrypted(table, older, strictly=True)  # a spoilt one is told of, and kept
            for first in range(0, len(older), _ROWS_IN_A_COMMIT):
                rows = older[first : first + _ROWS_IN_A_COMMIT]
                await store.call(Rewrite([table(*values) for values in rows]))
            yield (count := count + len(older))
    for outbox in outboxes:
        yield (count := count + await outbox.rewrite(keys))
    await store.amend(partial(keyring.rotated, keys))
    await store.backend.scrub()


def _is_older(table: type[Row], row: Values, key: Key) -> bool:
    values = (row[place] for place, _ in private_places(table, table.__struct_fields__))
    return any(
        each is not None and not each.startswith(key.prefix) and table.is_private(each)
        for each in values
    )
