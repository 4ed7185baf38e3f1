"""Resuming a hook with JSON, for a sender who does not have the payload's class."""

from typing import Any

from tarry.actors.sends import NO_SHAPE
from tarry.client import connection, sending
from tarry.client.sending import Hook
from tarry.codec import encoding, typed_in
from tarry.errors import HookNotFoundError
from tarry.model import durations, limits
from tarry.model.durations import Duration
from tarry.operating import hooks
from tarry.store import reading
from tarry.store.rules.sending import Send


def request(token: str, payload: Any, resume_id: str | None) -> Send:
    """Needs an open client."""
    return sending.request(token, encoding.encode(payload, "payload"), NO_SHAPE, resume_id)


async def resume(
    token: str, payload: Any, resume_id: str | None = None, wait: Duration | None = None
) -> tuple[Hook, str]:
    """Delivers parsed JSON through the open client, if it fits the hook's schema. Gives its id."""

    async def schema(client: connection.Client) -> dict[str, Any] | None:
        return await hooks.schema_of(client.store, await reading.token(client.store, token))

    async def send() -> tuple[Hook, str]:
        checked = typed_in.checked(payload, await connection.on_client(schema))
        made = request(token, checked, resume_id)
        return await sending.resume(made), made.resume_id

    limits.check_name("token", token)
    if wait is not None:
        durations.parse(wait)
    try:  # at once, as a true repeat succeeds though its hook is gone
        return await send()
    except HookNotFoundError:
        if wait is None:
            raise
    await sending.get_hook_by_token(token, wait)
    return await send()
