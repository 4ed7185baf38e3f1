"""Sending a payload to a token: the one routine behind resume, deliver, post and ask."""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from tarry.actors.sends import new_send
from tarry.client import connection
from tarry.client.connection import Client, on_client, perform
from tarry.client.messages import ResumeMessage
from tarry.codec import comparing, decoding
from tarry.errors import HookDisposedError, HookNotFoundError
from tarry.model import durations, ids, limits
from tarry.model.clock import SECOND, to_datetime
from tarry.model.commands import HookInfo
from tarry.model.durations import Duration, Span
from tarry.runtime.body import Body
from tarry.runtime.current import body_or_none
from tarry.runtime.journal import Journal
from tarry.store import reading
from tarry.store.rows import ResumeRow
from tarry.store.rules.sending import Send
from tarry.store.waking.notices import Replied, RunLeft, TokenChanged

_FIRST_PAUSE = SECOND // 20
_LONGEST_PAUSE = 60 * SECOND


@dataclass(frozen=True)
class Hook:
    token: str = field(repr=False)
    hook_id: str
    run_id: str
    created_at: datetime
    metadata: Any = None

    @classmethod
    def of(cls, info: HookInfo) -> "Hook":
        metadata = None if info.metadata is None else decoding.decode_leniently(info.metadata)
        return cls(info.token, info.hook_id, info.run_id, to_datetime(info.created_at), metadata)


def request(
    target: "str | Hook", payload: bytes, shape: str, resume_id: str | None, now: int | None = None
) -> Send:
    token = limits.check_name("token", target.token if isinstance(target, Hook) else target)
    now = connection.now() if now is None else now
    if resume_id is None:
        send = new_send(token, ids.new_id(now), payload, now // 1000 * 1000, shape, is_new=True)
    else:
        resume_id = limits.check_name("resume id", resume_id)
        send = new_send(token, resume_id, payload, ids.time_in(resume_id) or now, shape)
    send.hook_id = target.hook_id if isinstance(target, Hook) else None
    return send


def with_wait(request: Send, wait: Duration | None) -> Send:
    request.wait = None if wait is None or request.hook_id else durations.parse(wait)
    return request


async def send(request: Send, wait: Duration | None = None) -> HookInfo | None:
    with_wait(request, wait)
    if body := body_or_none():
        return await _send_durably(body, request)
    client = connection.current()
    return await client.run(_send(client, request))


async def _send(client: Client, request: Send) -> HookInfo | None:
    if request.start is not None:
        client.place(request.start)
    if client.store.telemetry is None:
        return await client.tokens.send(request)
    with client.store.telemetry.sending(request.token) as span:
        request.join_trace(span)
        return await client.tokens.send(request)


async def _send_durably(body: Body, request: Send) -> HookInfo | None:
    deadline, pause = 0, _FIRST_PAUSE
    digest = comparing.digest(request.payload)
    compared = {
        "token": request.token,
        "resume_id": None if request.id_is_new else request.resume_id,
        "payload": digest.hex(),
    }
    if (essence := comparing.digest(request.payload, without_defaults=True)) != digest:
        compared["without_defaults"] = essence.hex()
    is_same = partial(_is_same_send, compared, body.journal)
    while True:
        try:
            return await perform(request, is_same, **compared)
        except HookNotFoundError as refusal:
            deadline = deadline or refusal.waits_until
            if body.journal.now >= deadline:
                raise
        await body.timers.sleep(Span(min(pause, deadline - body.journal.now)))
        pause = min(2 * pause, _LONGEST_PAUSE)


def _is_same_send(today: dict[str, Any], journal: Journal, recorded: bytes) -> bool:
    """The log has only digests, and the payload's class may since have gained a field."""
    then = decoding.decode(recorded)
    if (then["token"], then["resume_id"]) != (today["token"], today["resume_id"]):
        return False
    digests = [
        {each["payload"], each.get("without_defaults", each["payload"])} for each in (then, today)
    ]
    # Format 1 kept no digest without the defaults, so such a payload cannot be told from another.
    return bool(digests[0] & digests[1]) or journal.format == 1


async def resume(request: Send, wait: Duration | None = None) -> Hook:
    info = await send(request, wait)
    if info is None or not info.hook_id:  # the same id was posted, and is still held
        raise HookNotFoundError(request.token)
    return Hook.of(info)


async def deliver(message: ResumeMessage | bytes) -> Hook:
    """Resumes the hook that a message was made for. It is safe to repeat."""
    if not isinstance(message, ResumeMessage):
        message = ResumeMessage.from_bytes(message)
    carried = new_send(
        message.token, message.resume_id, message.payload, message.made_at, message.shape
    )
    carried.hook_id, carried.trace = message.hook_id, message.trace
    return await resume(carried)


async def get_hook_by_token(token: str, wait: Duration | None = None) -> Hook:
    """The live hook that holds the token, waiting up to `wait` for there to be one."""
    span = durations.parse(0 if wait is None else wait)
    return await on_client(_live_hook, limits.check_name("token", token), span)


async def _live_hook(client: Client, token: str, wait: Span) -> Hook:
    store = client.store
    give_up_at = store.loop.time() + wait.seconds(store.clock.now())
    with store.switchboard.watch((TokenChanged, TokenChanged.key_for(token))) as watch:
        while not ((row := await reading.token(store, token)) and row.live):
            if (left := give_up_at - store.loop.time()) <= 0:
                raise HookNotFoundError(token, "ended" if row and row.hook_id else "unknown")
            await watch.wait(left)
    return Hook.of(row.info())


async def ask(client: Client, request: Send, timeout: Span | None) -> bytes:
    """Sends the request and waits for the workflow's reply."""
    store, token, resume_id = client.store, request.token, request.resume_id
    seconds = None if timeout is None else timeout.seconds(store.clock.now())
    request.asks = True
    with store.switchboard.watch((Replied, Replied.key_for(token, resume_id))) as watch:
        hook = await _send(client, request)
        if hook is None:
            raise HookNotFoundError(token)
        await client.expect_served(hook.run_id)
        watch.also((TokenChanged, TokenChanged.key_for(token)), (RunLeft, hook.run_id))
        async with asyncio.timeout(seconds):
            if request.id_is_new and client.has_in_memory(hook.run_id):
                await watch.wait(is_near=True)
            while (replied := watch.first(Replied)) is None or replied.value is None:
                rows = await store.read("answer", token=token, resume_id=resume_id)
                rows = await store.decrypted(ResumeRow, rows)
                answer, may_come = rows[0][-2:] if rows else (None, False)
                if answer is not None:
                    return bytes(answer)
                if not may_come:
                    raise HookDisposedError(token)
                await watch.wait()
        return replied.value
