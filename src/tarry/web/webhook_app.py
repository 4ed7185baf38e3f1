"""The ASGI app behind webhooks' URLs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from hashlib import blake2b
from typing import Any, NamedTuple

from tarry import logs
from tarry.client import connection, sending
from tarry.client.connection import Client
from tarry.client.http import WITHOUT_BODY, WebhookRequest, WebhookResponse
from tarry.client.webhook import PublicBase, Settings, decode_settings
from tarry.codec import decoding, wire
from tarry.codec.payloads import payload_codec
from tarry.errors import (
    ContextError,
    HookDisposedError,
    HookNotFoundError,
    HookResumeConflictError,
    LimitError,
    StoreError,
)
from tarry.model import limits
from tarry.model.ids import short_hash
from tarry.store import reading
from tarry.store.rules.sending import Send
from tarry.web import access_log

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Transmit = Callable[[Message], Awaitable[None]]

_BODY_SECONDS = 30.0
_REMEMBERED_HOOKS = 4096
_RETRY = {"retry-after": "5"}
_ACCEPTED = WebhookResponse(status=202)
_BAD_KEY = WebhookResponse(f"An Idempotency-Key has 1 to {limits.NAME_BYTES} bytes.\n", 400)
_CUT_SHORT = WebhookResponse("The body is shorter than its Content-Length.\n", 400)
_LOST_TO_UPGRADE = WebhookResponse(
    "The body did not arrive. Send it with no Upgrade header.\n", 400
)
_NOT_FOUND = WebhookResponse("There is no such webhook.\n", 404)
_TOO_SLOW = WebhookResponse("The body took too long to arrive.\n", 408)
_KEY_REUSED = WebhookResponse("That Idempotency-Key was used for another message.\n", 409)
_FULL = WebhookResponse("The workflow cannot take more requests now.\n", 429, _RETRY)
_NO_REPLY = WebhookResponse("The request was stored, and will get no reply.\n", 502)
_UNAVAILABLE = WebhookResponse("The store cannot be reached.\n", 503, _RETRY)
_NO_REPLY_YET = WebhookResponse("The request was stored, and has no reply yet.\n", 504)
# A reply may quote the caller, and its URL is a secret.
_CAUTIONS = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}


class _Refusal(Exception):
    def __init__(self, response: WebhookResponse) -> None:
        self.response = response


class _CallerLeft(Exception):
    pass


class _Target(NamedTuple):
    hook_id: str
    shape: str
    settings: Settings


class WebhookApp:
    """The token is the last segment of the path, so the app can be mounted anywhere."""

    def __init__(self) -> None:
        # A hook's settings never change, and each send is bound to its id: none goes stale.
        self._targets: dict[str, _Target] = {}
        access_log.filter_uvicorn()

    async def __call__(self, scope: Message, receive: Receive, transmit: Transmit) -> None:
        if scope["type"] != "http":
            return
        token = scope["path"].removesuffix("/").rpartition("/")[2]
        query = scope["query_string"].decode("latin-1")
        access_log.redact_scope(scope)
        try:
            response = await self._answer(token, scope, query, receive)
        except _CallerLeft:  # Starlette's middleware raises if it gets no response
            response = WebhookResponse(b"", 499)
        except _Refusal as refusal:
            response = refusal.response
        except HookNotFoundError:
            self._targets.pop(token, None)
            response = _NOT_FOUND
        except HookResumeConflictError:
            logs.warn("webhook_key_reused", token_hash=short_hash(token))
            response = _KEY_REUSED
        except LimitError:
            response = _FULL
        except (StoreError, ContextError) as error:
            logs.warn("webhook_unavailable", token_hash=short_hash(token), error=str(error))
            response = _UNAVAILABLE
        await _respond(transmit, response)

    async def _answer(
        self, token: str, scope: Message, query: str, receive: Receive
    ) -> WebhookResponse:
        if not access_log.GENERATED_TOKEN.fullmatch(token):
            return _NOT_FOUND
        method, headers = scope["method"], _joined(scope["headers"])
        key = headers.get("idempotency-key")
        client = connection.current()
        target = self._targets.get(token)
        if target is None or method not in target.settings.methods:
            target = await self._look_up(client, token, method, may_be_repeat=key is not None)
        if key is not None and not 1 <= len(key.encode()) <= limits.NAME_BYTES:
            return _BAD_KEY
        body = await _read_body(receive, headers, target.settings.max_body_bytes)
        for name in target.settings.dropped_headers:
            headers.pop(name, None)
        payload = payload_codec(WebhookRequest).encode(WebhookRequest(method, body, headers, query))
        send = sending.request(token, payload, target.shape, key)
        send.hook_id = target.hook_id
        if key is not None:
            # Without the headers: a provider's retry has a new timestamp and signature.
            send.digest = blake2b(wire.pack((method, query, body)), digest_size=16).digest()
        if target.settings.manual:
            return await _unless_caller_leaves(receive, _reply(client, send, target.settings))
        await sending.send(send)
        return _ACCEPTED

    async def _look_up(
        self, client: Client, token: str, method: str, *, may_be_repeat: bool
    ) -> _Target:
        row = await client.run(reading.token(client.store, token))
        if row is None or not row.webhook or not row.hook_id or not (row.live or may_be_repeat):
            raise HookNotFoundError(token)
        target = _Target(row.hook_id, row.shape, decode_settings(row.webhook))
        if method not in target.settings.methods:
            allowed = ", ".join(target.settings.methods)
            raise _Refusal(WebhookResponse(f"Use {allowed}.\n", 405, {"allow": allowed}))
        if len(self._targets) >= _REMEMBERED_HOOKS:
            self._targets.clear()
        self._targets[token] = target
        return target


def _joined(lines: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in lines:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        if name in headers:
            value = headers[name] + ("; " if name == "cookie" else ", ") + value
        headers[name] = value
    return headers


async def _read_body(receive: Receive, headers: dict[str, str], limit: int) -> bytes:
    declared = headers.get("content-length", "")
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            fits = not declared.isdecimal() or int(declared) <= limit
            while fits:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise _CallerLeft
                body += message.get("body", b"")
                if (fits := len(body) <= limit) and not message.get("more_body"):
                    _check_is_whole(len(body), headers)
                    return bytes(body)
    except TimeoutError:
        raise _Refusal(_TOO_SLOW) from None
    raise _Refusal(WebhookResponse(f"The body may have up to {limit:,} bytes.\n", 413))


def _check_is_whole(size: int, headers: dict[str, str]) -> None:
    """A host app's server may drop the body of a request that offers an upgrade."""
    declared = headers.get("content-length", "")
    is_short = declared.isdecimal() and size < int(declared)
    if "upgrade" in headers and (is_short or ("transfer-encoding" in headers and not size)):
        raise _Refusal(_LOST_TO_UPGRADE)
    if is_short:
        raise _Refusal(_CUT_SHORT)


