"""Keeps tokens out of the access log of the server that hosts the webhooks."""

import logging
import re
from collections.abc import MutableMapping
from typing import Any

from tarry.model.ids import short_hash

GENERATED_TOKEN = re.compile(r"t[A-Za-z0-9_-]{32}")
_TOKEN_AND_REST = re.compile(rf"(?:(?<![\w-])|(?<=%2[Ff]))({GENERATED_TOKEN.pattern})(?![\w-]).*")


def redact(target: str) -> str:
    """Puts the lifecycle log's hash of a token in the place of the token and all after it."""
    return _TOKEN_AND_REST.sub(lambda found: f"token_hash:{short_hash(found[1])}", target)


def redact_scope(scope: MutableMapping[str, Any]) -> None:
    """Servers and middleware log from the scope, once the response has begun."""
    scope["path"] = redact(scope["path"])
    scope["raw_path"] = redact((scope.get("raw_path") or b"").decode("latin-1")).encode("latin-1")
    scope["query_string"] = b""


def filter_uvicorn() -> None:
    """For requests that the host answers itself, or that reach the app with a copy of the scope."""
    logging.getLogger("uvicorn.access").addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(redact(arg) if isinstance(arg, str) else arg for arg in record.args)
    return True
