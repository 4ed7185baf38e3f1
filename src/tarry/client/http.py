"""The request that a webhook gives its workflow, and the response that the workflow may give."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from tarry.client.hooks import BaseHook
from tarry.errors import SerializationError, UsageError

NAME = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+")  # of a method or a header
CREDENTIALS = frozenset({"authorization", "proxy-authorization", "cookie"})
_VALUE = re.compile(r"[\t -~]*")
_FRAMING = frozenset(
    {"connection", "content-length", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
)
WITHOUT_BODY = (204, 304)


class Headers(Mapping[str, str]):
    """Finds a name in any case."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._by_name = {name.lower(): value for name, value in headers.items()}

    def __getitem__(self, name: str) -> str:
        return self._by_name[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)


@dataclass(frozen=True)
class WebhookRequest(BaseHook):
    """One HTTP request. A test can make one and `resume()` a webhook's token with it."""

    method: str = "POST"
    body: bytes = field(default=b"", repr=False)
    raw_headers: dict[str, str] = field(default_factory=dict, repr=False)
    query_string: str = field(default="", repr=False)

    @property
    def headers(self) -> Mapping[str, str]:
        return Headers(self.raw_headers)

    @property
    def query(self) -> dict[str, str]:
        """The last value of each parameter."""
        return dict(parse_qsl(self.query_string, keep_blank_values=True))

    def form(self) -> dict[str, str]:
        """The last value of each field, but for files. Raises ValueError if it is not a form."""
        from tarry.client import forms  # its library is slow to import

        return forms.read(self.body, self.headers.get("content-type"))

    def json(self) -> Any:
        """Raises ValueError if the body is not JSON."""
        try:
            return json.loads(self.body)
        except RecursionError:
            raise ValueError("The body is JSON that is nested too deeply.") from None


class WebhookResponse:
    """A body of bytes or text is sent as it is, None as nothing, and anything else as JSON."""

    def __init__(
        self, body: Any = None, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(status, int) or not 200 <= status <= 599:
            raise UsageError(f"A response's status is from 200 to 599, not {status!r:.80}.")
        self.status = int(status)
        self.body, content_type = _encode(body)
        if self.body and status in WITHOUT_BODY:
            raise UsageError(f"A response with the status {status} has no body.")
        self.headers = {"content-type": content_type} if self.body else {}
        self.headers.update(_checked(name, value) for name, value in (headers or {}).items())

    def as_arguments(self) -> tuple[bytes, int, dict[str, str]]:
        """The stored form. The server builds the response anew from it, and so checks it again."""
        return self.body, self.status, self.headers


def _encode(body: Any) -> tuple[bytes, str]:
    if body is None or isinstance(body, bytes):
        return body or b"", "application/octet-stream"
    try:
        if isinstance(body, str):
            return body.encode(), "text/plain; charset=utf-8"
        return msgspec.json.encode(body, enc_hook=_dump_model), "application/json"
    except (TypeError, ValueError, RecursionError) as error:
        raise SerializationError(f"The response's body cannot be sent: {error}") from None


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "__pydantic_serializer__"):
        raise TypeError(f"a {type(value).__name__} has no JSON form.")
    return value.model_dump(mode="json", by_alias=True)


def _checked(name: str, value: str) -> tuple[str, str]:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise UsageError(f"{name!r:.80} cannot be the name of a header.")
    if name.lower() in _FRAMING:
        raise UsageError(f"The header {name} is the server's to set.")
    if not (isinstance(value, str) and _VALUE.fullmatch(value)):
        raise UsageError(f"The value of the header {name} must be one line of printable ASCII.")
    return name.lower(), value.strip()
