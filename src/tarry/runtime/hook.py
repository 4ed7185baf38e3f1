"""One hook: what the log records of it, and what the body has done with it.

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
from typing import Any

from msgspec.structs import replace

from tarry.codec.payloads import PayloadCodec
from tarry.errors import HookConflictError, HookDisposedError
from tarry.model.commands import DisposeHook, Reply, TakeMore
from tarry.model.events import HookCarried, HookConflict, HookCreated, HookDisposed, HookReceived
from tarry.runtime import sites
from tarry.runtime.divergence import Words
from tarry.runtime.journal import Journal
from tarry.runtime.loop.futures import Future
from tarry.runtime.strays import Strays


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


class Tally:
    """What the hooks of one body report to it, together."""

    __slots__ = (
        "asked_about",
        "buffered",
        "buffered_bytes",
        "strays",
        "took_from",
        "unread_posts",
        "wanting_more",
    )

    def __init__(self) -> None:
        self.buffered = 0  # payloads that are logged, and that the body may still take
        self.buffered_bytes = 0
        self.asked_about: set[str] = set()  # ids of hooks whose conflict, if any, is expected
        self.strays: Strays | None = None  # they count as buffered
        self.unread_posts: dict[str, int] = {}  # how many are buffered, by the id of the hook
        self.took_from: set[str] = set()  # tokens
        self.wanting_more: set[str] = set()  # ids of hooks that have yet to ask the store for it

    def add_stray(self, event: HookReceived) -> None:
        assert self.strays is not None
        self.buffered += 1
        self.buffered_bytes += len(event.payload)
        self.strays.add(event)


class OpenReply:
    __slots__ = ("resume_id", "site")
    does = "sends another reply"

    def __init__(self, resume_id: str, site: str) -> None:
        self.resume_id = resume_id
        self.site = site


class HookRecord:
    __slots__ = (
        *("_buffered_bytes", "_closing", "_journal", "_open_asks", "_takers", "_tally"),
        *("_batch", "has_more"),
        *("_watchers", "buffer", "codec", "conflicting_run_id", "disposed", "hook_id"),
        *("is_generated", "is_repeated", "rank", "recorded", "shape", "site", "token"),
    )

    def __init__(self, journal: Journal, tally: Tally, hook_id: str, token: str) -> None:
        self._journal = journal
        self._tally = tally
        self.hook_id = hook_id
        self.token = token
        self.rank = journal.loop.next_rank()
        # From the log.
        self.recorded = NOTHING
        self.conflicting_run_id: str | None = None
        self.buffer: deque[tuple[HookReceived, Any]] = deque()
        self._buffered_bytes = 0
        self.has_more = False  # the token keeps further payloads, until the body wants them
        self._batch = 1
        # From the body. A carried hook has no codec until the body waits on its token again.
        self.codec: PayloadCodec | None = None
        self.shape = ""
        self.site = sites.UNKNOWN
        self.is_generated = False
        self.disposed = False
        self._closing = False
        self.is_repeated = False  # it goes again over what a rewind has undone
        self._open_asks: dict[int, tuple[Any, str]] = {}  # by the id() of the payload taken
        self._takers: deque[Future] = deque()  # they wait for a payload
        self._watchers: list[Future] = []  # they wait for `recorded` to change

    @property
    def does(self) -> Words:
        return Words(f"waits on the hook {self.token!r}", "waits on a hook")

    def bind(self, codec: PayloadCodec, shape: str, *, is_generated: bool) -> None:
        self.codec, self.shape, self.is_generated = codec, shape, is_generated
        self.site = self._journal.site()

    @property
    def _is_catching_up(self) -> bool:
        """After a rewind the body may be done with a hook at once, so payloads join the strays."""
        strays = self._tally.strays
        return strays is not None and (self.is_repeated or strays.has(self.token))

    def _disposal(self) -> DisposeHook:
        passes_on = self._is_catching_up and not self.buffer
        if not (self._closing or passes_on) or self._journal.finished:  # nobody takes the rest
            posts = [event for event, _ in self.buffer if event.post] if self.buffer else ()
            return DisposeHook(self.hook_id, self.token, len(self.buffer), None, posts)
        asks = [resume_id for _, resume_id in self._open_asks.values()]
        asks += [event.resume_id for event, _ in self.buffer if event.asks]
        if self._tally.strays is not None:
            asks += self._tally.strays.asks_for(self.token)
        return DisposeHook(self.hook_id, self.token, 0, asks, takes_the_rest=self._closing)

    def move_to(self, recorded: Recorded, conflicting_run_id: str | None = None) -> None:
        self.recorded, self.conflicting_run_id = recorded, conflicting_run_id
        if recorded is not CONFLICT:
            self._tally.asked_about.discard(self.hook_id)
        self._wake_all(self._watchers)
        if recorded in OVER:
            self._journal.no_longer_owe(self.hook_id)
            self._wake_all(self._takers)

    def deliver(self, event: HookReceived, payload: Any) -> None:
        if self._tally.strays is not None and self._is_catching_up:
            return self._tally.add_stray(replace(event, hook_id=""))
        self.buffer.append((event, payload))
        self._account(1, len(event.payload))
        if event.post is not None:
            self._count_posts(1)
        self._wake_one()

    def _count_posts(self, change: int) -> None:
        counts = self._tally.unread_posts
        if (count := counts.pop(self.hook_id, 0) + change) > 0 and not self.disposed:
            counts[self.hook_id] = count

    def withdraw(self, resume_ids: set[str]) -> None:
        """They have gone back to the token."""
        for event, _ in self.buffer:
            if event.resume_id in resume_ids:
                self._account(-1, -len(event.payload))
                self._count_posts(-1)
        self.buffer = deque(each for each in self.buffer if each[0].resume_id not in resume_ids)

    def note_more(self, has_more: bool) -> None:
        """As of the latest payload. Each batch is twice the last, so few commits fetch all."""
        self._stop_wanting_more()
        self.has_more = has_more
        if has_more:
            self._batch *= 2
            if self._takers and not self.buffer:  # that payload was skipped
                self._want_more()

    def _want_more(self) -> None:
        if not self.disposed:
            self._tally.wanting_more.add(self.hook_id)
            more = TakeMore(self.hook_id, self.token, self._batch)
            self._journal.owe(f"more for {self.hook_id}", more)

    def _stop_wanting_more(self) -> None:
        if self.hook_id in self._tally.wanting_more:
            self._tally.wanting_more.remove(self.hook_id)
            self._journal.no_longer_owe(f"more for {self.hook_id}")

    def offer_stray(self) -> None:
        self._wake_one()

    def _take_stray(self) -> bool:
        """Moves one to the buffer, just before the body takes it."""
        strays = self._tally.strays
        if strays is None or self.recorded is CONFLICT:
            return False
        if (found := strays.take(self)) is not None:
            self.buffer.append(found)
            self._buffered_bytes += len(found[0].payload)
            self.is_repeated = True
        return found is not None

    def unpack_carried(self) -> list[HookReceived]:
        """Empties the buffer of the payloads that came before the hook's type was known."""
        carried = [event for event, _ in self.buffer]
        self._account(-len(carried), -self._buffered_bytes)
        self.buffer.clear()
        self._tally.unread_posts.pop(self.hook_id, None)
        return carried

    def dispose(self, *, closing: bool = False) -> None:
        if self.disposed or self._journal.loop.closed:
            return
        self._journal.note_failure_in_hand()
        if self._tally.strays is not None:
            self._tally.strays.forget(self)
        self._account(-len(self.buffer), -self._buffered_bytes)
        self.disposed, self._closing = True, closing
        if self.buffer or self.has_more:
            self._count_posts(0)
            self._stop_wanting_more()
        if self.recorded not in OVER:
            self._journal.owe(self.hook_id, self._disposal)
        self._wake_all(self._takers)

    async def take(self) -> Any:
        """The next payload. It leaves the buffer only as this returns, so a cancel loses none."""
        while self.disposed or not (self.buffer or (self._tally.strays and self._take_stray())):
            if self.recorded is CONFLICT:
                raise HookConflictError(self.token, self.conflicting_run_id)
            if self.disposed or self.recorded is DISPOSED:
                raise HookDisposedError(self.token)
            if self.has_more:
                self._want_more()
            taker = self._journal.loop.new_future()
            self._takers.append(taker)
            try:
                await taker
            except BaseException:
                if taker.cancelled():
                    self._drop_cancelled_takers()
                elif self.buffer or self._tally.strays is not None:
                    self._wake_one()
                raise
        self._account(-1, -len(self.buffer[0][0].payload))
        return self._hand_over()

    async def conflict(self) -> str | None:
        if self.recorded in (NOTHING, CONFLICT):
            self._tally.asked_about.add(self.hook_id)
        while self.recorded is NOTHING:
            await self._change()
        return self.conflicting_run_id

    async def close(self) -> list[Any]:
        self.dispose(closing=True)
        while self.recorded not in OVER:
            await self._change()
        while self._take_stray():
            self._tally.buffered -= 1
            self._tally.buffered_bytes -= len(self.buffer[-1][0].payload)
        return [self._hand_over() for _ in range(len(self.buffer))]

    def reply(self, payload: object, value: bytes) -> None:
        journal = self._journal
        if not journal.loop.closed and (ask := self._open_asks.pop(id(payload), None)):
            op, (_, resume_id) = journal.next_op(), ask
            journal.open(op, OpenReply(resume_id, journal.site()))
            journal.owe(op, Reply(op, self.hook_id, self.token, resume_id, value))

    def _hand_over(self) -> Any:
        event, payload = self.buffer.popleft()
        self._tally.took_from.add(self.token)
        if event.post is not None:
            self._count_posts(-1)
        if event.asks:
            self._open_asks[id(payload)] = payload, event.resume_id
        return payload

    def _account(self, count: int, size: int) -> None:
        if not self.disposed:
            self._buffered_bytes += size
            self._tally.buffered += count
            self._tally.buffered_bytes += size

    def _change(self) -> Future:
        self._watchers.append(self._journal.loop.new_future())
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
