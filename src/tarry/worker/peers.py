"""The other workers, as this one last read them."""

import asyncio
from collections import Counter

from tarry.store import reading
from tarry.store.rows import WorkerRow
from tarry.store.store import Store


class Peers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reading: asyncio.Task[list[WorkerRow]] | None = None
        self.rows: list[WorkerRow] = []
        self._sharing: Counter[str] = Counter()
        self._turns: dict[str, int] = {}

    async def read_all(self) -> list[WorkerRow]:
        """Every worker, this one too. A crowd of runs that stall together shares one read."""
        if self._reading is None or self._reading.done():
            self._reading = self._store.loop.create_task(reading.workers(self._store))
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([shared := self._reading])  # one caller's cancel must not end it
        return shared.result()

    def update(self, rows: list[WorkerRow]) -> None:
        self.rows = rows
        taking_work = (row for row in rows if not row.draining)
        self._sharing = Counter(name for row in taking_work for name in row.workflow_names())

    def is_our_turn(self, workflow: str) -> bool:
        """For a new run. Each worker that has the workflow gets one in turn."""
        turn = (self._turns.get(workflow, 0) + 1) % (self._sharing.get(workflow, 0) + 1)
        self._turns[workflow] = turn
        return turn == 0
