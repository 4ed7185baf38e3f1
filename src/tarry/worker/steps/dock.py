"""Where steps wait that keep being cut off, so that the one at fault comes to run alone."""

import asyncio
import heapq
import math
from collections.abc import Callable, Sized
from functools import partial
from itertools import count

from tarry.model import deaths
from tarry.model.deaths import CutOffs
from tarry.store.rules.blame import NoteDeaths
from tarry.store.store import Store

_LOOK_SECONDS = 0.05
_LONGEST_BAR_SECONDS = 10.0


class Seat:
    """One suspect's leave to begin an attempt."""

    def __init__(self, run_id: str, cut_offs: CutOffs, on_given: Callable[[], None]) -> None:
        self.run_id, self.cut_offs, self.on_given = run_id, cut_offs, on_given
        self.is_given = self.is_left = False
        self.until = math.inf  # on the loop's clock: from then it may go to another
        self.began_at: int | None = None  # the time in the attempt's `step_started`


class Dock:
    """Seats the least suspect first, and fewer at a time the more they are.

    A step that outlasts its probation gives way to those who wait, and is cleared. For a step's
    last chances no other may begin, so that newcomers' crashes are not laid on it.
    """

    def __init__(self, store: Store, running: Sized) -> None:
        self._store, self._loop, self._running = store, store.loop, running
        self._waiting: list[tuple[int, int, Seat]] = []
        self._order = count()
        self._opened_at = self._loop.time()
        self._seated: dict[Seat, None] = {}
        self._look: asyncio.TimerHandle | None = None
        self._quiet_by: float | None = None  # while it waits for other attempts to end
        self._alone_until = -math.inf
        self.is_barring = False
        self._barred: dict[Callable[[], None], None] = {}

    def ask(self, seat: Seat) -> None:
        heapq.heappush(self._waiting, (seat.cut_offs.count, next(self._order), seat))
        self._look_in(0)

    def begin(self, seat: Seat, at: int) -> None:
        seat.began_at, seat.until = at, self._loop.time() + seat.cut_offs.probation

    def leave(self, seat: Seat, answer: object = None) -> None:
        if not seat.is_left:
            seat.is_given, seat.is_left = False, True
            self._seated.pop(seat, None)
            self._look_in(0)

    def when_open(self, wake: Callable[[], None]) -> None:
        self._barred[wake] = None

    def _look_in(self, seconds: float) -> None:
        if self._look is not None:
            self._look.cancel()
        self._look = self._loop.call_later(seconds, self._review)

    def _review(self) -> None:
        now = self._loop.time()
        while (seat := self._next()) and self._has_room_for(seat, now):
            heapq.heappop(self._waiting)
            self._seated[seat] = None
            seat.is_given, seat.until = True, now + seat.cut_offs.probation
            seat.on_given()
        if seat is None or self._seated:
            self._quiet_by = None
        if not self._seated:
            self._alone_until = -math.inf
        self.is_barring = self._quiet_by is not None or now < self._alone_until
        if self.is_barring or seat is not None:
            self._look_in(_LOOK_SECONDS)
        if not self.is_barring:
            barred, self._barred = self._barred, {}
            for wake in barred:
                wake()
        for each in [*self._seated] if seat is not None else ():
            if each.until <= now:
                self._clear(each)

    def _next(self) -> Seat | None:
        while self._waiting and self._waiting[0][-1].is_left:
            heapq.heappop(self._waiting)
        return self._waiting[0][-1] if self._waiting else None

    def _has_room_for(self, seat: Seat, now: float) -> bool:
        if self._seated:
            return len(self._seated) < min(each.cut_offs.company for each in (seat, *self._seated))
        if seat.cut_offs.count < deaths.STEP_IS_ALONE_AT:
            return True
        # Workers that die young for another reason must do so with the suspect not running.
        if now < self._opened_at + min(seat.cut_offs.span, _LONGEST_BAR_SECONDS):
            return False
        seconds = min(seat.cut_offs.probation, _LONGEST_BAR_SECONDS)
        if self._quiet_by is None:  # starts that are on their way to the store are yet to show
            self._quiet_by = now + seconds
            return False
        if self._running and now < self._quiet_by:
            return False
        self._alone_until = now + seconds
        return True

    def _clear(self, seat: Seat) -> None:
        seat.until = math.inf
        if seat.began_at is None:  # it waits for something else, and will ask again
            return self.leave(seat)
        cleared = NoteDeaths(self._store.id, seat.run_id, cleared_upto=seat.began_at)
        self._store.submit(cleared, partial(self.leave, seat))
