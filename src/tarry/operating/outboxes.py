"""The entries that an outbox could not deliver."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

from msgspec import Struct

from tarry.errors import TarryError, UsageError
from tarry.operating.values import as_text, display
from tarry.store.locations import Location, other_outboxes
from tarry.store.outbox import entries
from tarry.store.outbox.database import Outbox, ServesAnotherError
from tarry.store.outbox.entries import Entry, Message
from tarry.store.secrecy.keys import Keys
from tarry.store.store import Store


class Refused(Struct):
    outbox: str
    id: int
    created_at: str
    reason: str
    workflow: str | None
    token: str | None
    arguments: Any
    payload: Any


@asynccontextmanager
async def opened(store: Store, locations: Iterable[Location]) -> AsyncIterator[list[Outbox]]:
    """With the one in the store's own database. Each comes once, however its URL is spelt."""
    found: dict[object, Outbox] = {}
    charter = store.warden.edition.charter
    if (own := store.backend.outbox) is not None:
        with suppress(ServesAnotherError):
            found[await own.id_for(charter) or own] = own
    async with other_outboxes(store.backend, locations) as others:
        for outbox in others:
            if not await outbox.exists():
                raise UsageError(f"There is no outbox in {outbox.name}.")
            found.setdefault(await outbox.id_for(charter) or outbox, outbox)
        yield [*found.values()]


async def chosen(outboxes: list[Outbox], ids: Collection[int] | None) -> dict[Outbox, list[str]]:
    """The names of those refused entries, or with None of all."""
    found = {
        each: {e.id: e.name async for e in each.entries() if ids is None or e.id in ids}
        for each in outboxes
    }
    for id in ids or ():
        if (count := sum(id in names for names in found.values())) != 1:
            raise UsageError(
                f"{'More than one' if count else 'No'} outbox has a refused entry {id}."
            )
    return {each: [*names.values()] for each, names in found.items()}


async def refused(outbox: Outbox, keys: Keys, limit: int) -> list[Refused]:
    found: list[Refused] = []
    async for entry in outbox.entries():
        if len(found) >= limit:
            break
        found.append(_view(outbox.name, entry, keys))
    return found


def _view(outbox: str, entry: Entry, keys: Keys) -> Refused:
    plain = entry.workflow, entry.token, entry.arguments, entry.payload
    view = Refused(outbox, entry.id, entry.created_at, entry.refusal or "", *plain)
    if entry.message is not None:
        with suppress(TarryError):  # its reason says so, or the key is not at hand
            message = Message.from_bytes(entries.decrypted(keys, entry.message, entry.uid))
            if (run := message.run) is not None:
                view.workflow, view.arguments = (
                    run.template.workflow,
                    display(run.template.arguments, brief=True),
                )
            if (post := message.post) is not None:
                view.token, view.payload = post.token, display(post.payload, brief=True)
    return view


def brief(view: Refused) -> str:
    value = view.arguments if view.payload is None else view.payload
    return (value if isinstance(value, str) else as_text(value))[:200]
