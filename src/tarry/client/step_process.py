"""The program of a child process, which runs its worker's steps with `process=True`."""

import asyncio
import fcntl
import inspect
import logging
import os
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from tarry.client.blocking import SyncClient
from tarry.client.connection import Client
from tarry.codec import failures
from tarry.codec.signature import Signature
from tarry.errors import EntityConflictError, FatalError
from tarry.runtime.current import StepScope, Stream, StreamVerb, step_scope
from tarry.runtime.framework import FRAMEWORKS
from tarry.runtime.specs import IN_PROCESSES, StepSpec
from tarry.worker import forks
from tarry.worker.steps import exits, talk

# A burst of heartbeats goes out at once, so that a crash loses none. A longer one is thinned.
_BEATS_IN_A_BURST = 64
_BEATS_A_SECOND = 100
_THINNED_SECONDS = 0.05


class _Line:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._incoming = self._socket.makefile("rb")
        self.lock = threading.RLock()
        # Or the worker would not see this process die.
        os.register_at_fork(after_in_child=self._close)

    def _close(self) -> None:
        if self._socket.fileno() >= 0:
            os.close(self._socket.detach())

    def say(self, message: talk.Message) -> None:
        self._socket.sendall(talk.encode(message))

    def fileno(self) -> int:
        return self._socket.fileno()

    def hear(self) -> Any:
        length = int.from_bytes(self._incoming.read(talk.LENGTH_BYTES))
        if not length:
            os._exit(0)
        return talk.decode(self._incoming.read(length))


class _Outlet:
    """Passes everything on to the worker, in order."""

    def __init__(self, line: _Line) -> None:
        self._line = line
        self._is_over = self._is_beat_due = False
        self._checkpoint = self._sent = None
        self._credit, self._credited_at = float(_BEATS_IN_A_BURST), time.monotonic()
        self._waits = 0

    def beat(self, checkpoint: Any) -> None:
        if self._is_over:
            raise asyncio.CancelledError("The attempt is over.")
        self._checkpoint = checkpoint or self._checkpoint
        if not self._is_beat_due:
            self._is_beat_due, now = True, time.monotonic()
            earned = (now - self._credited_at) * _BEATS_A_SECOND
            self._credit, self._credited_at = min(self._credit + earned, _BEATS_IN_A_BURST), now
            if self._credit >= 1:
                self._credit -= 1
                self.say(None)
            else:
                threading.Timer(_THINNED_SECONDS, self.say, [None]).start()

    async def send(self, stream: Stream, verb: StreamVerb, chunk: bytes = b"") -> None:
        self._ask(talk.Send(stream, verb, chunk))

    @contextmanager
    def lend(self) -> Iterator[None]:
        self._count_waits(1)
        try:
            yield
        finally:
            self._count_waits(-1)

    def _count_waits(self, change: int) -> None:
        with self._line.lock:
            earlier, self._waits = self._waits, self._waits + change
            if not (earlier and self._waits):
                self.say(talk.Lend(begins=bool(self._waits)))

    @contextmanager
    def entered_by_the_worker(self, place: int) -> Iterator[None]:
        self._ask(talk.Enter(place))
        try:
            yield
        except BaseException as error:  # it comes back, unless the context manager swallows it
            self._ask(talk.Exit(failures.capture(error)))
        else:
            self._ask(talk.Exit(None))

    def close(self) -> None:
        with self._line.lock:
            self.say(None)
            self._is_over = True

    def say(self, message: talk.Message | None) -> None:
        """After the heartbeat that is due."""
        with self._line.lock:
            if self._is_beat_due and not self._is_over:
                self._is_beat_due, latest = False, self._checkpoint
                self._line.say(talk.Beat(None if latest is self._sent else latest))
                self._sent = latest
            if message is not None and not self._is_over:
                self._line.say(message)

    def _ask(self, message: talk.Message) -> None:
        with self._line.lock:
            if self._is_over:
                raise EntityConflictError("This attempt is over, and may write no more.")
            self.say(message)
            if failure := self._line.hear().failure:
                raise failures.restore(failure)


