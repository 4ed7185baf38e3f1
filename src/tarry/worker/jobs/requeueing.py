"""The job that has waiting work queued anew, once a deploy has changed its limit or its queue."""

import asyncio

from tarry.model import bounds
from tarry.store.rows import RunRow, WorkRow
from tarry.store.rules.dispatch import HandBack
from tarry.store.store import Store
from tarry.worker.catalog import Catalog
from tarry.worker.lease import Lease
from tarry.worker.peers import Peers


class Requeueing:
    """Only the newest worker that has a workflow judges its work, so two builds cannot fight."""

    def __init__(self, store: Store, catalog: Catalog, lease: Lease, peers: Peers) -> None:
        self._store, self._catalog, self._lease, self._peers = store, catalog, lease, peers
        self.is_due = asyncio.Event()

    async def serve(self) -> None:
        while not self._lease.is_draining:
            for (manner,) in await self._store.read("manners"):
                await self._look_at(manner, self._store.clock.now())
            await self.is_due.wait()
            self.is_due.clear()

    async def _look_at(self, manner: str, since: int) -> None:
        """An older worker may queue it just as before, so what comes after `since` is left."""
        store, most = self._store, 1
        while waiting := await store.rows(
            WorkRow, "waiting_in_manner", manner=manner, since=since, limit=most
        ):
            runs = await store.rows(RunRow, "run", run_id=waiting[0].run_id)
            if not runs or not self._finds_outdated(waiting[0], runs[0].workflow):
                return
            await store.call(HandBack(waiting))
            most = bounds.TAKE_STEPS

    def _finds_outdated(self, row: WorkRow, workflow: str) -> bool:
        newer = (each for each in self._peers.rows if each.arrival > self._lease.arrival)
        if self._lease.is_draining or any(workflow in each.workflow_names() for each in newer):
            return False
        return workflow in self._catalog.workflows and self._catalog.is_outdated(row, workflow)

    def is_outdated(self, row: WorkRow, workflow: str) -> bool:
        """Of a run about to be admitted. Another build's worker would only queue it as before."""
        others = (each for each in self._peers.rows if each.build != self._lease.build)
        return self._catalog.is_outdated(row, workflow) and not any(
            workflow in each.workflow_names() and not each.draining for each in others
        )
