"""Resuming a hook with JSON, for a sender who does not have the payload's class."""

from typing import Any

from tarry.client import connection, sending
from tarry.client.sending import Hook
from tarry.codec import fitting, wire
from tarry.errors import HookNotFoundError
from tarry.model import durations
from tarry.model.durations import Duration
from tarry.operating import hooks
from tarry.store import reading
from tarry.store.rules.sending import Send

_NO_SHAPE = "json"  # no hook's, so the store checks the payload against the hook's schema


def request(token: str, payload: Any, resume_id: str | None = None) -> Send:
    """`payload` is parsed JSON. Needs an open client."""
    return sending.request(token, wire.encode(payload, "payload")[0], _NO_SHAPE, resume_id)


async def resume(
    token: str, payload: Any, resume_id: str | None = None, wait: Duration | None = None
) -> Hook:
    """Delivers parsed JSON through the open client, if it fits the hook's schema."""
    send = request(token, payload, resume_id)
    if wait is not None:
        durations.parse(wait)
    try:  # at once, as a true repeat succeeds though its hook is gone
        return await _send_checked(send, payload)
    except HookNotFoundError:
        if wait is None:
            raise
    await sending.get_hook_by_token(token, wait)
    return await _send_checked(send, payload)


async def _send_checked(send: Send, payload: Any) -> Hook:
    async def schema(client: connection.Client) -> dict[str, Any] | None:
        return await hooks.schema_of(client.store, await reading.token(client.store, send.token))

    if found := await connection.on_client(schema):
        fitting.check(payload, found, typed_in=True)
    return await sending.resume(send)
