"""tarry over HTTP: webhooks and the operator's page. It needs the extra `web`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tarry.errors import TarryError
from tarry.web.webhook_app import serve_webhooks, webhooks

__all__ = ["serve_webhooks", "webhooks"]


class MissingExtraError(TarryError, ImportError):
    """The extra `web` is not installed."""


for _needed in ("uvicorn", "starlette", "jinja2"):
    if find_spec(_needed) is None:
        raise MissingExtraError(f"tarry.web needs {_needed}: install tarry with its extra 'web'.")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ui":
            return import_module("tarry.web.ui")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
