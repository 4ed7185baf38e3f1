"""The job that takes runs as they fall due, and drops posted payloads as they expire."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from tarry.model import bounds, lines
from tarry.model.clock import SECOND
from tarry.store.custody import Taken
from tarry.store.rules.ownership import Take, TakeThese
from tarry.store.rules.sending import ExpireHeld
from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, RunDue, RunDueLater
from tarry.worker.jobs.appetite import Appetite
from tarry.worker.jobs.turns import Turns
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.peers import Peers
from tarry.worker.progress import Progress
from tarry.worker.residents import Residents

_PEERS_TURN_SECONDS = 0.002
_PEERS_HEAD_START = SECOND // 20
_RETRY_SECONDS = 0.02
_USUAL_PRIORITY = lines.priority_part(0)


class Intake:
    def __init__(
        self,
        store: Store,
        workflows: Iterable[str],
        residents: Residents,
        peers: Peers,
        progress: Progress,
    ) -> None:
        self._store = store
        self._workflows = workflows
        self._residents = residents
        self._peers = peers
        self._progress = progress
        self.wakeup = Wakeup(store.clock)
        self._appetite = Appetite()
        self._something_is_due = False
        self._turns = Turns(store, "runs")
        self._last_workflow = ""
        self._has_lines = True  # at its last look, runs with a standing were due
        self._lines_go_first = False
        store.switchboard.listen(RunDue, EVERYONE, self._on_due)
        store.switchboard.listen(RunDueLater, EVERYONE, self._on_due_later)

    def _on_due(self, notice: RunDue) -> None:
        if notice.started_at is not None and self._peers.rows:
            # It was started here and is another worker's turn, so let them hear of it first.
            self.wakeup.by(notice.started_at + _PEERS_HEAD_START)
        else:
            self._something_is_due = True
            self.wakeup.now()

    def _on_due_later(self, notice: RunDueLater) -> None:
        if notice.at is None:
            self.wakeup.now()  # to read when
        else:
            self.wakeup.by(notice.at)

    async def serve(self) -> None:
        store = self._store
        while not self._residents.is_draining:
            tried = self._something_is_due
            took = tried and await self._take_all_due()
            self._something_is_due = False
            ((due, first_in_line, expiry),) = await store.read(
                "next_due", workflows=as_list(self._workflows)
            )
            now, pause = store.clock.now(), store.backend.doorbell.poll_seconds
            if expiry is not None and expiry <= now:
                await self._expire_held(now)
                self.wakeup.now()
            had_lines, self._has_lines = self._has_lines, first_in_line is not None
            if self._has_lines or (due is not None and due <= now):
                self._something_is_due = True
                if self._residents.room <= 0:
                    self._progress.on_next(self.wakeup.now)
                elif tried and not took and had_lines >= self._has_lines:
                    pause = _RETRY_SECONDS  # another worker has them locked
                elif took and self._peers.rows:
                    pause = _PEERS_TURN_SECONDS
                else:
                    continue
            for when in (due, expiry):
                if when is not None and when > now:
                    self.wakeup.by(when)
            await self.wakeup.wait(pause)

    async def _take_all_due(self) -> bool:
        store, took = self._store, False
        most = bounds.TAKE_RUNS
        if self._peers.rows:  # begin small and pause in between, so that each gets a share
            most = min(most, self._appetite.first_take(self._residents.busy, store.loop.time()))
        while (limit := min(most, self._residents.room)) > 0:
            count = await (self._take_in_turn(limit) if self._has_lines else self._take(limit))
            took |= bool(count)
            self._appetite.took(count, store.loop.time())
            await asyncio.sleep(_PEERS_TURN_SECONDS if self._peers.rows and count else 0)
            if count < limit:
                break
            self._has_lines = True  # others may come behind this backlog
            most = min(2 * most, bounds.TAKE_RUNS)
        return took

    async def _take(self, limit: int) -> int:
        """Of the runs with no standing, in the order that they fell due. Workflows take turns."""
        names = [*self._workflows]
        first = names.index(self._last_workflow) + 1 if self._last_workflow in names else 0
        taken = await self._call(Take(self._store.id, (*names[first:], *names[:first]), limit))
        self._last_workflow = taken[-1].run.workflow if taken else self._last_workflow
        return len(taken)

    async def _take_in_turn(self, limit: int) -> int:
        """The runs with no standing have the usual priority, and half of its turns."""
        if not (ends := await self._turns.ends(self._workflows)):
            return await self._take(limit)
        top = min(each.first for each in ends.values())[: lines.PRIORITY_END]
        share = 0 if top < _USUAL_PRIORITY else limit
        if top == _USUAL_PRIORITY:
            self._lines_go_first = not self._lines_go_first
            share = (limit + (not self._lines_go_first)) // 2
        count = share and await self._take(share)
        if count < limit:
            places = await self._turns.next(None, ends, limit - count)
            run_ids = [lines.key_in(place)[0] for place in places]
            count += len(await self._call(TakeThese(self._store.id, run_ids)))
        return count

    async def _call(self, request: Take | TakeThese) -> list[Taken]:
        for each in (taken := await self._store.call(request)):
            self._store.soon(self._residents.take_in, each)  # a body cannot run inside this task
        return taken

    async def _expire_held(self, now: int) -> None:
        by_token = defaultdict(list)
        expired = await self._store.read("expired_held", now=now, limit=bounds.EXPIRE_POSTS)
        for token, seq in expired:
            by_token[token].append(seq)
        await asyncio.gather(*(self._store.call(ExpireHeld(*each)) for each in by_token.items()))
