"""Resuming a hook with JSON, for a sender who does not have the payload's class."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any
from uuid import UUID

from tarry import durations
from tarry.client import connection, sending
from tarry.client.sending import Hook
from tarry.codec import shapes, wire
from tarry.codec.typed import codec_for
from tarry.commands import Send
from tarry.durations import Duration
from tarry.errors import HookNotFoundError, TypeValidationError
from tarry.operating import hooks
from tarry.store import reading

_NO_SHAPE = "json"  # no hook's, so the store checks the payload against the hook's schema
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID}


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
        check_spelling(payload, found, "payload")
    return await sending.resume(send)


def check_spelling(value: Any, schema: dict[str, Any], path: str) -> None:
    """Refuses a typist's slips, which a class would drop or the run would skip."""
    if not schema.get("x-custom-validation"):
        for problem in _slips(value, schema, schema.get("$defs", {}), path):
            raise TypeValidationError(problem)


def _slips(value: Any, schema: dict[str, Any], defs: dict[str, Any], path: str) -> Iterator[str]:
    schema = shapes.resolve(schema, defs)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        possible = [each for each in options if value is None or each.get("type") != "null"]
        found = [next(_slips(value, each, defs, path), "") for each in possible]
        if found and all(found):
            yield found[0]
    elif isinstance(value, dict):
        yield from _field_slips(value, schema, defs, path)
    elif isinstance(value, list) and "items" in schema:
        for place, item in enumerate(value):
            yield from _slips(item, schema["items"], defs, f"{path}[{place}]")
    elif kind := _FORMATS.get(schema.get("format", "")):
        try:
            codec_for(kind).validate(value, path)
        except TypeValidationError as error:
            yield str(error)


def _field_slips(
    value: dict[str, Any], schema: dict[str, Any], defs: dict[str, Any], path: str
) -> Iterator[str]:
    fields = schema.get("properties", {})
    others = schema.get("additionalProperties", "properties" not in schema)
    for name, item in value.items():
        if isinstance(field := fields.get(name, others), dict):
            yield from _slips(item, field, defs, f"{path}.{name}")
        elif not field:
            yield f"{path} has no field {name!r:.80}. Its fields: {', '.join(fields) or 'none'}."
