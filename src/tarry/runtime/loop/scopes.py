"""All that tarry assumes about anyio's cancel scopes, so that they replay alike and are freed."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import Any

_BACKEND = "anyio._backends._asyncio"
_DELIVERY = "_deliver_cancellation"
_REPEATS_IN_A_TURN = 1000


def is_delivering(caller: FrameType) -> bool:
    """Whether a cancelled scope is what called `Task.cancel` or `call_soon`."""
    return caller.f_code.co_name == _DELIVERY and caller.f_globals["__name__"] == _BACKEND


class Deliveries:
    """A scope cancels its tasks in the order of their scopes' addresses, and then asks the loop to
    have it do so again. The cancels are kept until it asks, and made in the order of the tasks.

    It asks for as long as any task is left, so one that waits through its cancels would spin.
    """

    def __init__(self) -> None:
        self._cancels: list[tuple[int, asyncio.Task[Any], Any]] = []
        self._repeats = Counter[int]()
        self._resting: list[Any] = []

    def keep(self, rank: int, task: asyncio.Task[Any], message: Any) -> None:
        self._cancels.append((rank, task, message))

    def repeat_now(self, scope: object, handle: Any) -> bool:
        """If not, the handle rests until the body is next woken."""
        cancels, self._cancels = sorted(self._cancels, key=lambda each: each[0]), []
        for _, task, message in cancels:
            asyncio.Task.cancel(task, message)
        self._repeats[id(scope)] += 1
        if is_spinning := self._repeats[id(scope)] > _REPEATS_IN_A_TURN:
            self._resting.append(handle)
        return not is_spinning

    def take_resting(self) -> list[Any]:
        resting, self._resting = self._resting, []
        self._repeats.clear()
        return resting


def forget(loop: object, tasks: Iterable[asyncio.Task[Any]]) -> None:
    """anyio's tables have weak keys, but their values lead back to those."""
    for task in tasks:
        _table(_BACKEND, "_task_states").pop(task, None)
    if variables := _table("anyio.lowlevel", "_run_vars"):
        variables.pop(loop, None)


def _table(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, {})
