"""Schedules: saving them, acting on them, and their ticks.

The run of a tick has a start key, so no tick has two for as long as that run is kept.
"""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct, msgpack

from tarry.errors import EntityConflictError, ScheduleNotFoundError
from tarry.model.clock import END_OF_TIME, SECOND, to_datetime
from tarry.model.commands import StartKey
from tarry.store.rows import Plan, RunRow, ScheduleRow, StartKeyRow, WorkerRow
from tarry.store.rules import names
from tarry.store.rules.starting import Start
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import ScheduleChanged

CLOCK_SLACK = SECOND  # a time that is further ahead than this came from a wrong clock
_TICKS = "/ticks"  # no user's namespace has a slash


class Seed(Struct):
    """What a rule cannot make up for a new run."""

    run_id: str
    entropy: bytes
    owner: str | None = None


def _existing(tx: Tx, name: str) -> ScheduleRow:
    row = tx.get(ScheduleRow, name)
    if row is None or row.packed_plan is None:
        raise ScheduleNotFoundError(name)
    return row


def _refuse_if_declared(row: ScheduleRow, verb: str) -> None:
    if row.declared_by is not None:
        raise EntityConflictError(
            f"The schedule {row.name!r} comes from cron= on the workflow {row.workflow}, so it "
            f"cannot be {verb}. Pause it, or change the code."
        )


def _go_on_from(tx: Tx, row: ScheduleRow, when: int) -> None:
    row.next_at, row.checked_at = row.plan().timing.next_after(when), tx.now
    row.seen_upto = max(row.seen_upto, when)


def _save(tx: Tx, row: ScheduleRow, plan: Plan) -> None:
    is_new = row.packed_plan is None
    is_ticking = not is_new and row.next_at is not None
    is_retimed = is_ticking and (row.is_spoilt or row.plan().timing != plan.timing)
    packed = msgpack.encode(plan)
    if packed != row.packed_plan:
        tx.notify(ScheduleChanged())
    row.workflow, row.packed_plan = plan.run.workflow, packed
    if is_new or is_retimed:  # ticks from before anyone knew of them were not missed
        _go_on_from(tx, row, tx.now)
    tx.add(row.name, row)


class _OnSchedule(Request[None]):
    name: str

    def needs(self, rows: Loaded) -> None:
        rows.want(ScheduleRow, self.name)


class SaveSchedule(_OnSchedule):
    plan: Plan
    is_by_name: bool = False

    def apply(self, tx: Tx) -> None:
        if self.is_by_name:
            names.check(tx, self.plan.run.workflow)
        row = tx.get(ScheduleRow, self.name) or ScheduleRow(self.name, 0)
        _refuse_if_declared(row, "replaced")
        _save(tx, row, self.plan)


class DeclareSchedule(_OnSchedule):
    """Says what a worker's code has, perhaps none. That of the newest live worker stands."""

    plan: Plan | None
    arrival: int
    declaring: Collection[int]  # the arrivals of the live workers that have one, as read just now
    last_arrival: int
    name_in_format_1: str = ""

    def apply(self, tx: Tx) -> None:
        row = tx.get(ScheduleRow, self.name)
        if row is not None and row.declared_by is None:
            if self.plan is None:
                return
            raise EntityConflictError(
                f"The workflow {self.name} has cron=, and a schedule of that id is there already. "
                "Delete it, with `tarry schedule delete`."
            )
        by = 0 if row is None else row.declared_by or 0
        if by > self.last_arrival or (by > self.arrival and by in self.declaring):
            return
        if self.plan is None:
            return tx.delete(ScheduleRow, self.name)
        older = None if row else tx.get(ScheduleRow, self.name_in_format_1)
        row = row or ScheduleRow(self.name, 0)
        row.declared_by = self.arrival
        _save(tx, row, self.plan)
        if older is not None and older.packed_plan is None:
            tx.delete(ScheduleRow, older.name)
            row.seen_upto = row.pruned_upto = min(older.seen_upto, tx.now)
            _go_on_from(tx, row, row.seen_upto)


