"""The job that tries each stalled run once, as this worker's code may be what it waits for."""

from collections.abc import Iterable

import anyio

from tarry.actors.run.cycle import Phase
from tarry.model import bounds
from tarry.store.rules.ownership import TakeThese
from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.lease import Lease
from tarry.worker.progress import Progress
from tarry.worker.residents import Residents

_BEING_TRIED = (Phase.REPLAYING, Phase.HOLDING, Phase.FLUSHING)
_PATIENCE_SECONDS = 0.05


class Revival:
    """It tries a few at a time, and leaves half of the worker's room, so healthy runs go first."""

    def __init__(
        self,
        store: Store,
        workflows: Iterable[str],
        residents: Residents,
        lease: Lease,
        progress: Progress,
    ) -> None:
        self._store = store
        self._workflows = workflows
        self._residents = residents
        self._lease = lease
        self._progress = progress
        self.wakeup = Wakeup(store.clock)

    async def serve(self) -> None:
        store, lease = self._store, self._lease
        while not lease.is_draining:
            workflows = as_list(self._workflows)
            rows = await store.read("workflows_untried", workflows=workflows, arrival=lease.arrival)
            names = [name for (name,) in rows]
            while names:  # in turns, so that one workflow's crowd holds up no other's
                names = [name for name in names if await self._try_some(name)]
            await self.wakeup.wait(store.backend.doorbell.poll_seconds)

    async def _try_some(self, workflow: str) -> bool:
        store, residents = self._store, self._residents
        while (room := residents.spare_room) <= 0 and not self._lease.is_draining:
            await self._progress.next()
        if self._lease.is_draining:
            return False
        limit, arrival = min(room, bounds.STALLED_RUNS), self._lease.arrival
        rows = await store.read("untried", workflow=workflow, arrival=arrival, limit=limit)
        if not rows:
            return False
        taken = await store.call(TakeThese(store.id, [run_id for (run_id,) in rows]))
        for each in taken:
            store.soon(residents.take_in, each)  # a body cannot run inside this task
        with anyio.move_on_after(_PATIENCE_SECONDS):
            await self._progress.next()
            while any(self._is_being_tried(each.run.id) for each in taken):
                await self._progress.next()
        return True

    def _is_being_tried(self, run_id: str) -> bool:
        actor = self._residents.by_id.get(run_id)
        return actor is not None and actor.phase in _BEING_TRIED
