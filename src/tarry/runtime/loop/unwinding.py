"""Unwinding a body that is leaving memory, so that the garbage collector never has to."""

import ctypes
import re
import warnings
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

TRIES = 1000  # a `finally` may wait again, and a loop may catch everything
_IGNORE_UNAWAITED = ("ignore", re.compile("coroutine .* never awaited"), RuntimeWarning, None, 0)


class Dropped(BaseException):
    """Unwinds a body that is leaving memory. Nothing that it does on the way is recorded."""


@contextmanager
def quietly() -> Iterator[None]:
    """The body may hold coroutines that it would have awaited later, which Python warns of."""
    # catch_warnings() swaps the whole list, which is not safe beside other threads.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_UNAWAITED)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(_IGNORE_UNAWAITED)


def unwind(coro: Any) -> None:
    with suppress(BaseException):
        for _ in range(TRIES):
            coro.throw(Dropped())
        # It catches everything, and would take the collector's GeneratorExit as a cue to go on,
        # outside any workflow. So it is never collected, not even as the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(coro))


def unwind_generator(generator: AsyncGenerator[Any, Any]) -> None:
    with suppress(BaseException):
        closing = close(generator)
        closing.send(None)
        unwind(closing)


async def close(generator: AsyncGenerator[Any, Any]) -> None:
    with suppress(Exception):
        await generator.aclose()
