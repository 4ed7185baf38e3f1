"""The event loop that a body runs on: first in, first out, with no clock and no I/O of its own."""

import asyncio
import ctypes
import re
import sys
import threading
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from contextvars import Context, copy_context
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from tarry.errors import NondeterminismError
from tarry.runtime.sites import caller

if TYPE_CHECKING:
    from tarry.runtime.machine import Machine

_ROUNDS_WITHOUT_SUSPENDING = 1_000_000
_UNWIND_TRIES = 1000
_IGNORE_UNAWAITED = ("ignore", re.compile("coroutine .* never awaited"), RuntimeWarning, None, 0)
_set_running_loop: Callable[[Any], None] = asyncio._set_running_loop


class _Running(threading.local):
    machine: "Machine | None" = None


running = _Running()  # asyncio's own answer costs a system call


class Dropped(BaseException):
    """Unwinds a body that is leaving memory. Nothing that it does on the way is recorded."""


# asyncio keeps futures in sets, so their hashes decide the order that a body sees them in.
class Future(asyncio.Future[Any]):
    __slots__ = ("rank",)
    rank: int

    def __hash__(self) -> int:
        return self.rank


class Task(asyncio.Task[Any]):
    __slots__ = ("rank",)

    def __init__(self, rank: int, coro: Coroutine[Any, Any, Any], **options: Any) -> None:
        self.rank = rank
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self.rank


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


