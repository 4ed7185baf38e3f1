"""Closing stale database connections around steps, as Django does around requests."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

from asgiref.sync import sync_to_async
from django.db import connections

from tarry.runtime.current import StepInfo

# The async ORM works on one thread, so all async steps share these.
_shared: WeakSet[Any] = WeakSet()
_async_steps: set[StepInfo] = set()
_in_async_step = ContextVar("tarry.django.in_async_step", default=False)


def note_opened(connection: Any, **_: Any) -> None:
    if _in_async_step.get():
        _shared.add(connection)


def _close_stale(*, only_broken: bool = False) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is None or connection.in_atomic_block:  # as in a TestCase
            continue
        if not only_broken:
            connection.close_if_unusable_or_obsolete()
        elif connection.errors_occurred and not connection.is_usable():
            connection.close()


@contextmanager
def around_plain(step: StepInfo) -> Iterator[None]:
    _close_stale()
    try:
        yield
    finally:
        _close_stale()


@asynccontextmanager
async def around_async(step: StepInfo) -> AsyncIterator[None]:
    _in_async_step.set(True)
    _async_steps.add(step)
    try:
        await _tidy_shared()
        yield
    finally:
        try:
            await _tidy_shared()
        finally:
            _async_steps.discard(step)


async def _tidy_shared() -> None:
    """One that is merely old stays while another step may have a cursor on it."""
    in_use = [each for each in _shared if each.connection is not None]
    is_alone = len(_async_steps) == 1
    if in_use and (is_alone or any(each.errors_occurred for each in in_use)):
        await sync_to_async(_close_stale)(only_broken=not is_alone)
