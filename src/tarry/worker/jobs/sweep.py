"""The job that alerts a worker's runs when a notice was lost, or the store is in doubt."""

from tarry.store.sql import as_list
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, RunAlert, StoreInDoubt
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.residents import Residents
from tarry.worker.steps.runner import Runner


class Sweep:
    def __init__(self, store: Store, residents: Residents, runner: Runner) -> None:
        self._store = store
        self._residents = residents
        self._runner = runner
        self._running: set[str] = set()  # the runs that had a step running at the last look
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
                run_ids += await self._taken_away()
            else:
                # A store that went back may give this worker runs that it has let go, or finished.
                owned = [run_id for (run_id,) in await store.read("owned", worker=store.id)]
                run_ids, self._doubts_settled = [*self._residents.by_id, *owned], doubts
            for run_id in run_ids:
                self._residents.on_alert(RunAlert(store.id, run_id))

    async def _taken_away(self) -> list[str]:
        """A terminated run has no owner to alert, and its step might hold a slot for ever."""
        store, residents = self._store, self._residents.by_id
        earlier, self._running = self._running, {each.run_id for each in self._runner.attempts}
        if not (slow := sorted(residents.keys() & earlier & self._running)):
            return []
        rows = await store.read("not_owned", runs=as_list(slow), worker=store.id)
        return [run_id for (run_id,) in rows if run_id in residents]