class ActOnSchedule(_OnSchedule):
    verb: Literal["pause", "unpause", "delete"]
    is_orphan: bool = False  # workers are live, and none has its workflow

    def apply(self, tx: Tx) -> None:
        if self.repeated and self.verb == "delete" and tx.get(ScheduleRow, self.name) is None:
            return
        row = _existing(tx, self.name)
        if self.verb == "delete":
            if not self.is_orphan:
                _refuse_if_declared(row, "deleted")
            tx.delete(ScheduleRow, self.name)
        elif self.verb == "pause":
            row.next_at = row.checked_at = None
        elif row.next_at is None:
            _go_on_from(tx, row, tx.now)
            tx.notify(ScheduleChanged())


def _key(name: str, tick: int) -> tuple[str, str]:
    return f"{name} {tick}", _TICKS


def _start(tx: Tx, row: ScheduleRow, tick: int, seed: Seed) -> bool:
    """Whether the tick's run is the seed's."""
    if (earlier := tx.get(StartKeyRow, key := _key(row.name, tick))) is not None:
        return earlier.run_id == seed.run_id
    new = row.plan().run.new_run(seed.run_id, seed.entropy)
    new.key, new.scheduled_for = StartKey(*key, (b"", b""), bool), tick
    Start(new, seed.owner).apply(tx)
    return True


def note_pruned(tx: Tx, run: RunRow) -> None:
    if (key := run.extras().key) is not None and key[1] == _TICKS:
        name, _, tick = key[0].rpartition(" ")
        if (row := tx.get(ScheduleRow, name)) is not None:
            row.pruned_upto = max(row.pruned_upto, int(tick))


class Tick(_OnSchedule):
    """Starts the run of the latest tick that is due. Those missed before it get none."""

    seed: Seed

    def needs(self, rows: Loaded) -> None:
        if self.seed.owner is not None:
            rows.want(WorkerRow, self.seed.owner)
        if (row := rows.peek(ScheduleRow, self.name)) and row.next_at is not None:
            rows.expect_new(StartKeyRow, _key(self.name, row.next_at))

    def apply(self, tx: Tx) -> None:
        row = tx.get(ScheduleRow, self.name)
        if (
            row is None
            or row.next_at is None
            or (self.repeated and tx.get(RunRow, self.seed.run_id))
        ):
            return
        if row.is_spoilt:
            row.next_at, row.checked_at = END_OF_TIME, None
            tx.warnings.append(("value_refused", {"schedule": row.name, "action": "stopped"}))
            return
        if row.next_at <= tx.now:
            plan = row.plan()
            tick = plan.timing.latest(tx.now, row.next_at)
            # A clock that was behind, and is right again, has missed nothing.
            is_seen = tick <= row.seen_upto <= tx.now
            if not (is_seen or self._overlaps(tx, row, plan)) and _start(tx, row, tick, self.seed):
                row.last_run_id = row.last_ticks_run_id = self.seed.run_id
        elif (row.checked_at or 0) <= tx.now + CLOCK_SLACK:
            return
        _go_on_from(tx, row, tx.now)

    @staticmethod
    def _overlaps(tx: Tx, row: ScheduleRow, plan: Plan) -> bool:
        lasts = filter(None, (row.last_run_id, row.last_ticks_run_id) if plan.skips_overlap else ())
        return any(run.ended_at is None for run in tx.get_all(RunRow, lasts))


class Trigger(_OnSchedule):
    seed: Seed

    def apply(self, tx: Tx) -> None:
        row, seed = _existing(tx, self.name), self.seed
        new = row.plan().run.new_run(seed.run_id, seed.entropy)
        row.last_run_id = Start(new, repeated=self.repeated).apply(tx)


class Backfill(Request[list[str]]):
    """Starts a run for each of these ticks that has had none, and answers with their ids."""

    name: str
    ticks: dict[int, Seed]
    force: bool

    def needs(self, rows: Loaded) -> None:
        rows.want(ScheduleRow, self.name)
        for tick in self.ticks:
            rows.want(StartKeyRow, _key(self.name, tick))

    def apply(self, tx: Tx) -> list[str]:
        row = _existing(tx, self.name)
        if min(self.ticks) <= row.pruned_upto and not self.force:
            raise EntityConflictError(
                f"Runs of the schedule {self.name!r} up to {to_datetime(row.pruned_upto)} have "
                "been pruned, so those ticks may have had one. If a repeat is safe, use force."
            )
        return [seed.run_id for tick, seed in self.ticks.items() if _start(tx, row, tick, seed)]