async def _reply(client: Client, send: Send, settings: Settings) -> WebhookResponse:
    try:
        stored = await client.run(sending.ask(client, send, settings.reply_within))
    except HookDisposedError:
        return _NO_REPLY
    except TimeoutError:
        return _NO_REPLY_YET
    return WebhookResponse(*decoding.decode(stored))


async def _unless_caller_leaves(
    receive: Receive, reply: Awaitable[WebhookResponse]
) -> WebhookResponse:
    # With the body read, the only message left to come is the disconnect.
    replied, left = asyncio.ensure_future(reply), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([replied, left], return_when=asyncio.FIRST_COMPLETED)
        if not replied.done():
            raise _CallerLeft
        return replied.result()
    finally:
        replied.cancel()
        left.cancel()


async def _respond(transmit: Transmit, response: WebhookResponse) -> None:
    headers = {} if response is _ACCEPTED else _CAUTIONS | response.headers
    if response.status not in WITHOUT_BODY:
        headers["content-length"] = str(len(response.body))
    if response is _TOO_SLOW:
        headers["connection"] = "close"
    lines = [(name.encode(), value.encode()) for name, value in headers.items()]
    await transmit({"type": "http.response.start", "status": response.status, "headers": lines})
    await transmit({"type": "http.response.body", "body": response.body})


def webhooks() -> WebhookApp:
    """The ASGI app behind webhooks' URLs. It uses the open client, and needs no workflow code."""
    return WebhookApp()


async def serve_webhooks(
    host: str, port: int, on_listening: Callable[[int], object] | None = None
) -> None:
    """Serves webhooks until cancelled. With no public base set, URLs lead to this address."""
    from tarry.web.server import serve  # uvicorn is slow to import, and a host app may not use it

    def listening(port: int) -> None:
        address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        if host not in ("0.0.0.0", "::"):
            PublicBase.listening_at = address
        logs.get_logger().info("webhooks_listening", address=address)
        if on_listening is not None:
            on_listening(port)

    try:
        await serve(webhooks(), host, port, listening)
    finally:
        PublicBase.listening_at = None
