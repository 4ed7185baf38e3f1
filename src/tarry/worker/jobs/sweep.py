"""The job that alerts a worker's runs when a notice was lost, or the store is in doubt."""

from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, RunAlert, StoreInDoubt
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.residents import Residents


class Sweep:
    def __init__(self, store: Store, residents: Residents) -> None:
        self._store = store
        self._residents = residents
        self.wakeup = Wakeup(store.clock)
        self._doubts = self._doubts_settled = 0
        store.switchboard.listen(StoreInDoubt, EVERYONE, self._on_doubt)

    def _on_doubt(self, notice: StoreInDoubt) -> None:
        self._doubts += 1
        self.wakeup.now()

    async def serve(self) -> None:
        store = self._store
        while True:
            await self.wakeup.wait(store.backend.doorbell.poll_seconds)
            if (doubts := self._doubts) == self._doubts_settled:
                run_ids = [run_id for (run_id,) in await store.read("alerted", worker=store.id)]
            else:
                # A store that went back may give this worker runs that it has let go, or finished.
                owned = [run_id for (run_id,) in await store.read("owned", worker=store.id)]
                run_ids, self._doubts_settled = [*self._residents.by_id, *owned], doubts
            for run_id in run_ids:
                self._residents.on_alert(RunAlert(store.id, run_id))
