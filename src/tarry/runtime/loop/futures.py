"""A body's futures, tasks and callbacks."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

from tarry.runtime.loop import scopes


# asyncio keeps futures in sets, so their hashes decide the order that a body sees them in. The rank
# counts them as they are made, which is the same on replay.
class Future(asyncio.Future[Any]):
    __slots__ = ("rank",)
    rank: int

    def __hash__(self) -> int:
        return self.rank


class Task(asyncio.Task[Any]):
    __slots__ = ("context", "rank")

    def __init__(
        self, rank: int, coro: Coroutine[Any, Any, Any], loop: Any, options: dict[str, Any]
    ) -> None:
        self.rank = rank
        self.context: Context = options["context"]
        asyncio.Task.__init__(self, coro, loop=loop, **options)

    def __hash__(self) -> int:
        return self.rank

    def cancel(self, msg: Any = None) -> bool:
        if not scopes.is_delivering(sys._getframe(1)):
            return super().cancel(msg)
        loop: Any = self.get_loop()
        loop.deliveries().keep(self.rank, self, msg)
        return True


class Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback: Callable[..., Any], args: Any, context: Context | None) -> None:
        self.callback: Callable[..., Any] | None = callback
        self.args = args
        self.context = copy_context() if context is None else context

    def cancel(self) -> None:
        self.callback = None

    def cancelled(self) -> bool:
        return self.callback is None
