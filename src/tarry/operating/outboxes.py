"""The entries that an outbox could not deliver."""

from contextlib import suppress
from typing import Any

from msgspec import Struct

from tarry.errors import TarryError
from tarry.operating.values import as_text, display
from tarry.store.outbox import entries
from tarry.store.outbox.database import Outbox
from tarry.store.outbox.entries import Entry, Message
from tarry.store.secrecy.keys import Keys


class Refused(Struct):
    outbox: str
    id: int
    created_at: str
    reason: str
    workflow: str | None
    token: str | None
    arguments: Any
    payload: Any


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
