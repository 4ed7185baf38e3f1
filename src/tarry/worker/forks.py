"""While a worker is open, a forked child shares neither its signals nor its work.

A child inherits the loop's handlers and the descriptor that wakes the loop. A SIGTERM for the child
would then be ignored there, and stop the worker.
"""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
_workers: list[None] = []
_masks: dict[int, set[int | signal.Signals]] = {}  # of the threads that are forking
generation = 0  # one more in a forked child


@contextmanager
def kept_apart() -> Iterator[None]:
    _workers.append(None)
    try:
        yield
    finally:
        _workers.pop()


def end_child(error: BaseException | None) -> NoReturn:
    """A fork has left its step's code. If it went on, it would be a second copy of the worker."""
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if error is not None and not isinstance(code, int | None):
            traceback.print_exception(error)
        sys.stdout.flush()
    os._exit(code if isinstance(code, int) else int(code is not None))


def call_unforked(function: Callable[[], T]) -> T:
    """Returns or raises only in the process that called it."""
    own = generation
    try:
        value = function()
    except BaseException as error:
        if own != generation:
            end_child(error)
        raise
    if own != generation:
        end_child(None)
    return value


def _before() -> None:
    if _workers:  # held back, as one may come before the child has had its turn
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)


def _in_parent() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    global generation
    generation += 1
    if threading.get_ident() in _masks:
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            signal.signal(number, default)
        _in_parent()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
