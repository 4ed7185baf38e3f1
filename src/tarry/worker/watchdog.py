"""A thread that names the code which blocks a worker's loop, and stops a body that hangs it."""

import asyncio
import ctypes
import sys
import threading
from contextlib import suppress

from tarry import logs
from tarry.actors.run.ports import Resident
from tarry.errors import StoreError
from tarry.runtime import sites
from tarry.store.rules.ownership import RecordHang
from tarry.store.store import Store

_BLOCKED_SECONDS = 1.0
_LOOK_SECONDS = 0.25


class HungError(BaseException):
    """Raised inside a body that has run for a whole lease without suspending."""


class Watchdog:
    def __init__(self, store: Store, lease: float) -> None:
        self._store = store
        self._hung_seconds = max(lease, _BLOCKED_SECONDS)
        self._loop_thread = threading.get_ident()
        self._stopping = threading.Event()
        self._answered = True
        self._actor: Resident | None = None
        self._turns = 0

    def watch(self, actor: Resident | None) -> Resident | None:
        """An actor calls this around all that it does, as one may evict another in its turn."""
        outer, self._actor = self._actor, actor
        self._turns += 1
        return outer

    def start(self) -> None:
        threading.Thread(target=self._watch, name="tarry-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _answer(self) -> None:
        self._answered = True

    def _watch(self) -> None:
        # Looks are counted, not timed, so that a process that was paused is not blamed.
        missed = same_turn = turns = 0
        while not self._stopping.wait(_LOOK_SECONDS):
            if self._answered:
                self._answered, missed, same_turn = False, 0, 0
                try:
                    self._store.loop.call_soon_threadsafe(self._answer)
                except RuntimeError:  # the loop has closed
                    return
                continue
            missed += 1
            same_turn, turns = same_turn + 1 if turns == self._turns else 1, self._turns
            actor = self._actor
            if missed == _BLOCKED_SECONDS / _LOOK_SECONDS - 1:
                self._warn(actor)
            if actor is not None and same_turn * _LOOK_SECONDS >= self._hung_seconds:
                self._interrupt(actor, turns)
                same_turn = 0

    def _warn(self, actor: Resident | None) -> None:
        frame = sys._current_frames().get(self._loop_thread)
        if frame is None or not self._store.loop.is_running():
            return
        run = {"run_id": actor.run_id, "workflow": actor.workflow} if actor else {}
        logs.warn("loop_blocked", at=sites.describe_stack(frame), **run)

    def _interrupt(self, actor: Resident, turns: int) -> None:
        logs.get_logger().error("workflow_hung", run_id=actor.run_id)
        # Recorded from here, as a body that is stuck outside Python never lets the loop do it.
        with suppress(StoreError):
            asyncio.run(self._record(actor.run_id))
        if self._turns == turns:
            actor.blame_for_hang()
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._loop_thread), ctypes.py_object(HungError)
            )

    async def _record(self, run_id: str) -> None:
        store = Store(self._store.backend.another())
        await store.open(create=False)
        try:
            await store.call(RecordHang(run_id))
        finally:
            await store.close()
