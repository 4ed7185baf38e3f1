"""The job that watches the other workers, and frees the runs of those that are dead."""

import math

from tarry.model.clock import SECOND
from tarry.store import reading
from tarry.store.rows import WorkerRow
from tarry.store.rules.leases import Reap
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, WorkersChanged
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import SAFE_SHARE, Lease
from tarry.worker.peers import Peers
from tarry.worker.trouble import StoreTrouble

_LOOK_SECONDS = 0.35


class Membership:
    def __init__(self, store: Store, lease: Lease, peers: Peers, trouble: StoreTrouble) -> None:
        self._store = store
        self._lease = lease
        self._peers = peers
        self._trouble = trouble
        self._wakeup = Wakeup(store.clock)
        self._read_at = -math.inf
        self._seen_at: dict[tuple[str, int], float] = {}  # each peer's latest renewal, when first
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
        store, peers = self._store, self._peers
        if store.loop.time() >= self._read_at + self._lease.renews_every:
            self._read_at = store.loop.time()
            peers.update([row for row in await reading.workers(store) if row.id != store.id])
            renewals, now = [(row.id, row.lease_until) for row in peers.rows], store.loop.time()
            self._seen_at = {each: self._seen_at.get(each, now) for each in renewals}
        absent = await store.backend.doorbell.absent({row.id: row.presence for row in peers.rows})
        for peer in peers.rows:
            if self._is_dead(peer, is_absent=peer.id in absent):
                await store.call(Reap(peer.id, peer.lease_until))
                self._read_at = -math.inf

    def _is_dead(self, peer: WorkerRow, *, is_absent: bool) -> bool:
        store, now = self._store, self._store.loop.time()
        if is_absent and store.backend.doorbell.is_gone(peer.id):
            return True
        # After an outage every lease has lapsed, so the others get a moment to renew theirs.
        if now <= self._trouble.failed_at + self._lease.seconds / 2:
            return False
        # The store's clock may step either way, so it never decides alone.
        silence = (now - self._seen_at[peer.id, peer.lease_until]) * SECOND
        has_lapsed = peer.lease_until <= store.clock.now()
        is_in_doubt = is_absent or silence > SAFE_SHARE * peer.lease
        return silence > peer.lease or (has_lapsed and is_in_doubt)