def _refuse(what: str) -> Any:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        for argument in args:
            if asyncio.iscoroutine(argument):
                argument.close()
        raise NondeterminismError(
            f"The workflow {what} at {caller()}, which would not replay alike. Do that in a step."
        )

    return refuse


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, machine: "Machine", salt: int) -> None:
        self.machine = machine
        self.ready: deque[Handle] = deque()
        self.stopping = False
        self.closed = False
        # The high bits differ between runs, as asyncio also keeps one set of every task.
        self._rank = salt << 28
        self._tasks: list[Task] = []
        self._generators: list[AsyncGenerator[Any, Any]] = []
        self._sweep_at = 64
        self._refusals = 0
        self._in_order: dict[int, Task] = {}

    def run(self, first: Callable[[], object] | None = None) -> None:
        """Runs until every task waits, or until `stopping` is set."""
        outer, hooks = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
        _set_running_loop(self)
        running.machine = self.machine
        sys.set_asyncgen_hooks(self._keep_generator, None)
        try:
            if first is not None:
                Context().run(first)
            self._drain()
        finally:
            sys.set_asyncgen_hooks(*hooks)
            _set_running_loop(outer)
            running.machine = outer.machine if type(outer) is Loop else None

    def _drain(self) -> None:
        ready, rounds = self.ready, 0
        while ready:
            for _ in range(len(ready)):
                if self.stopping:
                    return
                handle = ready.popleft()
                if handle.callback is not None:
                    try:
                        handle.context.run(handle.callback, *handle.args)
                    except (Exception, SystemExit) as error:
                        self.call_exception_handler({"exception": error})
            rounds += 1
            if rounds == _ROUNDS_WITHOUT_SUSPENDING:
                raise NondeterminismError(
                    "The workflow spins without waiting for anything, as a loop around "
                    "asyncio.sleep(0) does. Await a step, a hook, an Event or a real sleep."
                )

    def wind_down(self) -> None:
        """Cancels the tasks and closes the generators that a finished body left behind."""
        self.stopping = False
        left = [task for task in self._tasks if not task.done()]
        if left:
            self.run(lambda: [task.cancel() for task in left])
        if self._generators:
            self.run(lambda: [self.create_task(_close(each)) for each in self._generators[:]])

    def drop(self) -> None:
        """Unwinds whatever still waits, now, so that the garbage collector never has to."""
        self.closed = self.stopping = True
        if self._generators or not all(task.done() for task in self._tasks):
            # The body may hold coroutines that it would have awaited later. catch_warnings()
            # swaps the whole list, which is not safe beside other threads.
            filters: Any = warnings.filters
            filters.insert(0, _IGNORE_UNAWAITED)
            try:
                self.run(self._unwind_all)
            finally:
                with suppress(ValueError):
                    filters.remove(_IGNORE_UNAWAITED)
        self.ready.clear()
        self._tasks.clear()
        self._generators.clear()

    def _unwind_all(self) -> None:
        for task in self._tasks:
            if not task.done():
                task._log_destroy_pending = False  # type: ignore[attr-defined]
                context = getattr(task, "context", None) or Context()
                self._refusals = 0
                context.run(_unwind, task.get_coro())
        for generator in self._generators:
            with suppress(BaseException):
                self._refusals = 0
                closing = _close(generator)
                closing.send(None)
                _unwind(closing)

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        # Held until the run ends: when the collector would finalise one is not replayable.
        self._generators.append(generator)
        self._sweep()

    def _sweep(self) -> None:
        if len(self._tasks) + len(self._generators) > self._sweep_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._generators = [g for g in self._generators if getattr(g, "ag_frame", None)]
            self._sweep_at = 64 + 2 * (len(self._tasks) + len(self._generators))

    def refuse(self) -> None:
        """Stops what a dropped body begins. One that keeps catching this is left to wait."""
        self._refusals += 1
        if self._refusals < _UNWIND_TRIES:
            raise Dropped

    def next_rank(self) -> int:
        self._rank += 1
        return self._rank

    def new_future(self) -> Future:
        if self.closed:
            self.refuse()
        future = Future(loop=self)
        self._rank = future.rank = self._rank + 1
        return future

    def create_future(self) -> Future:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "_wait" and frame.f_globals is vars(asyncio.tasks):
            _check_waitable(frame.f_locals["fs"])
        return self.new_future()

    def create_task(self, coro: Any, **options: Any) -> Task:
        if self.closed:
            coro.close()
            return self.new_future()  # type: ignore[return-value]
        frame = sys._getframe(1)
        for _ in range(4):
            if frame.f_globals is not _ASYNCIO_TASKS:
                break
            if frame.f_code.co_qualname in _AS_COMPLETED:
                return self._task_in_given_order(coro, frame)
            frame = frame.f_back  # type: ignore[assignment]
        return self._start(coro, options)

    def _start(self, coro: Any, options: dict[str, Any]) -> Task:
        self.machine.note_failure_in_hand()
        self._rank += 1
        if options.get("context") is None:
            options["context"] = copy_context()
        task = Task(self._rank, coro, loop=self, **options)
        task.context = options["context"]  # type: ignore[attr-defined]
        self._tasks.append(task)
        self._sweep()
        return task

    def _task_in_given_order(self, coro: Any, frame: FrameType) -> Task:
        """as_completed starts coroutines in the order of their addresses; this undoes that."""
        awaitable = coro
        if coro.__name__ == "_wrap_awaitable":  # asyncio's wrapper around a hook
            (awaitable,) = (getattr(coro, "cr_frame", None) or coro.gi_frame).f_locals.values()
            coro.close()
        if not self._in_order:
            given: Any = frame.f_locals.get("fs", frame.f_locals.get("aws"))
            if not isinstance(given, _ORDERED):
                if awaitable is not coro:  # a hook's own hash keeps the order
                    return self._start(_await(awaitable), {})
                _refuse_as_completed([coro], "a generator or a set of coroutines")
            new = [each for each in dict.fromkeys(given) if not asyncio.isfuture(each)]
            if sum(asyncio.isfuture(each) and each.done() for each in given) > 1:
                _refuse_as_completed(new, "finished tasks that are mixed with coroutines")
            for each in new:
                is_bare = asyncio.iscoroutine(each)
                self._in_order[id(each)] = self._start(each if is_bare else _await(each), {})
        return self._in_order.pop(id(awaitable))

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        if args and type(args[0]) in _HASHED_BY_ADDRESS:
            _check_not_as_completed(sys._getframe(1))
        handle = Handle(callback, args, context)
        if not self.closed:
            self.ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        return self.machine.start_timer(delay, callback, args, context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        return self.machine.start_timer(when - self.time(), callback, args, context)

    def time(self) -> float:
        return self.machine.seconds_since_start()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is not None and not self.closed:
            self.machine.warn("task_error_not_retrieved", error=type(error).__name__)

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return self.closed

    def get_debug(self) -> bool:
        return False

    def get_task_factory(self) -> None:
        return None

    run_in_executor = call_soon_threadsafe = _refuse("uses a thread")
    subprocess_exec = subprocess_shell = _refuse("starts a process")
    add_signal_handler = _refuse("handles a signal")
    getaddrinfo = getnameinfo = create_connection = create_server = _refuse("uses the network")
    create_unix_connection = create_unix_server = create_datagram_endpoint = getaddrinfo
    sock_connect = sock_accept = sock_recv = sock_sendall = add_reader = add_writer = getaddrinfo


_ASYNCIO_TASKS = vars(asyncio.tasks)
_AS_COMPLETED = ("as_completed", "_AsCompletedIterator.__init__")
_HASHED_BY_ADDRESS = (asyncio.Future, _ASYNCIO_TASKS["_GatheringFuture"])
_ORDERED: Any = (list, tuple, deque, dict, type({}.values()), type({}.keys()))


def _refuse_as_completed(unstarted: list[Any], what: str) -> NoReturn:
    for each in filter(asyncio.iscoroutine, unstarted):
        each.close()
    raise NondeterminismError(
        f"asyncio.as_completed at {caller()} cannot keep the order of {what}. "
        "Give it a list of coroutines, or tasks."
    )


def _check_not_as_completed(frame: FrameType) -> None:
    if frame.f_globals is _ASYNCIO_TASKS and frame.f_code.co_qualname in _AS_COMPLETED:
        finished = sum(each.done() for each in frame.f_locals["todo"])
        if finished > 1:
            _refuse_as_completed([], "gather()s or bare Future()s that have already finished")


async def _await(awaitable: Any) -> Any:
    return await awaitable


def _check_waitable(futures: Any) -> None:
    if len(futures) > 1 and not all(isinstance(each, Task | Future) for each in futures):
        raise NondeterminismError(
            f"asyncio.wait at {caller()} was given a gather() or a bare Future(), whose place in "
            "its result sets would not replay alike. Await that inside a task, and wait for it."
        )


async def _close(generator: AsyncGenerator[Any, Any]) -> None:
    with suppress(Exception):
        await generator.aclose()


def _unwind(coro: Any) -> None:
    with suppress(BaseException):
        for _ in range(_UNWIND_TRIES):  # a `finally` may wait again
            coro.throw(Dropped())
        # It catches everything, and would take the collector's GeneratorExit as a cue to go on,
        # outside any workflow. So it is never collected, not even as the interpreter exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(coro))
