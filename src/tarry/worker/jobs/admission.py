"""The job that admits waiting work, as its limit comes to have room."""

import asyncio
from collections.abc import Callable, Iterable

from tarry.model import bounds, lines
from tarry.store.rows import LimitRow, TermsRow
from tarry.store.rules.dispatch import Admit, IsOutdated
from tarry.store.rules.limiting import Permits
from tarry.store.rules.scheduling import CLOCK_SLACK
from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, LimitReady
from tarry.worker.jobs.turns import Lines, Turns
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.progress import Progress
from tarry.worker.residents import Residents

_RETRY_SECONDS = 0.005


class Admission:
    """Any worker admits steps. A run begins as it is admitted, so that takes its own worker."""

    def __init__(
        self,
        store: Store,
        workflows: Iterable[str],
        residents: Residents,
        progress: Progress,
        is_outdated: IsOutdated,
    ) -> None:
        self._store, self._workflows = store, workflows
        self._residents, self._progress = residents, progress
        self._turns = Turns(store, "work")
        self._is_outdated = is_outdated
        self._is_ready = False
        self._after_round: list[Callable[[], None]] = []
        self.wakeup = Wakeup(store.clock)
        store.switchboard.listen(LimitReady, EVERYONE, self._on_ready)

    def _on_ready(self, notice: LimitReady) -> None:
        if notice.at is None or notice.at <= self._store.clock.now():
            self._is_ready = True
            self.wakeup.now()
        else:
            self.wakeup.by(notice.at)

    def once_admitted(self, then: Callable[[], None]) -> None:
        """Calls back when what is ready now has been admitted."""
        if self._is_ready and not self._residents.is_draining:
            self._after_round.append(then)
            self.wakeup.now()
        else:
            then()

    async def serve(self) -> None:
        store = self._store
        while not self._residents.is_draining:
            has_room = self._residents.room > 0
            workflows = as_list(["", *(self._workflows if has_room else ())])
            tried, self._is_ready = self._is_ready, False
            waiters, self._after_round = self._after_round, []
            try:
                admitted = tried and await self._admit_some(workflows)
            finally:
                for waiter in waiters:
                    waiter()
            if self._is_ready:
                continue
            ((ready_at, checked_at),) = await store.read("next_ready", workflows=workflows)
            now, pause = store.clock.now(), store.backend.doorbell.poll_seconds
            if checked_at is not None and checked_at > now + CLOCK_SLACK:
                await self._check_again(now + CLOCK_SLACK)
                continue
            if ready_at is not None and ready_at <= now:
                self._is_ready = True
                if admitted or not tried:
                    continue
                pause = _RETRY_SECONDS  # another worker was quicker
            elif ready_at is not None:
                self.wakeup.by(ready_at)
            if not has_room:
                self._progress.on_next(self.wakeup.now)
            await self.wakeup.wait(0 if not has_room and self._residents.room > 0 else pause)

    async def _admit_some(self, workflows: str) -> bool:
        store, now = self._store, self._store.clock.now()
        most = bounds.ADMITTED_LIMITS
        rows = await store.read("limits_ready", workflows=workflows, now=now, limit=most)
        ready = [
            Permits(LimitRow(*values), terms and TermsRow("", terms).declared(), now)
            for *values, terms in rows
        ]
        rooms = [_rooms_of(each) for each in ready]
        lined = [line for each in rooms for line in each]
        ends = await self._turns.ends(lined) if lined else {}
        room_for_runs, choices = self._residents.room, []
        for permits, room in zip(ready, rooms, strict=True):
            count = min(max(room.values(), default=0), bounds.ADMITTED_WORK)
            if permits.row.workflow and count:
                if (count := min(count, room_for_runs)) <= 0:
                    continue
                room_for_runs -= count
            waiting = {line: ends[line] for line in room if line in ends}
            choices.append(self._choose(permits.row, waiting, count))
        requests = await asyncio.gather(*choices)
        counts = await asyncio.gather(*map(store.call, requests))
        return any(counts) or len(rows) == most

    async def _choose(self, limit: LimitRow, waiting: Lines, count: int) -> Admit:
        places = await self._turns.next(limit.line, waiting, count) if waiting else []
        return Admit(
            self._store.id, limit.name, limit.line, [*map(lines.key_in, places)], self._is_outdated
        )

    async def _check_again(self, after: int) -> None:
        """Those that were last looked at by a clock that was ahead."""
        store = self._store
        rows = await store.read("limits_checked_after", after=after, limit=bounds.ADMITTED_LIMITS)
        looks = (Admit(store.id, name, line, [], self._is_outdated) for name, line in rows)
        await asyncio.gather(*map(store.call, looks))


def _rooms_of(permits: Permits) -> dict[str, int]:
    """By each of its lines that has work, and room for some."""
    return {
        lines.waiting_line(permits.row.line, key): room
        for key, share in permits.usage.shares.items()
        if (room := min(permits.room_for(key), share.waiting)) > 0
    }
