"""Webhooks, as a workflow sees them. `tarry.web` is the other end."""

import os
import re
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, msgpack

from tarry.client.hooks import HookEvent, create_hook
from tarry.client.http import CREDENTIALS, NAME, WebhookRequest, WebhookResponse
from tarry.errors import LimitError, UsageError
from tarry.model import durations
from tarry.model.durations import Duration, Span
from tarry.runtime.current import body_for
from tarry.runtime.hook import HookRecord

LARGEST_BODY_BYTES = 32 * 2**20
_BASE_URL = re.compile(r"https?://(?!/)[^\x00-\x20\x7f?#]+")


class Settings(Struct, frozen=True, gc=False):
    """Stored with the token, since the server may not have the workflow's code."""

    methods: list[str]
    manual: bool
    reply_within: Span
    max_body_bytes: int
    dropped_headers: list[str]


decode_settings = msgpack.Decoder(Settings).decode


class PublicBase:
    """Where callers reach this deployment's webhooks."""

    given: str | None = None
    listening_at: str | None = None

    @classmethod
    def today(cls) -> str:
        """Empty if there is no usable one. It never raises, as replay must not depend on it."""
        url = cls.given or os.environ.get("TARRY_WEBHOOK_URL") or cls.listening_at or ""
        return url.rstrip("/") if _BASE_URL.fullmatch(url) else ""


def set_webhook_url(url: str | None) -> None:
    """Sets the public base of new webhooks' URLs in this process, over $TARRY_WEBHOOK_URL."""
    if url is not None and not (isinstance(url, str) and _BASE_URL.fullmatch(url)):
        raise UsageError(
            "The webhook URL must start with http:// or https://, and have no query or fragment."
        )
    PublicBase.given = url


class Webhook(HookEvent[WebhookRequest]):
    """A hook whose payloads are the HTTP requests made to its `url`."""

    def __init__(self, record: HookRecord, base: str, manual: bool) -> None:
        super().__init__(record)
        self._base = base
        self._manual = manual

    @property
    def url(self) -> str:
        if not self._base:
            raise UsageError(
                "A webhook's URL needs a public base, such as https://example.com/webhooks. "
                "Set $TARRY_WEBHOOK_URL to one for the worker, or call tarry.set_webhook_url()."
            )
        return f"{self._base}/{self.token}"

    def reply(self, payload: WebhookRequest, value: Any) -> None:
        """Answers that request with a `WebhookResponse`, or with just the body of one."""
        if not self._manual:
            raise UsageError('Only a tarry.webhook(respond="manual") can reply to its caller.')
        response = value if isinstance(value, WebhookResponse) else WebhookResponse(value)
        super().reply(payload, response.as_arguments())


def webhook(
    *,
    methods: Iterable[str] = ("POST", "PUT", "PATCH", "DELETE"),
    respond: Literal["auto", "manual"] = "auto",
    reply_timeout: Duration = 30,
    max_body_bytes: int = 2**20,
    keep_headers: Iterable[str] = (),
    metadata: Any = None,
) -> Webhook:
    """Registers a hook that HTTP can reach, in a workflow.

    Authorization, Proxy-Authorization and Cookie are stored only if `keep_headers` names them.
    """
    running = body_for("tarry.webhook()")
    if respond not in ("auto", "manual"):
        raise UsageError(f"respond must be 'auto' or 'manual', not {respond!r:.80}.")
    if type(max_body_bytes) is not int or max_body_bytes < 0:
        raise UsageError(f"max_body_bytes must be a whole number, not {max_body_bytes!r:.80}.")
    if max_body_bytes > LARGEST_BODY_BYTES:
        raise LimitError(
            f"max_body_bytes is {max_body_bytes:,}; the limit is {LARGEST_BODY_BYTES:,}."
        )
    settings = Settings(
        sorted({method.upper() for method in _names("methods", methods)}),
        respond == "manual",
        durations.parse(reply_timeout),
        max_body_bytes,
        sorted(CREDENTIALS - {name.lower() for name in _names("keep_headers", keep_headers)}),
    )
    if not settings.methods:
        raise UsageError("A webhook needs at least one method.")
    record = create_hook(WebhookRequest, metadata=metadata, webhook=msgpack.encode(settings))
    base = PublicBase.today()
    # A missing base is not pinned, so that setting one mends the run.
    if base or running.journal.replaying:
        base = running.choices.pinned("webhook_url", base)
    return Webhook(record, base, settings.manual)


def _names(what: str, names: Iterable[str]) -> list[str]:
    listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    for name in listed:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise UsageError(f"{what} takes a list of HTTP names, and {name!r:.80} is not one.")
    return listed
