"""Keeps `SystemExit` or `KeyboardInterrupt` in a step's own task from ending the loop."""

import asyncio
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from tarry.errors import TarryError
from tarry.runtime.current import step_scope
from tarry.worker import forks


class TaskExitedError(TarryError):
    pass


class _Contained(Coroutine[Any, Any, Any]):
    """Not an `async def`, which would leave its coroutine unawaited if cancelled at once."""

    __slots__ = ("_generation", "_inner")

    def __init__(self, inner: Any) -> None:
        self._inner, self._generation = inner, forks.generation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()  # type: ignore[no-any-return]

    def send(self, value: Any) -> Any:
        return self._resume(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def _resume(self, method: Any, *given: Any) -> Any:
        try:
            return method(*given)
        except (SystemExit, KeyboardInterrupt) as error:
            if self._generation != forks.generation:
                forks.end_child(error)
            raise TaskExitedError(f"A task of the step raised {error!r}.") from error


class _Factory:
    def __init__(self, earlier: Any) -> None:
        self.earlier, self.workers = earlier, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> Any:
        if step_scope.get() is not None and asyncio.iscoroutine(work):
            work = _Contained(work)
        if self.earlier is None:
            return asyncio.Task(work, loop=loop, **options)
        return self.earlier(loop, work, **options)


@contextmanager
def contained(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    earlier = loop.get_task_factory()
    factory = earlier if isinstance(earlier, _Factory) else _Factory(earlier)
    factory.workers += 1
    loop.set_task_factory(factory)
    try:
        yield
    finally:
        factory.workers -= 1
        if not factory.workers and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.earlier)
