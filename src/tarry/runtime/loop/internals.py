"""All that tarry assumes about asyncio beyond its documentation, and a check that it is still so.

`wait` and `as_completed` keep futures in sets, whose order would differ on replay. A loop is told
nothing of that, so it has to look into their frames. `check()` runs the real functions against
these helpers, so that a Python on which one of them has changed is refused, and does not replay
wrongly.
"""

import asyncio
import platform
import sys
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from tarry.errors import TarryError

_TASKS = vars(asyncio.tasks)
_AS_COMPLETED = ("as_completed", "_AsCompletedIterator.__init__")
_FRAMES_TO_AS_COMPLETED = 4

get_running_loop: Callable[[], Any] = asyncio._get_running_loop  # None if there is none
set_running_loop: Callable[[Any], None] = asyncio._set_running_loop
# The futures that asyncio makes without asking the loop.
HASHED_BY_ADDRESS = (asyncio.Future, _TASKS.get("_GatheringFuture"))


def let_go_quietly(task: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging that the task was destroyed while pending."""
    task._log_destroy_pending = False  # type: ignore[attr-defined]


@contextmanager
def as_current(task: asyncio.Task[Any]) -> Iterator[None]:
    """Passes for the task, whose coroutine is being unwound by hand."""
    loop = task.get_loop()
    if sys.version_info >= (3, 12):  # the thread's current task may be another loop's
        outer = _TASKS["_swap_current_task"](loop, task)
        leave = partial(_TASKS["_swap_current_task"], loop, outer)
    else:
        asyncio._enter_task(loop, task)
        leave = partial(asyncio._leave_task, loop, task)
    try:
        yield
    finally:
        leave()


def limit_reads(connection: Any, size: int) -> None:
    """asyncio allocates 256 KiB for each read and then shrinks it, which fragments the heap."""
    with suppress(AttributeError):  # uvloop reads into one buffer
        connection._transport.max_size = size


def socket_of(connection: Any) -> Any:
    return connection._transport.get_extra_info("socket")


def run_without_task(work: Any, finished: object = None) -> None:
    """Runs a coroutine that awaits only futures. Unlike a task it begins at once, uncancellably."""
    try:
        awaited = work.send(None)
    except StopIteration:
        return
    awaited.add_done_callback(partial(run_without_task, work))


def waited_on(caller: FrameType) -> Collection[Any]:
    """The futures given to `asyncio.wait`, if that is what called `create_future`."""
    if caller.f_code.co_name == "_wait" and caller.f_globals is _TASKS:
        return caller.f_locals["fs"]  # type: ignore[no-any-return]
    return ()


def wraps_a_threads_future(caller: FrameType) -> bool:
    return caller.f_code is asyncio.wrap_future.__code__


def given_to_as_completed(caller: FrameType) -> Any:
    """The argument of `asyncio.as_completed`, if that is what called `create_task`. Else None."""
    frame: Any = caller
    for _ in range(_FRAMES_TO_AS_COMPLETED):
        if frame is None or frame.f_globals is not _TASKS:
            break
        if frame.f_code.co_qualname in _AS_COMPLETED:
            return frame.f_locals.get("fs", frame.f_locals.get("aws"))
        frame = frame.f_back
    return None


def finished_in_as_completed(caller: FrameType) -> int:
    """How many of its futures are done already, if `as_completed` is what called `call_soon`."""
    if caller.f_globals is _TASKS and caller.f_code.co_qualname in _AS_COMPLETED:
        return sum(each.done() for each in caller.f_locals["todo"])
    return 0


def unwrapped(coro: Any) -> Any:
    """The awaitable, such as a hook, that asyncio has wrapped to make a task of it."""
    if coro.__name__ != "_wrap_awaitable":
        return coro
    (awaitable,) = (getattr(coro, "cr_frame", None) or coro.gi_frame).f_locals.values()
    coro.close()
    return awaitable


class OpenGroup:
    """A `TaskGroup` that a cancel is about to come to."""

    def __init__(self, group: Any) -> None:
        self._group, self._errors = group, group._errors
        self.parent: asyncio.Task[Any] = group._parent_task
        self._cancels: int = self.parent.cancelling()

    @property
    def was_cancelled(self) -> bool:
        return self.parent.cancelling() > self._cancels

    @property
    def has_dropped_it(self) -> bool:
        return bool(self._errors and self._group._exiting and not self._group._tasks)


def groups_that_may_drop_a_cancel(tasks: Iterable[Any]) -> list[OpenGroup]:
    """Before Python 3.13, a group whose tasks have failed raises their errors in its place."""
    if sys.version_info >= (3, 13):
        return []
    callbacks = (callback for task in tasks for callback, _ in task._callbacks or ())
    owners = (getattr(callback, "__self__", None) for callback in callbacks)
    groups = dict.fromkeys(each for each in owners if isinstance(each, asyncio.TaskGroup))
    return [*map(OpenGroup, groups)]


@cache
def check() -> None:
    outer, probe = get_running_loop(), _Probe()  # type: ignore[abstract]
    set_running_loop(probe)
    try:
        failed = [name for name, holds in _ASSUMPTIONS.items() if not _passes(holds, probe)]
    finally:
        set_running_loop(outer)
    if failed:
        raise TarryError(
            f"tarry cannot replay workflows on Python {platform.python_version()}, whose asyncio "
            f"has changed: {', '.join(failed)}. Use Python 3.11 to 3.14, or upgrade tarry."
        )


class _Probe(asyncio.AbstractEventLoop):
    """A loop that notes what the helpers see when asyncio calls it."""

    def __init__(self) -> None:
        self.seen: dict[str, Any] = {}

    def get_debug(self) -> bool:
        return False

    def create_future(self) -> asyncio.Future[Any]:
        self.seen["waited on"] = waited_on(sys._getframe(1))
        return asyncio.Future(loop=self)

    def create_task(self, coro: Any, **options: Any) -> Any:
        self.seen["task"] = given_to_as_completed(sys._getframe(1)), unwrapped(coro)
        coro.close()
        return asyncio.Future(loop=self)

    def call_soon(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self.seen["finished"] = finished_in_as_completed(sys._getframe(1))

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        pass


class _Awaitable:
    def __await__(self) -> Generator[None, None, None]:
        yield


def _passes(holds: Callable[[_Probe], bool], probe: _Probe) -> bool:
    try:
        return holds(probe)
    except Exception:
        return False


def _begin_as_completed(given: list[Any]) -> None:
    first: Any = next(iter(asyncio.as_completed(given)))
    first.close()


def _wait_shows_its_futures(probe: _Probe) -> bool:
    futures = {probe.create_future(), probe.create_future()}
    waiting: Coroutine[Any, Any, Any] = asyncio.wait(futures)
    waiting.send(None)
    waiting.close()
    return set(probe.seen["waited on"]) == futures


def _as_completed_shows_its_argument(probe: _Probe) -> bool:
    given = [_Awaitable()]
    _begin_as_completed(given)
    return probe.seen["task"][0] is given and probe.seen["task"][1] is given[0]


def _as_completed_shows_what_is_done(probe: _Probe) -> bool:
    futures = [probe.create_future(), probe.create_future()]
    for future in futures:
        future.set_result(None)
    _begin_as_completed(futures)
    return bool(probe.seen["finished"] == len(futures))


def _a_future_yields_itself(probe: _Probe) -> bool:
    future = probe.create_future()
    return next(future.__await__()) is future


_ASSUMPTIONS: dict[str, Callable[[_Probe], bool]] = {
    "the running loop": lambda probe: asyncio.get_running_loop() is probe,
    "awaiting a future": _a_future_yields_itself,
    "wait": _wait_shows_its_futures,
    "the argument of as_completed": _as_completed_shows_its_argument,
    "the futures of as_completed": _as_completed_shows_what_is_done,
    "gather": lambda probe: type(asyncio.gather(probe.create_future())) in HASHED_BY_ADDRESS,
    "the end of a pending task": lambda _: hasattr(asyncio.Task, "_log_destroy_pending"),
}
