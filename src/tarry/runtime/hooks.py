"""A run's hooks: what the log records of each, and what the body has done with it.

The two are kept apart. The log moves a hook through the table below, one event at a time. The body
only sets `disposed`, and takes payloads. A flush writes the difference, so a first try, a retry
after a failed commit, a replay and the final drain all come to the same writes.

    NOTHING ── hook_created ──> CREATED ── hook_disposed ──> DISPOSED
       │                           ^
       ├── hook_carried ─> CARRIED ┘       (a hook that came through continue_as_new)
       └── hook_conflict ─> CONFLICT
"""

import enum
from collections import deque
from typing import TYPE_CHECKING, Any

from tarry.codec.typed import Codec
from tarry.errors import HookConflictError, HookDisposedError
from tarry.model.commands import CreateHook, DisposeHook
from tarry.model.events import HookCarried, HookConflict, HookCreated, HookDisposed, HookReceived
from tarry.runtime.loop import Future

if TYPE_CHECKING:
    from tarry.runtime.machine import Machine


class Recorded(enum.Enum):
    NOTHING = enum.auto()
    CARRIED = enum.auto()
    CREATED = enum.auto()
    CONFLICT = enum.auto()
    DISPOSED = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python


NOTHING, CARRIED, CREATED, CONFLICT, DISPOSED = Recorded

TRANSITIONS: dict[tuple[Recorded, type], Recorded] = {
    (NOTHING, HookCreated): CREATED,
    (NOTHING, HookConflict): CONFLICT,
    (NOTHING, HookCarried): CARRIED,
    (CARRIED, HookReceived): CARRIED,
    (CARRIED, HookCreated): CREATED,
    (CREATED, HookReceived): CREATED,
    (CREATED, HookDisposed): DISPOSED,
}
OVER = (CONFLICT, DISPOSED)


class HookRecord:
    def __init__(self, machine: "Machine", hook_id: str, token: str) -> None:
        self.machine = machine
        self.hook_id = hook_id
        self.token = token
        self.rank = machine.loop.next_rank()
        # From the log.
        self.recorded = NOTHING
        self.conflicting_run_id: str | None = None
        self.buffer: deque[tuple[HookReceived, Any]] = deque()
        self.buffered_bytes = 0
        # From the body. A carried hook has no `create` until the body waits on its token again.
        self.create: CreateHook | None = None
        self.codec: Codec | None = None
        self.site = ""
        self.generated = False
        self.disposed = False
        self.closing = False
        self.asked_for_conflict = False
        self.open_asks: dict[int, tuple[Any, str]] = {}  # by the id() of the payload taken
        # Live subscriptions.
        self._takers: deque[Future] = deque()
        self._watchers: list[Future] = []

    def __str__(self) -> str:
        return f"waits on the hook {self.token!r}"

    def disposal_owed(self) -> DisposeHook:
        if not self.closing:
            return DisposeHook(self.hook_id, self.token, len(self.buffer), None)
        asks = [resume_id for _, resume_id in self.open_asks.values()]
        asks += [event.resume_id for event, _ in self.buffer if event.asks]
        return DisposeHook(self.hook_id, self.token, 0, asks)

    def move_to(self, recorded: Recorded) -> None:
        self.recorded = recorded
        self._wake_all(self._watchers)
        if recorded in OVER:
            self._wake_all(self._takers)

    def deliver(self, event: HookReceived, payload: Any) -> None:
        self.buffer.append((event, payload))
        self._account(1, len(event.payload))
        self._wake_one()

    def unpack_carried(self) -> list[HookReceived]:
        """Empties the buffer of the payloads that came before the hook's type was known."""
        carried = [event for event, _ in self.buffer]
        self._account(-len(carried), -self.buffered_bytes)
        self.buffer.clear()
        return carried

    def dispose(self, *, closing: bool = False) -> None:
        if self.disposed or self.machine.loop.closed:
            return
        self.machine.note_failure_in_hand()
        self._account(-len(self.buffer), -self.buffered_bytes)
        self.disposed, self.closing = True, closing
        self.machine.hook_disposed_by_body(self)
        self._wake_all(self._takers)

    async def take(self) -> Any:
        """The next payload. It leaves the buffer only as this returns, so a cancel loses none."""
        while self.disposed or not self.buffer:
            if self.recorded is CONFLICT:
                raise HookConflictError(self.token, self.conflicting_run_id)
            if self.disposed or self.recorded is DISPOSED:
                raise HookDisposedError(self.token)
            taker = self.machine.loop.new_future()
            self._takers.append(taker)
            try:
                await taker
            except BaseException:
                if taker.cancelled():
                    self._drop_cancelled_takers()
                elif self.buffer:
                    self._wake_one()
                raise
        self._account(-1, -len(self.buffer[0][0].payload))
        return self._hand_over()

    async def conflict(self) -> str | None:
        self.asked_for_conflict = True
        while self.recorded is NOTHING:
            await self._change()
        return self.conflicting_run_id

    async def close(self) -> list[Any]:
        self.dispose(closing=True)
        while self.recorded not in OVER:
            await self._change()
        return [self._hand_over() for _ in range(len(self.buffer))]

    def _hand_over(self) -> Any:
        event, payload = self.buffer.popleft()
        if event.asks:
            self.open_asks[id(payload)] = payload, event.resume_id
        return payload

    def _account(self, count: int, size: int) -> None:
        if not self.disposed:
            self.buffered_bytes += size
            self.machine.buffered += count
            self.machine.buffered_bytes += size

    def _change(self) -> Future:
        self._watchers.append(self.machine.loop.new_future())
        return self._watchers[-1]

    def _wake_one(self) -> None:
        self._drop_cancelled_takers()
        if self._takers:
            self._takers.popleft().set_result(None)

    def _drop_cancelled_takers(self) -> None:
        while self._takers and self._takers[0].done():
            self._takers.popleft()

    @staticmethod
    def _wake_all(waiters: deque[Future] | list[Future]) -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        waiters.clear()
