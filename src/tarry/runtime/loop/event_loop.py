"""The loop itself."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import nullcontext
from contextvars import Context, copy_context
from itertools import filterfalse
from typing import Any, Protocol

from tarry.errors import NondeterminismError
from tarry.runtime.loop import internals, refusals, scopes, unwinding
from tarry.runtime.loop.futures import Future, Handle, Task
from tarry.runtime.loop.threads import InPlace, running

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
    def using_a_thread(self) -> None: ...


class Loop(asyncio.AbstractEventLoop):
    """Runs one body's tasks in a fixed order, inside a callback of the real loop."""

    _groups: Sequence[internals.OpenGroup] = ()  # as the run's cancel found them
    _deliveries: scopes.Deliveries | None = None
    _outer: Any = None  # the real loop
    _not_before = 0.0  # rounding must not have a timer fire before its time
    refusal: NondeterminismError | None = None  # the first, whether or not the body has caught it

    def __init__(self, owner: Owner, salt: int) -> None:
        self._owner = owner
        self.ready: deque[Handle] = deque()
        self.closed = False
        self.is_attended = False  # its machine is at work. At other times nothing may wake a task
        self._stopping = False
        # The high bits differ between runs, as asyncio also keeps one set of every task.
        self._rank = salt << 28
        self._tasks: list[Task] = []
        self._generators: list[tuple[AsyncGenerator[Any, Any], Any]] = []  # and who began each
        self._sweep_at = 64
        self._refusals = 0
        self._started_early: dict[int, Task] = {}  # for as_completed, by the awaitable's id()

    def run(self, first: Callable[[], object] | None = None) -> None:
        """Runs until every task waits, or until `halt()`."""
        outer, outer_owner = internals.get_running_loop(), running.owner
        hooks, self._outer = sys.get_asyncgen_hooks(), outer
        if self._deliveries is not None:
            self.ready.extend(self._deliveries.take_resting())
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
            self.run(self._close_generators)

    def _close_generators(self) -> None:
        for generator, task in self._generators[:]:
            self.start(unwinding.close(generator), {"context": task and task.context})

    def drop(self) -> None:
        """Unwinds whatever still waits."""
        self.closed = self._stopping = True
        if waits := self._generators or not all(map(Task.done, self._tasks)):
            with unwinding.quietly():
                self.run(self._unwind_all)
        scopes.forget(self, self._tasks if waits else ())
        self._deliveries = self.refusal = None
        self.ready.clear()
        self._tasks.clear()
        self._generators.clear()
        del self._owner  # no cycle is left, so the memory is free at once

    def _unwind_all(self) -> None:
        for task in self._tasks:
            if not task.done():
                internals.let_go_quietly(task)
                self._refusals = 0
                with internals.as_current(task):
                    task.context.run(unwinding.unwind, task.get_coro())
        for generator, task in self._generators:
            self._refusals = 0
            with internals.as_current(task) if task else nullcontext():
                (task.context if task else Context()).run(unwinding.unwind_generator, generator)

    def refused(self, error: NondeterminismError) -> NondeterminismError:
        self.refusal = self.refusal or error
        return error

    def deliveries(self) -> scopes.Deliveries:
        if self._deliveries is None:
            self._deliveries = scopes.Deliveries()
        return self._deliveries

    def refuse_if_closed(self) -> None:
        """Stops what a dropped body begins. One that keeps catching this is left to wait."""
        if self.closed:
            self._refusals += 1
            if self._refusals < unwinding.TRIES:
                raise unwinding.Dropped

    def _keep_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        # Held until the run ends: when the collector would finalise one is not replayable.
        self._generators.append((generator, asyncio.current_task(self)))
        self._forget_finished()

    def _forget_finished(self) -> None:
        if len(self._tasks) + len(self._generators) > self._sweep_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._generators = [g for g in self._generators if getattr(g[0], "ag_frame", None)]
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
        if futures := internals.waited_on(caller := sys._getframe(1)):
            refusals.check_waitable(futures)
        elif internals.wraps_a_threads_future(caller):
            self._owner.using_a_thread()
        return self.new_future()

    def create_task(self, coro: Any, **options: Any) -> Task:
        if (caller := sys._getframe(1)).f_code.co_name == "__del__" and self._outer is not None:
            # The collector has found a step's HTTP client, say, which closes itself so.
            return self._outer.create_task(coro, context=Context())  # type: ignore[no-any-return]
        if self.closed:
            coro.close()
            return self.new_future()  # type: ignore[return-value]
        if (given := internals.given_to_as_completed(caller)) is not None:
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
        handle = Handle(callback, args, context)
        if self.closed:
            return handle
        if not self.is_attended:
            raise self.refused(refusals.woken_from_outside())
        if args and (kind := type(args[0])) is not Future:
            if kind not in internals.HASHED_BY_ADDRESS:
                is_repeat = scopes.is_delivering(sys._getframe(1))
                if is_repeat and not self.deliveries().repeat_now(args[0], handle):
                    return handle
            elif internals.finished_in_as_completed(sys._getframe(1)) > 1:
                refusals.as_completed([], "gather()s or bare Future()s that have already finished")
        self.ready.append(handle)
        return handle

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        if not (self.closed or running.owner is self._owner):
            raise self.refused(refusals.woken_from_outside())
        return self.call_soon(callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Future:  # type: ignore[override]
        if not isinstance(executor, InPlace):
            self._owner.using_a_thread()
            raise self.refused(refusals.belongs_in_a_step("uses a thread"))
        future = self.new_future()
        future.set_result(func(*args))
        return future

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        return self._owner.call_later(delay, callback, args, context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., Any], *args: Any, context: Context | None = None
    ) -> Handle:
        delay = when - self.time()
        return self._owner.call_later(delay, self._reach, (when, callback, *args), context)

    def _reach(self, when: float, callback: Callable[..., Any], *args: Any) -> None:
        self._not_before = max(self._not_before, when)
        callback(*args)

    def time(self) -> float:
        return max(self._owner.seconds_since_start(), self._not_before)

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

    subprocess_exec = subprocess_shell = refusals.method("starts a process")
    add_signal_handler = refusals.method("handles a signal")
    getaddrinfo = getnameinfo = create_connection = create_server = refusals.method(
        "uses the network"
    )
    create_unix_connection = create_unix_server = create_datagram_endpoint = getaddrinfo
    sock_connect = sock_accept = sock_recv = sock_sendall = add_reader = add_writer = getaddrinfo


async def _await(awaitable: Any) -> Any:
    return await awaitable
