"""Keeps a body from handing work to a thread, also by the routes that pass its loop by."""

import functools
import pkgutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from types import FrameType
from typing import Any

from tarry.runtime import sites

# A log handler, a tracer or a module's first import may start a thread of its own.
_BYSTANDERS = ("logging", "structlog", "opentelemetry", "importlib", "_frozen_importlib")
_ROUTES = {
    "threading:Thread": "start",
    "_thread": "start_new_thread",
    "concurrent.futures:ThreadPoolExecutor": "submit",
    "concurrent.futures:ProcessPoolExecutor": "submit",
    "multiprocessing.pool:Pool": (
        "apply_async map map_async starmap starmap_async imap imap_unordered"
    ),
    "anyio._backends._asyncio:AsyncIOBackend": "run_sync_in_worker_thread",
}


class _Running(threading.local):
    owner: Any = None


running = _Running()  # asyncio's own answer costs a system call


class InPlace(Executor):
    """Given to a body's `run_in_executor`, it has the function called there and then."""


@functools.cache
def guard() -> None:
    """A pool's idle thread begins with no call to the loop, and an audit hook slows everything."""
    for place, names in _ROUTES.items():
        home = pkgutil.resolve_name(place)
        for name in names.split():
            setattr(home, name, _guarded(getattr(home, name)))


def _guarded(route: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(route)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if running.owner is not None and not any(map(_is_bystander, sites.stack(sys._getframe(1)))):
            running.owner.using_a_thread()
        return route(*args, **kwargs)

    return guarded


def _is_bystander(frame: FrameType) -> bool:
    return sites.package_of(frame) in _BYSTANDERS or frame.f_code.co_name == "__del__"
