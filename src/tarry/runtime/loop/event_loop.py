"""The loop itself."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import Context, copy_context
from itertools import filterfalse
from typing import Any, Protocol

from tarry.runtime.loop import internals, refusals, unwinding
from tarry.runtime.loop.futures import Future, Handle, Task

_ROUNDS_WITHOUT_SUSPENDING = 1_000_000
_ORDERED: Any = (list, tuple, deque, dict, type({}.values()), type({}.keys()))


class Owner(Protocol):
    """The body that a loop runs, which gives it its time and its timers."""

    def seconds_since_start(self) -> float: ...
    def call_later(
        self, delay: float, callback: Callable[..., Any], args: Any, context: Context | None
    ) -> Handle: ...
    def starting_task(self) -> None: ...
    def task_failed(self, error: BaseException) -> None: ...


class _Running(threading.local):
    owner: Any = None


running = _Running()  # asyncio's own answer costs a system call


class Loop(asyncio.AbstractEventLoop):
    """Runs one body's tasks in a fixed order, inside a callback of the real loop."""

    _groups: Sequence[internals.OpenGroup] = ()  # as the run's cancel found them

    def __init__(self, owner: Owner, salt: int) -> None:
        self._owner = owner
        self.ready: deque[Handle] = deque()
        self.closed = False
        self._stopping = False
        # The high bits differ between runs, as asyncio also keeps one set of every task.
        self._rank = salt << 28
        self._tasks: list[Task] = []
        self._generators: list[AsyncGenerator[Any, Any]] = []
        self._sweep_at = 64
        self._refusals = 0
        self._started_early: dict[int, Task] = {}  # for as_completed, by the awaitable's id()

    def run(self, first: Callable[[], object] | None = None) -> None:
        """Runs until every task waits, or until `halt()`."""
        outer, outer_owner = internals.get_running_loop(), running.owner
        hooks = sys.get_asyncgen_hooks()
        internals.set_running_loop(self)
        running.owner = self._owner
        sys.set_asyncgen_hooks(self._keep_generator, None)
        try:
            if first is not None:
                Context().run(first)
            self._run_ready()
        finally:
            sys.set_asyncgen_hooks(*hooks)
            internals.set_running_loop(outer)
            running.owner = outer_owner

    def deliver_cancel(self, cancel: Callable[[], object]) -> None:
        """Runs all that follows from it before the callbacks that are ready.

        Python 3.11's wait_for drops a cancel that a result has overtaken.
        """
        waiting = [*self.ready]
        self.ready.clear()
        self._groups = internals.groups_that_may_drop_a_cancel(self._tasks)
        try:
            self.run(cancel)
        finally:
            self.ready.extend(waiting)
        self._groups = [group for group in self._groups if group.was_cancelled]

    def _renew_dropped_cancel(self) -> None:
        """At the task's next wait, once it has dealt with the errors that took its place."""
        task = asyncio.current_task(self)
        dropped = [each for each in self._groups if each.parent is task and each.has_dropped_it]
        if task is not None and dropped and sys.exception() is None:
            self._groups = [each for each in self._groups if each not in dropped]
            task.cancel()

    def _run_ready(self) -> None:
        ready, rounds = self.ready, 0
        while ready:
            for _ in range(len(ready)):
                if self._stopping:
                    return
                handle = ready.popleft()
                if handle.callback is not None:
                    try:
                        handle.context.run(handle.callback, *handle.args)
                    except (Exception, SystemExit) as error:
                        self.call_exception_handler({"exception": error})
            rounds += 1
            if rounds == _ROUNDS_WITHOUT_SUSPENDING:
                refusals.spinning()

    def halt(self) -> None:
        """Runs no more callbacks, not even those that are ready."""
        self._stopping = True

    def wind_down(self) -> None:
        """Cancels the tasks and closes the generators that a finished body left behind."""
        self._stopping = False
        if left := [*filterfalse(Task.done, self._tasks)]:
            self.run(lambda: [task.cancel() for task in left])
        if self._generators:
            self.run(lambda: [self.create_task(unwinding.close(g)) for g in self._generators[:]])

    def drop(self) -> None:
        """Unwinds whatever still waits."""
        self.closed = self._stopping = True
        if self._generators or not all(map(Task.done, self._tasks)):
            with unwinding.quietly():
                self.run(self._unwind_all)
        self.ready.clear()
        self._tasks.clear()
        self._generators.clear()
        del self._owner  # no cycle is left, so the memory is free at once

    def _unwind_all(self) -> None:
        for task in self._tasks:
            if not task.done():
                internals.let_go_quietly(task)
                self._refusals = 0
                task.context.run(unwinding.unwind, task.get_coro())
        for generator in self._generators:
            self._refusals = 0
            unwinding.unwind_generator(generator)

    def refuse_if_closed(self) -> None:
        """Stops what a dropped body begins. One that keeps catching this is left to wait."""
        if self.closed:
            self._refusals += 1
            if self._refusals < unwinding.TRIES:
                raise unwinding.Dropped

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        # Held until the run ends: when the collector would finalise one is not replayable.
        self._generators.append(generator)
        self._forget_finished()

    def _forget_finished(self) -> None:
        if len(self._tasks) + len(self._generators) > self._sweep_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._generators = [g for g in self._generators if getattr(g, "ag_frame", None)]
            self._sweep_at = 64 + 2 * (len(self._tasks) + len(self._generators))

    def next_rank(self) -> int:
        self._rank += 1
        return self._rank

    def new_future(self) -> Future:
        if self.closed:
            self.refuse_if_closed()
        if self._groups:
            self._renew_dropped_cancel()
        future = Future(loop=self)
        self._rank = future.rank = self._rank + 1
        return future

    # What asyncio calls.

    def create_future(self) -> Future:
        if futures := internals.waited_on(sys._getframe(1)):
            refusals.check_waitable(futures)
        return self.new_future()

    def create_task(self, coro: Any, **options: Any) -> Task:
        if self.closed:
            coro.close()
            return self.new_future()  # type: ignore[return-value]
        if (given := internals.given_to_as_completed(sys._getframe(1))) is not None:
            return self._task_in_given_order(coro, given)
        return self.start(coro, options)

    def start(self, coro: Any, options: dict[str, Any]) -> Task:
        self._owner.starting_task()
        self._rank += 1
        if options.get("context") is None:
            options["context"] = copy_context()
        task = Task(self._rank, coro, self, options)
        self._tasks.append(task)
        self._forget_finished()
        return task

    def _task_in_given_order(self, coro: Any, given: Any) -> Task:
        """as_completed asks for tasks in the order of their addresses. At its first, all start."""
        awaitable = internals.unwrapped(coro)
        if not self._started_early:
            if not isinstance(given, _ORDERED):
                if awaitable is not coro:  # a hook's own hash keeps the order
                    return self.start(_await(awaitable), {})
                refusals.as_completed([coro], "a generator or a set of coroutines")
            new = [each for each in dict.fromkeys(given) if not asyncio.isfuture(each)]
            if sum(asyncio.isfuture(each) and each.done() for each in given) > 1:
                refusals.as_completed(new, "finished tasks that are mixed with coroutines")
            for each in new:
                is_bare = asyncio.iscoroutine(each)
                self._started_early[id(each)] = self.start(each if is_bare else _await(each), {})
        return self._started_early.pop(id(awaitable))

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        if (
            args
            and type(args[0]) in internals.HASHED_BY_ADDRESS
            and internals.finished_in_as_completed(sys._getframe(1)) > 1
        ):
            refusals.as_completed([], "gather()s or bare Future()s that have already finished")
        handle = Handle(callback, args, context)
        if not self.closed:
            self.ready.append(handle)
        return handle

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        return self._owner.call_later(delay, callback, args, context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        return self._owner.call_later(when - self.time(), callback, args, context)

    def time(self) -> float:
        return self._owner.seconds_since_start()

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is not None and not self.closed:
            self._owner.task_failed(error)

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return self.closed

    get_debug = staticmethod(bool)  # gives False, and every future asks

    def get_task_factory(self) -> None:
        return None

    run_in_executor = call_soon_threadsafe = refusals.method("uses a thread")
    subprocess_exec = subprocess_shell = refusals.method("starts a process")
    add_signal_handler = refusals.method("handles a signal")
    getaddrinfo = getnameinfo = create_connection = create_server = refusals.method(
        "uses the network"
    )
    create_unix_connection = create_unix_server = create_datagram_endpoint = getaddrinfo
    sock_connect = sock_accept = sock_recv = sock_sendall = add_reader = add_writer = getaddrinfo


async def _await(awaitable: Any) -> Any:
    return await awaitable
