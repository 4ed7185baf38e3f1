"""Who holds a token, who held it before, and what waits for its next hook."""

import json
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from tarry.model import limits
from tarry.model.clock import to_datetime
from tarry.model.events import HookReceived, decode_message
from tarry.operating.values import display
from tarry.store import listing, reading
from tarry.store.rows import HeldRow, PastHookRow, TokenRow
from tarry.store.store import Store

State = Literal["live", "retained", "reserved", "held", "ended"]
_HELD_BYTES = 8 * 2**20


class HookView(Struct):
    token: str
    state: State  # held: there is no hook, and posted payloads wait for one
    run_id: str | None  # the holder, or once it has ended the last one
    hook_id: str | None
    created_at: datetime | None
    retain_until: datetime | None
    is_webhook: bool
    metadata: Any
    held_count: int

    @classmethod
    def of(cls, row: TokenRow, now: int) -> "HookView":
        state = _state(row, now)
        has_hook = row.hook_id is not None and state not in ("reserved", "held")
        return cls(
            row.token,
            state,
            row.run_id if has_hook else row.reserved_for,
            row.hook_id if has_hook else None,
            to_datetime(row.created_at) if has_hook else None,
            to_datetime(row.retain_until) if has_hook and row.retain_until else None,
            has_hook and row.webhook is not None,
            display(row.metadata, brief=True) if has_hook else None,
            row.held_count,
        )


class Owner(Struct):
    run_id: str
    hook_id: str
    created_at: datetime
    metadata: Any


class HeldPayload(Struct):
    place: int
    resume_id: str
    accepted_at: datetime
    expires_at: datetime
    payload: Any


class TokenView(Struct):
    hook: HookView
    owners: list[Owner]  # newest first, as far back as their runs are not pruned
    held: list[HeldPayload]  # in the order that they will be delivered
    more_held_from: int | None  # the place of the next
    schema: dict[str, Any] | None  # the JSON Schema of the live hook's payloads


def _state(row: TokenRow, now: int) -> State:
    if row.live:
        return "live"
    if row.is_retained(now):
        return "retained"
    if row.reserved_for is not None:
        return "reserved"
    return "held" if row.held_bytes else "ended"


async def in_use(
    store: Store, prefix: str = "", *, after: str | None = None, limit: int = 100
) -> list[HookView]:
    """Tokens that are claimed or have payloads held, in order, from the one past `after`."""
    limits.text_size("prefix", prefix)
    first, last = listing.prefix_range(prefix)
    if after is not None:
        limits.text_size("token", after)
        first = max(first, after + "\x01")  # the very next token, since none holds NUL
    now = store.clock.now()
    rows = await store.rows(TokenRow, "tokens_in_use", first=first, last=last, now=now, limit=limit)
    return [HookView.of(row, now) for row in rows]


async def token(
    store: Store, token: str, *, limit: int = 100, held_from: int | None = None
) -> TokenView | None:
    """All about one token, with up to `limit` owners and held payloads. None if it is unknown."""
    row = await reading.token(store, limits.check_name("token", token))
    past = await store.rows(PastHookRow, "past_hooks_of_token", token=token, limit=limit)
    if row is None and not past:
        return None
    row = row or TokenRow(token)
    hooks: list[TokenRow | PastHookRow] = [row, *past]
    owners = [
        Owner(each.run_id, each.hook_id, to_datetime(each.created_at), _brief(each.metadata))
        for each in hooks
        if each.run_id and each.hook_id
    ]
    fitting = _HELD_BYTES * row.held_count // max(1, row.held_bytes)
    first = row.held_first if held_from is None else held_from
    count = max(1, min(limit, fitting))
    held = await store.rows(HeldRow, "held_of_token", token=token, first=first, limit=count + 1)
    return TokenView(
        HookView.of(row, store.clock.now()),
        owners[:limit],
        [_held_payload(each, brief=True) for each in held[:count]],
        held[count].seq if held[count:] else None,
        await schema_of(store, row),
    )


async def held_payload(store: Store, token: str, place: int) -> HeldPayload | None:
    where = {"token": limits.check_name("token", token), "first": place, "limit": 1}
    rows = await store.rows(HeldRow, "held_of_token", **where)
    return next((_held_payload(row, brief=False) for row in rows if row.seq == place), None)


async def schema_of(store: Store, row: TokenRow | None) -> dict[str, Any] | None:
    rows = await store.read("shape", id=row.shape) if row is not None and row.live else []
    return next((json.loads(text) for (text,) in rows), None)


def _held_payload(row: HeldRow, *, brief: bool) -> HeldPayload:
    accepted_at, expires_at = to_datetime(row.accepted_at), to_datetime(row.expires_at)
    if not isinstance(event := decode_message(row.event), HookReceived):
        return HeldPayload(row.seq, "", accepted_at, expires_at, "(It cannot be read.)")
    payload = display(event.payload, brief=brief)
    return HeldPayload(row.seq, event.resume_id, accepted_at, expires_at, payload)


def _brief(data: bytes | None) -> Any:
    return display(data, brief=True)
