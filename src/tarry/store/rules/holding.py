"""The one write of a worker that may not, or cannot, go on with a run."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from tarry.model import events
from tarry.model.holds import Stall
from tarry.store import envelope
from tarry.store.custody import Fence, Stale
from tarry.store.rows import RunRow, WorkerRow
from tarry.store.rules import ending, log, ownership, starting, work
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Refusal(Struct):
    """A worker's code cannot go on with a run."""

    stall: Stall
    limit: int
    # The workers that have the run's workflow, and the last arrival among all, as read just now.
    candidates: list[str]
    last_arrival: int


class Held(Struct):
    fence: Fence | None  # for the next write, if the worker still has the run
    stall: Stall | None = None  # if the run is newly stalled, or by another build than before
    was_handed_over: bool = False


class Hold(Request[Held | Stale]):
    """Logs the outcomes of the run's steps, and lets the run go with the last of them.

    With no refusal the run is paused. A refused one goes to a worker that has not yet tried it. If
    there is none it stalls, and past its limit it fails.
    """

    fence: Fence
    outcomes: Sequence[events.AnyEvent]
    has_running_steps: bool
    refusal: Refusal | None

    @property
    def size(self) -> int:
        return sum(len(value) for each in self.outcomes for value in envelope.values_in(each))

    def subjects(self) -> tuple[str, ...]:
        return (self.fence.run_id,)

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.fence.run_id)
        for worker in self.refusal.candidates if self.refusal else ():
            rows.want(WorkerRow, worker)

    def apply(self, tx: Tx) -> Held | Stale:
        run = tx.get(RunRow, self.fence.run_id)
        if run is None or not self.fence.holds_for(run):
            return Stale(self.fence.is_ahead_of(run))
        if (run.status == "paused") != (self.refusal is None):
            return Stale()
        log.append(tx, run, [*self.outcomes])
        run.alert, held = 0, Held(None)
        if self.refusal is None:
            if not self.has_running_steps:
                ownership.disown(tx, run, None)
        elif (heir := self._heir(tx, run, self.refusal)) is None:
            held.stall = self._stall(tx, run, self.refusal)
        elif not self.has_running_steps:
            run.owner, held.was_handed_over = heir, True
            run.epoch += 1
            ownership.alert_or_wake(tx, run, tx.now)
        if run.is_held and run.owner is None:
            work.hold(tx, run)
        held.fence = Fence.of(run) if run.owner == self.fence.owner else None
        return held

    def _heir(self, tx: Tx, run: RunRow, refusal: Refusal) -> str | None:
        refused_by = {*run.extras().refused_by, self.fence.owner}
        workers = tx.get_all(WorkerRow, refusal.candidates)
        run.set_extras(refused_by=[each.id for each in workers if each.id in refused_by])
        for other in workers:
            if other.id not in refused_by and other.lease_until > tx.now and not other.draining:
                return other.id
        return None

    def _stall(self, tx: Tx, run: RunRow, refusal: Refusal) -> Stall | None:
        earlier = run.extras().stall
        stall = replace(refusal.stall, since=tx.now if earlier is None else earlier.since)
        if tx.now >= (fails_at := stall.since + refusal.limit):
            ending.end(tx, run, events.failed(stall.failure, stall.code), after=[], hooks=None)
            return None
        is_news = run.status != "stalled" or earlier is None or earlier.build != stall.build
        run.status = "stalled"
        run.set_extras(stall=stall)
        if earlier is None:
            starting.start_handler(tx, run, stall.failure)
        if not self.has_running_steps:
            ownership.disown(tx, run, fails_at)  # whoever takes it then gives it a last try
            run.offered_upto = refusal.last_arrival
        return stall if is_news else None
