"""The child processes that run steps with `process=True`. Their own side is in `client/`."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio.to_thread
from msgspec.structs import astuple

from tarry.codec import failures
from tarry.errors import TarryError
from tarry.runtime.current import StepScope
from tarry.runtime.framework import FRAMEWORKS
from tarry.runtime.specs import CallForm, StepSpec, spelling_of
from tarry.store.store import Store
from tarry.worker.steps import talk
from tarry.worker.steps.outlet import Outlet

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; from tarry.client import step_process; "
    "step_process.serve(*map(int, sys.argv[1:3]))"
)
_IMPORT_SECONDS = 60
_PLAIN_FIELDS = StepScope.__struct_fields__.index("outlet")


class ProcessDiedError(TarryError):
    pass


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Child:
    """A fresh interpreter, as a fork of a process with threads may inherit their locks."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        # The child ends when this pipe does, so it cannot outlive a worker that is killed.
        its_end, our_end = os.pipe()
        self._lifeline = open(our_end, "wb")  # noqa: SIM115
        with theirs, open(its_end, "rb"), _holding_back_sigterm():
            given = theirs.fileno(), its_end
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, (*given, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=given,
                start_new_session=True,
            )
        self._writer: asyncio.StreamWriter | None = None
        self._loaded: dict[object, StepSpec] = {}
        self.is_idle = False

    def suits(self, step: StepSpec) -> bool:
        """Not if it has imported a definition that has since been replaced."""
        is_alive = self._process.poll() is None
        return is_alive and self._loaded.get((step.address, step.full_name), step) is step

    async def load(self, step: StepSpec, store: Store) -> None:
        assert step.address is not None
        if self._writer is None:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        if (key := (step.address, step.full_name)) not in self._loaded:
            package = getattr(sys.modules["__main__"], "__package__", None)
            about = step.name, step.full_name, bool(step.around)
            level = logging.getLogger().level
            set_ups = [each.set_up for each in FRAMEWORKS]
            opened = store.backend.location, store.warden.keys.texts()
            self._say(talk.Load(step.address, *about, sys.argv, package, *opened, level, set_ups))
            limit = step.timeout or step.heartbeat_timeout
            with anyio.move_on_after(limit and max(limit, _IMPORT_SECONDS)) as waiting:
                loaded: Any = await self._hear(step)
            if waiting.cancelled_caught:
                raise TimeoutError(f"The process of the step {step.name} hung as it imported it.")
            if loaded.failure is not None:
                raise failures.restore(loaded.failure)
            self._loaded[key] = step

    async def call(
        self, step: StepSpec, scope: StepScope, outlet: Outlet, form: CallForm, data: bytes
    ) -> bytes:
        assert step.address is not None
        fields = [*astuple(scope)[:_PLAIN_FIELDS]]
        self._say(talk.Call(step.address, step.full_name, fields, spelling_of(form), data))
        with ExitStack() as loan:
            done = await self._serve(step, scope, loan)
        self.is_idle = True
        if done.failure is not None:
            outlet.judged = failures.restore(done.failure), done.judgement
            raise outlet.judged[0]
        return done.value  # type: ignore[no-any-return]

    async def _serve(self, step: StepSpec, scope: StepScope, loan: ExitStack) -> Any:
        """Until the call is done, or the innermost async context manager is left."""
        assert scope.outlet is not None
        while not isinstance(message := await self._hear(step), talk.Done | talk.Exit):
            if isinstance(message, talk.Beat):
                scope.outlet.beat(message.checkpoint)
            elif isinstance(message, talk.Log):
                logging.getLogger(message.logger).log(message.level, "%s", message.text)
            elif isinstance(message, talk.Lend):
                loan.enter_context(scope.lend_thread()) if message.begins else loan.close()
            elif isinstance(message, talk.Send):
                async with self._answering():
                    await scope.outlet.send(message.stream, message.verb, message.chunk)
            elif isinstance(message, talk.Enter):
                async with self._answering(), step.around[message.place](scope.info()):
                    self._say(talk.Done())
                    if failure := (await self._serve(step, scope, loan)).failure:
                        raise failures.restore(failure)
        return message

    @asynccontextmanager
    async def _answering(self) -> AsyncIterator[None]:
        try:
            yield
        except ProcessDiedError:
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self._say(talk.Done(failure=failures.capture(error)))
        else:
            self._say(talk.Done())

    def _say(self, message: talk.Message) -> None:
        assert self._writer is not None
        if not self._writer.is_closing():
            self._writer.write(talk.encode(message))

    async def _hear(self, step: StepSpec) -> talk.AnyMessage:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            length = int.from_bytes(await self._reader.readexactly(talk.LENGTH_BYTES))
            return talk.decode(await self._reader.readexactly(length))
        with anyio.move_on_after(1):  # it may have only closed the socket
            await anyio.to_thread.run_sync(self._process.wait, abandon_on_cancel=True)
        code = self._process.returncode or 0
        how = f"of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with code {code}"
        raise ProcessDiedError(f"The process of the step {step.name} died {how}.")

    async def end(self) -> None:
        """Kills it, with its process group."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        (self._writer or self._socket).close()
        self._lifeline.close()
        await asyncio.to_thread(self._process.wait)


@contextmanager
def _holding_back_sigterm() -> Iterator[None]:
    """A child inherits that, and so is safe from it until it has its handler."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


class Processes:
    """Their gate bounds how many are at work. A child that is not idle after a call is killed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._idle: list[Child] = []
        self._most_idle = cores()

    async def take(self, step: StepSpec) -> Child:
        while self._idle and not self._idle[-1].suits(step):
            await self._idle.pop().end()
        child = self._idle.pop() if self._idle else Child()
        child.is_idle = False
        try:
            await child.load(step, self._store)
        except BaseException:
            await child.end()
            raise
        return child

    async def give_back(self, child: Child) -> None:
        if child.is_idle and len(self._idle) < self._most_idle:
            self._idle.append(child)
        else:
            await child.end()

    async def close(self) -> None:
        self._most_idle = 0
        while self._idle:
            await self._idle.pop().end()
