"""What a worker notes of a run that may be what kills or hangs its workers."""

from msgspec.structs import replace

from tarry.store.rows import RunRow, WorkerRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class RecordHang(Request[None]):
    run_id: str

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        if run := tx.get(RunRow, self.run_id):
            run.set_extras(hangs=run.extras().hangs + 1)


class IsMember(Request[bool]):
    """Whether the worker has not been given up for dead."""

    worker: str

    def apply(self, tx: Tx) -> bool:
        return tx.get(WorkerRow, self.worker) is not None


class NoteDeaths(Request[None]):
    worker: str
    run_id: str
    count: int | None = None
    cleared_upto: int = 0

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        run = tx.get(RunRow, self.run_id)
        if run is not None and (self.count is None or run.owner in (self.worker, None)):
            deaths = run.extras().deaths
            count = deaths.count if self.count is None else self.count
            cleared_upto = max(deaths.cleared_upto, self.cleared_upto)
            run.set_extras(deaths=replace(deaths, count=count, cleared_upto=cleared_upto))