class _ToTheWorker(logging.Handler):
    """For an application that sets up its logging when it starts, and not when it is imported."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="backslashreplace").decode()
        if (scope := step_scope.get()) is not None and isinstance(scope.outlet, _Outlet):
            scope.outlet.say(talk.Log(record.name, record.levelno, text))
        elif logging.lastResort is not None and record.levelno >= logging.WARNING:
            logging.lastResort.handle(record)


class _Steps:
    def __init__(self, line: _Line) -> None:
        self._line = line
        self._loaded: dict[object, StepSpec] = {}
        self._runner = asyncio.Runner()  # one loop for all, as a module's clients may keep to it
        self._has_loop = False
        self._exit = ExitStack()

    def next_message(self) -> Any:
        """Meanwhile the tasks that async steps have left go on, as they would in the worker."""
        if self._has_loop and asyncio.all_tasks(loop := self._runner.get_loop()):
            loop.add_reader(self._line, loop.stop)
            loop.run_forever()
            loop.remove_reader(self._line)
        return self._line.hear()

    def load(self, load: talk.Load) -> talk.Done:
        address, sys.argv = load.address, load.argv
        if Client.on_demand is None:
            Client.on_demand = SyncClient(load.store, encryption_keys=load.keys).opened
        if address.is_main:
            Client.refusal = (
                f"The step {load.name} has process=True, so a child process imports "
                f'{address.file}. Start the program under `if __name__ == "__main__":`.'
            )
        try:
            for name in () if self._loaded else load.set_ups:
                pkgutil.resolve_name(name)()
            module = address.load(load.package)
        finally:
            Client.refusal = None
        logging.basicConfig(level=load.log_level, handlers=[_ToTheWorker()], format="%(message)s")
        step = IN_PROCESSES.get((address.file, address.function, load.full_name))
        if step is None:  # it is made a step elsewhere
            function: Any = module
            for name in address.function.split("."):
                function = getattr(function, name, None)
            if load.has_around or not inspect.isfunction(function):
                raise FatalError(
                    f"The step {load.name} has process=True, and importing {address.file} does "
                    "not define it. Put its decorator at the top of that file."
                )
            step = StepSpec(function, load.name, None, Signature.of(function, load.name, {}))
        self._loaded[address, load.full_name] = step
        return talk.Done()

    def call(self, call: talk.Call) -> talk.Done:
        step, outlet = self._loaded[call.address, call.full_name], _Outlet(self._line)
        scope = StepScope(*call.scope)
        scope.outlet, scope.lend_thread = outlet, outlet.lend
        step_scope.set(scope)
        try:
            args, kwargs = step.form_spelt(call.spelling).decode(call.arguments)
            function = partial(step.function, *args, **kwargs)
            work = partial(forks.call_unforked, partial(self._to_its_end, function))
            value = _inside(step, scope, outlet, work) if step.around or FRAMEWORKS else work()
            return talk.Done(step.signature.result.encode(value, f"{step.name}() result"))
        except BaseException as error:
            return talk.Done(failure=failures.capture(error), judgement=step.retries.judge(error))
        finally:
            outlet.close()

    def _to_its_end(self, function: Callable[[], Any]) -> Any:
        if inspect.isawaitable(value := function()):
            if not self._has_loop:
                self._has_loop = True
                self._exit.enter_context(exits.contained(self._runner.get_loop()))
            result, error = self._runner.run(_result_of(value), context=copy_context())
            if error is not None:
                raise error
            return result
        return value


async def _result_of(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    own = forks.generation
    try:
        return await awaitable, None
    except BaseException as error:
        if own != forks.generation:
            forks.end_child(error)
        return None, error


def _inside(step: StepSpec, scope: StepScope, outlet: _Outlet, work: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        for framework in FRAMEWORKS:
            stack.enter_context(framework.around_plain(scope.info()))
        for place, make in enumerate(step.around):
            is_async = isinstance(manager := make(scope.info()), AbstractAsyncContextManager)
            stack.enter_context(outlet.entered_by_the_worker(place) if is_async else manager)
        return work()
    return None  # a context manager has swallowed the error


def _end_with_the_worker(lifeline: int) -> None:
    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(lifeline, False)
    threading.Thread(target=watch, daemon=True).start()
    # On Linux this signal ends it even while a step holds the GIL.
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def serve(descriptor: int, lifeline: int) -> None:
    _end_with_the_worker(lifeline)
    # A supervisor may signal every process of a service. The worker decides when this one stops.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    steps = _Steps(line := _Line(descriptor))
    with forks.kept_apart():
        while True:
            message = steps.next_message()
            act: Any = steps.load if isinstance(message, talk.Load) else steps.call
            try:
                done = Context().run(act, message)
            except BaseException as error:
                done = talk.Done(failure=failures.capture(error))
            with suppress(ValueError, OSError):  # the step may have closed it
                sys.stdout.flush()
            line.say(done)
