"""While a worker is open, a forked child does not share its signals.

A child inherits the loop's handlers and the descriptor that wakes the loop. A SIGTERM for the child
would then be ignored there, and stop the worker.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_workers: list[None] = []
_masks: dict[int, set[int | signal.Signals]] = {}  # of the threads that are forking


@contextmanager
def kept_apart() -> Iterator[None]:
    _workers.append(None)
    try:
        yield
    finally:
        _workers.pop()


def _before() -> None:
    if _workers:  # held back, as one may come before the child has had its turn
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)


def _in_parent() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if threading.get_ident() in _masks:
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            signal.signal(number, default)
        _in_parent()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
