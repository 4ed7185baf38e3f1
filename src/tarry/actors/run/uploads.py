"""Storing a flush's large values ahead of it, with other runs' commits in between."""

import asyncio
from functools import partial
from typing import Any

from tarry.store import envelope, reading
from tarry.store.custody import Stale
from tarry.store.rules.flush import Flush
from tarry.store.rules.pieces import KeepPiece
from tarry.store.store import Store, resolve


def pieces_ahead_of(flush: Flush, store: Store) -> dict[str, memoryview]:
    """Those that have not yet gone ahead. The flush is told their digests."""
    if flush.sealer is not None:
        return {}
    flush.sealer = envelope.Sealer(store.warden.edition.cipher.secret)
    for event in (*flush.facts, *flush.starts, *([flush.closing.ending] if flush.closing else ())):
        for value in envelope.values_in(event):
            flush.sealer.seal(value)
    return {key: piece for each in flush.sealer.values() for key, piece in each.pieces.items()}


async def upload(store: Store, flush: Flush, pieces: dict[str, memoryview]) -> Any:
    """Gives the flush back, or else the store's answer to a piece that it did not keep."""
    stored = await reading.digests_stored(store, flush.fence.run_id, [*pieces])
    for digest in (each for each in pieces if each not in stored):
        answered: asyncio.Future[Stale | Exception | None] = store.loop.create_future()
        store.submit(KeepPiece(flush.fence, digest, pieces[digest]), partial(resolve, answered))
        if (answer := await answered) is not None:
            return answer
    return flush
