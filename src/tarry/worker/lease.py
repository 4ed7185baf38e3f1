"""A worker's lease: its row in the store, and its right to what it holds."""

import json
import math
import os
import socket
from collections.abc import Awaitable, Callable
from functools import cache, partial

import anyio
from msgspec import to_builtins

from tarry import logs
from tarry.model.clock import SECOND
from tarry.model.events import PROTOCOL_VERSION
from tarry.store.rows import WorkerRow
from tarry.store.rules.leases import Renew, Renewed
from tarry.store.store import Store, call_apart
from tarry.store.waking.notices import StoreInDoubt
from tarry.worker.catalog import Catalog
from tarry.worker.trouble import StoreTrouble

_RENEWALS_IN_A_LEASE = 4
SAFE_SHARE = 0.75  # of a lease: no step of the store's clock can end it sooner


@cache
def release() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("tarry")
    except PackageNotFoundError:
        return "unknown"


class Lease:
    def __init__(
        self,
        store: Store,
        seconds: float,
        build: str,
        catalog: Catalog,
        trouble: StoreTrouble,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._trouble = trouble
        self.build = build
        self.arrival = 0  # its place among all the workers that have joined
        self.seconds = seconds
        self.renews_every = seconds / _RENEWALS_IN_A_LEASE
        self.is_draining = False  # the worker is stopping, and takes no new work
        self.term = 0  # rises whenever the lease is renewed after it may have lapsed
        self._started_at = store.clock.now()
        self._renewed_at = -math.inf  # on the loop's clock, and from before the request was sent
        self._asked_at: float | None = None  # while a renewal is unanswered
        self._stored_until: int | None = None

    def is_held_since(self, term: int) -> bool:
        """Whether it is certain that no other worker has taken this one's runs since that term."""
        safe_until = self._renewed_at + SAFE_SHARE * self.seconds
        return term == self.term and self._store.loop.time() < safe_until

    @property
    def is_due(self) -> bool:
        return self._store.loop.time() >= self._renewed_at + self.renews_every

    async def serve(self) -> None:
        while True:
            due_in = self._renewed_at + self.renews_every - self._store.loop.time()
            await anyio.sleep(max(0, due_in))
            await self.renew()

    async def stand_by(self) -> None:
        """Renews on another connection while the usual one is silent, or busy with an upload."""
        while True:
            asked_at = self._asked_at
            await anyio.sleep(self.renews_every / 2)
            if asked_at is not None and asked_at == self._asked_at and self.is_due:
                await self._renew_by(partial(call_apart, self._store))

    async def renew(self) -> None:
        self._asked_at = self._asked_at or self._store.loop.time()
        await self._renew_by(self._store.call)
        self._asked_at = None

    async def _renew_by(self, call: Callable[[Renew], Awaitable[Renewed]]) -> None:
        request, began, known = self._renewal(), self._store.loop.time(), self._stored_until
        renewed = await call(request)
        if renewed.before is None or not self.is_held_since(self.term):
            self.term += 1
        if began > self._renewed_at:
            self._renewed_at, self._stored_until = began, renewed.until
            self.arrival = renewed.arrival
        if known is None:
            return
        if renewed.before is None:
            logs.warn("lease_lost", worker_id=self._store.id)
        elif renewed.before < known <= renewed.until:
            self._trouble.store_went_back()
        # An answer that was lost may have said either.
        if renewed.before is None or request.repeated:
            self._store.switchboard.notify(StoreInDoubt())

    def begin_draining(self, *, announce: bool) -> None:
        self.is_draining = True
        if announce:
            self.announce()

    def announce(self) -> None:
        """Tells the store of a change, ahead of this process's later requests."""
        self._store.submit(self._renewal(), lambda answer: None)

    def _renewal(self) -> Renew:
        row = WorkerRow(
            id=self._store.id,
            host=socket.gethostname(),
            pid=os.getpid(),
            started_at=self._started_at,
            lease_until=0,
            release=release(),
            protocol=PROTOCOL_VERSION,
            workflows=json.dumps([*self._catalog.workflows]),
            packed_duties=json.dumps(to_builtins(self._catalog.duties())),
            draining=int(self.is_draining),
            build=self.build,
            lease=round(self.seconds * SECOND),
            presence=self._store.backend.doorbell.presence,
        )
        return Renew(row)
