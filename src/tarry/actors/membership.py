"""The job that keeps a worker's lease, and frees the runs of workers that have lost theirs."""

import json
import math
import os
import socket
from functools import cache

from tarry import logs
from tarry.actors.host import Host
from tarry.actors.wakeup import Wakeup
from tarry.model.clock import SECOND
from tarry.model.events import PROTOCOL_VERSION
from tarry.store import channels, reading
from tarry.store.requests import Reap, Renew
from tarry.store.rows import WorkerRow

_LOOK_SECONDS = 0.5
_RENEWALS_IN_A_LEASE = 4


@cache
def release() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("tarry")
    except PackageNotFoundError:
        return "unknown"


class Membership:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._store = host.store
        self._wakeup = Wakeup(host.clock)
        self._started_at = host.clock.now()
        self._renewed_at = 0.0
        self._read_at = -math.inf
        host.store.switchboard.listen(channels.WORKERS, self._roster_changed)

    def _roster_changed(self, detail: str, value: object) -> None:
        self._read_at = -math.inf
        self._wakeup.ring()

    def renewal(self, *, joining: bool = False) -> Renew:
        host = self._host
        row = WorkerRow(
            host.id,
            socket.gethostname(),
            os.getpid(),
            self._started_at,
            0,
            release(),
            PROTOCOL_VERSION,
            json.dumps([*host.workflows]),
            "[]",
            int(host.draining),
        )
        return Renew(row, round(host.settings.lease * SECOND), joining)

    def _renewed(self, answer: object) -> None:
        if answer is False:
            logs.warn("lease_lost", worker_id=self._host.id)
            self._check_runs()

    def _check_runs(self) -> None:
        for actor in list(self._host.residents.by_id.values()):
            actor.notify(None)

    async def renew(self, *, joining: bool = False) -> None:
        request = self.renewal(joining=joining)
        began = self._host.loop.time()
        self._renewed(await self._store.call(request))
        if request.repeated:  # the answer that was lost may have been that the lease was too
            self._check_runs()
        self._renewed_at = began
        self._host.leased_until = began + self._host.settings.lease

    async def serve(self) -> None:
        host = self._host
        every = host.settings.lease / _RENEWALS_IN_A_LEASE
        while True:
            if host.loop.time() >= self._renewed_at + every:
                await self.renew()
            await self.look_at_peers()
            now = host.clock.now()
            lapses = [(peer.lease_until - now) / SECOND for peer in host.peers]
            await self._wakeup.wait(min(_LOOK_SECONDS, every, *(s for s in lapses if s > 0)))

    async def look_at_peers(self) -> None:
        host = self._host
        if host.loop.time() >= self._read_at + host.settings.lease / _RENEWALS_IN_A_LEASE:
            self._read_at = host.loop.time()
            host.set_peers([row for row in await reading.workers(self._store) if row.id != host.id])
        # After an outage every lease has lapsed, so the others get a moment to renew theirs.
        is_fair = host.loop.time() > host.failed_at + host.settings.lease / 2
        for peer in host.peers:
            gone = self._store.backend.doorbell.is_gone(peer.id)
            if gone or (is_fair and peer.lease_until <= host.clock.now()):
                await self._store.call(Reap(peer.id, gone))
                self._read_at = -math.inf
