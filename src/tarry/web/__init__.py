"""tarry over HTTP: webhooks and the operator's page. It needs the extra `web`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from tarry.errors import TarryError, missing_extra
from tarry.web.webhook_app import serve_webhooks, webhooks

__all__ = ["serve_webhooks", "webhooks"]


class MissingExtraError(TarryError, ImportError):
    """The extra `web` is not installed."""


def require(user: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise MissingExtraError(missing_extra(user, module, "web"))


require("tarry.web", "uvicorn", "starlette", "jinja2")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "ui":
            return import_module("tarry.web.ui")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
