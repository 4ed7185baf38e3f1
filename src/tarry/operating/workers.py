"""Which workers are alive. One that is killed stays in the store until another finds it gone."""

from typing import Literal, NamedTuple

from tarry.store import reading
from tarry.store.rows import WorkerRow
from tarry.store.store import Store

State = Literal["live", "draining", "dead"]


class Roll(NamedTuple):
    rows: list[WorkerRow]
    dead: dict[str, int]  # and when each was last heard from

    def state(self, row: WorkerRow) -> State:
        return "dead" if row.id in self.dead else "draining" if row.draining else "live"

    @property
    def live(self) -> list[WorkerRow]:
        return [row for row in self.rows if self.state(row) == "live"]

    def able(self, workflow: str) -> int:
        return sum(workflow in row.workflow_names() for row in self.live)


async def roll(store: Store) -> Roll:
    rows = await reading.workers(store)
    others = {row.id: row.presence for row in rows if row.id != store.id}
    absent, now = await store.backend.doorbell.absent(others), store.clock.now()
    dead = [row for row in rows if row.id in absent or row.lease_until <= now]
    return Roll(rows, {row.id: min(row.lease_until - row.lease, now) for row in dead})
