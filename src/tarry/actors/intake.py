"""The job that takes runs as they fall due, and sweeps up what a lost ring left lying."""

import asyncio
import json
from collections import defaultdict

from tarry.actors.host import Host
from tarry.actors.wakeup import Wakeup
from tarry.model import bounds
from tarry.store import channels
from tarry.store.requests import ExpireHeld, Take

_PEERS_TURN_SECONDS = 0.002
_HEAD_START_SECONDS = 0.05
_RETRY_SECONDS = 0.02


class Intake:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self.wakeup = Wakeup(host.clock)
        self._something_is_due = False
        self._swept_at = host.loop.time()
        host.store.switchboard.listen(channels.DUE, self._hear)

    def _hear(self, detail: str, when: int | None) -> None:
        if detail == channels.LATER:
            if when is None:
                self.wakeup.ring()
            else:
                self.wakeup.ring_by(when)
        elif detail == channels.NEW and when is not None and self._host.peers:
            # It was started here and is another worker's turn, so let them hear of it first.
            self.wakeup.ring_by(when + round(_HEAD_START_SECONDS * 1e6))
        else:
            self._something_is_due = True
            self.wakeup.ring()

    async def serve(self) -> None:
        host, store = self._host, self._store
        while not host.draining:
            took = self._something_is_due and await self._take_all_due()
            tried, self._something_is_due = self._something_is_due and not took, False
            due, expiry = (await store.read("next_due", workflows=json.dumps([*host.workflows])))[0]
            now, poll = host.clock.now(), store.backend.doorbell.poll_seconds
            if expiry is not None and expiry <= now:
                await self._expire_held(now)
                self.wakeup.ring()
            if host.loop.time() >= self._swept_at + poll:
                self._swept_at = host.loop.time()
                for (run_id,) in await store.read("alerted", worker=host.id):
                    host.hear(run_id, None)
            if due is not None and due <= now:
                self._something_is_due = True
                if host.draining:
                    return
                if host.room <= 0:
                    host.on_change = self.wakeup.ring
                elif tried:  # another worker has them locked
                    poll = _RETRY_SECONDS
                elif took and host.peers:
                    poll = _PEERS_TURN_SECONDS
                else:
                    continue
            for when in (due, expiry):
                if when is not None and when > now:
                    self.wakeup.ring_by(when)
            await self.wakeup.wait(poll)

    async def _take_all_due(self) -> bool:
        host, took = self._host, False
        # Among peers, begin small and pause in between, so that each gets a share of a burst.
        most = 2 if host.peers else bounds.TAKE_RUNS
        while (limit := min(most, host.room)) > 0:
            taken = await self._store.call(Take(host.id, tuple(host.workflows), limit))
            for each in taken:
                host.loop.call_soon(host.hear, each.run.id, each)
            took |= bool(taken)
            await asyncio.sleep(_PEERS_TURN_SECONDS if host.peers and taken else 0)
            if len(taken) < limit:
                break
            most = min(2 * most, bounds.TAKE_RUNS)
        return took

    async def _expire_held(self, now: int) -> None:
        by_token = defaultdict(list)
        for token, seq in await self._store.read(
            "expired_held", now=now, limit=bounds.EXPIRE_POSTS
        ):
            by_token[token].append(seq)
        await asyncio.gather(*(self._store.call(ExpireHeld(*each)) for each in by_token.items()))
