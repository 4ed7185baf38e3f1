"""The job that renews a worker's lease, and frees the runs of workers that have lost theirs."""

import math

from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.rules.leases import Reap
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, WorkersChanged
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.peers import Peers
from tarry.worker.trouble import StoreTrouble

_LOOK_SECONDS = 0.5


class Membership:
    def __init__(self, store: Store, lease: Lease, peers: Peers, trouble: StoreTrouble) -> None:
        self._store = store
        self._lease = lease
        self._peers = peers
        self._trouble = trouble
        self._wakeup = Wakeup(store.clock)
        self._read_at = -math.inf
        store.switchboard.listen(WorkersChanged, EVERYONE, self._on_change)

    def _on_change(self, notice: WorkersChanged) -> None:
        self._read_at = -math.inf
        self._wakeup.now()

    async def serve(self) -> None:
        while True:
            await self.look()
            now = self._store.clock.now()
            lapses = [(peer.lease_until - now) / SECOND for peer in self._peers.rows]
            soonest = min(_LOOK_SECONDS, self._lease.renews_every, *(s for s in lapses if s > 0))
            await self._wakeup.wait(soonest)

    async def look(self) -> None:
        store, lease = self._store, self._lease
        if lease.is_due:
            await lease.renew()
        if store.loop.time() >= self._read_at + lease.renews_every:
            self._read_at = store.loop.time()
            self._peers.update([row for row in await reading.workers(store) if row.id != store.id])
        # After an outage every lease has lapsed, so the others get a moment to renew theirs.
        is_fair = store.loop.time() > self._trouble.failed_at + lease.seconds / 2
        for peer in self._peers.rows:
            gone = store.backend.doorbell.is_gone(peer.id)
            if gone or (is_fair and peer.lease_until <= store.clock.now()):
                await store.call(Reap(peer.id, gone))
                self._read_at = -math.inf
