"""A thread that names the code which blocks a worker's loop, and stops what hangs it."""

import asyncio
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from tarry import logs
from tarry.actors.run.actor import RunActor, at_work
from tarry.errors import StoreError
from tarry.runtime import sites
from tarry.store.rules.blame import IsMember, RecordHang
from tarry.store.store import Store, call_apart
from tarry.worker.crowding import Crowding
from tarry.worker.steps import attempt
from tarry.worker.steps.time_limits import HungError

_BLOCKED_SECONDS = 1.0
_LOOK_SECONDS = 0.25
_NUDGE = signal.SIGURG  # ignored by default. With a handler, it ends a call that waits


class Watchdog:
    """It blames by the loop's stack, so whoever is named is what is really running."""

    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._hung_seconds = max(lease, _BLOCKED_SECONDS)
        self._loop_thread = threading.get_ident()
        self._stopping = threading.Event()
        self._answered = True

    def start(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(_NUDGE) == signal.SIG_DFL:
            signal.signal(_NUDGE, _on_nudge)
        threading.Thread(target=self._watch, name="tarry-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _answer(self) -> None:
        self._answered = True

    def _looks(self) -> Iterator[None]:
        crowding, began = Crowding(), time.monotonic()
        try:
            while not self._stopping.wait(_LOOK_SECONDS):
                crowding.woke(time.monotonic() - began - _LOOK_SECONDS)
                yield
                began = time.monotonic()
        finally:
            crowding.relax()

    def _watch(self) -> None:
        # Looks are counted, not timed, so that a process that was paused is not blamed.
        missed = looks_at_same = 0
        seen = None
        for _ in self._looks():
            if self._answered:
                self._answered, missed, seen = False, 0, None
                try:
                    self._store.loop.call_soon_threadsafe(self._answer)
                except RuntimeError:  # the loop has closed
                    return
                continue
            missed += 1
            working = at_work(stack := self._stack())
            blocker = working or attempt.at_work(stack)
            looks_at_same, seen = looks_at_same + 1 if blocker == seen else 1, blocker
            if missed == _BLOCKED_SECONDS / _LOOK_SECONDS - 1:
                self._warn(working[0] if working else None)
            if blocker is not None and looks_at_same * _LOOK_SECONDS >= self._hung_seconds:
                if isinstance(blocker, tuple):
                    self._interrupt_body(blocker)
                else:
                    self._interrupt_step(blocker)
                looks_at_same = 0

    def _stack(self) -> FrameType | None:
        return sys._current_frames().get(self._loop_thread)

    def _warn(self, actor: RunActor | None) -> None:
        if (frame := self._stack()) is not None and self._store.loop.is_running():
            run = {"run_id": actor.run_id, "workflow": actor.workflow} if actor else {}
            logs.warn("loop_blocked", at=sites.describe_stack(frame), **run)

    def _interrupt_body(self, working: tuple[RunActor, FrameType]) -> None:
        actor, _ = working
        logs.get_logger().error("workflow_hung", run_id=actor.run_id)
        # Recorded from here, as a body that is stuck outside Python never lets the loop do it.
        with suppress(StoreError):
            asyncio.run(call_apart(self._store, RecordHang(actor.run_id)))
        if at_work(self._stack()) == working:
            actor.blame_for_hang()
            self._raise_in_the_loop()

    def _interrupt_step(self, blocker: attempt.Attempt) -> None:
        """Only once its result would be of no use, as it may simply be slow."""
        store, is_of_use = self._store, not blocker.is_overdue
        with suppress(StoreError):
            is_of_use = is_of_use and asyncio.run(call_apart(store, IsMember(store.id)))
        if not is_of_use and attempt.at_work(self._stack()) is blocker:
            logs.get_logger().error("step_hung", run_id=blocker.run_id, step=blocker.step.name)
            self._raise_in_the_loop()

    def _raise_in_the_loop(self) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._loop_thread), ctypes.py_object(HungError)
        )
        if signal.getsignal(_NUDGE) is _on_nudge:
            signal.pthread_kill(self._loop_thread, _NUDGE)


def _on_nudge(number: int, frame: FrameType | None) -> None:
    """Python raises the pending error as soon as it runs any code, such as this."""
