"""What a worker does with work that waits: admitting it, taking it, and finishing it."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from tarry.model import events, lines
from tarry.model.deaths import Deaths
from tarry.store import envelope
from tarry.store.rows import Called, LimitRow, RunRow, WorkerRow, WorkRow
from tarry.store.rules import limiting, ownership, work
from tarry.store.rules.limiting import Permits
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert

Key = tuple[str, str]
IsOutdated = Callable[[WorkRow, str], bool]  # by a worker's code, given the run's workflow


class Admit(Request[int]):
    """Admits as many of these as the limit has room for, and answers with their count."""

    locks_a_lease = True

    worker: str
    name: str
    line: str
    keys: list[Key]
    is_outdated: IsOutdated

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)
        limiting.want(rows, self.name, self.line)
        for key in self.keys:
            rows.want(WorkRow, key)
            if key[1]:
                rows.want(RunRow, key[0])
            else:
                ownership.want_to_give(rows, key[0])

    def apply(self, tx: Tx) -> int:
        worker, count = tx.get(WorkerRow, self.worker), 0
        if worker is None or tx.get(LimitRow, self.line) is None:
            return 0
        permits, outdated = Permits.at(tx, self.name, self.line), []
        for row in tx.get_all(WorkRow, self.keys):
            run = tx.get(RunRow, row.run_id)
            is_waiting = row.limit_line == self.line and row.line and not work.is_admitted(row)
            if run is None or not is_waiting:
                continue
            if not row.name and self.is_outdated(row, run.workflow):
                outdated.append(row)
            elif work.admit(tx, run, row, permits):
                count += 1
                if not row.name and run.owner is None:
                    tx.notify(RunAlert(worker.id, run.id, ownership.give(tx, run, worker.id)))
        permits.row.ready_at = None if permits.row.ready_at is None else 0  # so nobody is told
        permits.save(tx)
        HandBack(outdated).apply(tx)
        return count + len(outdated)


class TakeSteps(Request[list[WorkRow]]):
    """Commits the start of each of these that still waits for a slot, and may begin."""

    locks_a_lease = True

    worker: str
    keys: list[Key]
    is_outdated: IsOutdated

    def needs(self, rows: Loaded) -> None:
        rows.want(WorkerRow, self.worker)
        for key in self.keys:
            rows.want(RunRow, key[0])
            if row := rows.peek(WorkRow, key):
                limiting.want(rows, row.limit_name, row.limit_line)

    def apply(self, tx: Tx) -> list[WorkRow]:
        if tx.get(WorkerRow, self.worker) is None:  # nobody would ever free what it took
            return []
        rows = tx.get_all(WorkRow, self.keys)
        return [replace(row) for row in rows if row.line == row.route and self._begin(tx, row)]

    def _begin(self, tx: Tx, row: WorkRow) -> bool:
        if (run := tx.get(RunRow, row.run_id)) is None:
            work.remove(tx, row)
            return False
        # A timer that is due may be the step's timeout, which its body has yet to hear of.
        is_overdue = run.deadline is not None and run.deadline <= tx.now
        if row.is_spoilt:
            tx.warnings.append(("value_refused", {"run_id": run.id, "action": "queueing anew"}))
        if is_overdue or row.is_spoilt or run.is_held or run.extras().is_frozen:
            work.tell(tx, run, work.unqueue(tx, run, row))
            return False
        is_bound = row.route.startswith(lines.BOUND)
        if not is_bound and self.is_outdated(row, run.workflow) and not row.call().is_insisted:
            work.tell(tx, run, replace(work.unqueue(tx, run, row), needs_body=True))
            return False
        if work.is_away_from_its_body(run, row):
            work.send_on(tx, run, row)
            return False
        if (permits := work.permits_of(tx, row)) is not None:
            permits.share(work.share_of(row)).admitted -= 1
            if not (may_begin := permits.begin()):
                work.make_wait(row, permits)
            permits.save(tx)
            if not may_begin:
                return False
        row.line, row.worker, row.since, call = None, self.worker, tx.now, row.call()
        work.tell(
            tx, run, events.StepStarted(0, tx.now, call.op, call.name, call.attempt + 1, None)
        )
        return True


class HandBack(Request[None]):
    """Has the runs of these queue them anew, if they still wait."""

    rows: list[WorkRow]

    def needs(self, rows: Loaded) -> None:
        for each in self.rows:
            limiting.want(rows, each.limit_name, each.limit_line)
            rows.want(RunRow, each.run_id)
            rows.want(WorkRow, (each.run_id, each.name))

    def apply(self, tx: Tx) -> None:
        for row in tx.get_all(WorkRow, [(each.run_id, each.name) for each in self.rows]):
            if row.line is None:
                continue
            if (run := tx.get(RunRow, row.run_id)) is None:
                work.remove(tx, row)
            elif row.name:
                work.tell(tx, run, work.unqueue(tx, run, row))
            else:
                work.leave_line(tx, run)
                ownership.alert_or_wake(tx, run, tx.now)


class FinishStep(Request[None]):
    """Tells the run how an attempt has ended. One that goes on gives up its permit by a second."""

    worker: str
    taken: WorkRow
    news: Sequence[events.AnyEvent]
    goes_on: bool = False  # in a thread that has timed out

    @property
    def size(self) -> int:
        return sum(len(value) for each in self.news for value in envelope.values_in(each))

    def subjects(self) -> tuple[str, ...]:
        return (self.taken.run_id,)

    def needs(self, rows: Loaded) -> None:
        limiting.want(rows, self.taken.limit_name, self.taken.limit_line)
        rows.want(RunRow, self.taken.run_id)
        rows.want(WorkRow, (self.taken.run_id, self.taken.name))

    def apply(self, tx: Tx) -> None:
        row = tx.get(WorkRow, (self.taken.run_id, self.taken.name))
        if row is not None and (row.worker, row.since) == (self.worker, self.taken.since):
            _finish(tx, row, self.news, goes_on=self.goes_on)


def _finish(tx: Tx, row: WorkRow, news: Sequence[events.AnyEvent], *, goes_on: bool) -> None:
    run = tx.get(RunRow, row.run_id)
    if run is not None and row.called != Called.OFF:
        work.count_steps(run, -1)
        for each in news:
            work.tell(tx, run, replace(each))
    row.called = int(Called.OFF)
    if not goes_on:
        work.remove(tx, row)


def free_all(tx: Tx, worker: str, dead_by: int) -> None:
    """Of a worker that no longer has any run."""
    for row in tx.find(WorkRow, "worker", worker):
        run, call = tx.get(RunRow, row.run_id), row.call()
        deaths = Deaths(0, dead_by, 0 if run is None else run.extras().deaths.cleared_upto)
        cut_offs = call.cut_offs.one_more(row.since, deaths, tx.now)
        lost = events.StepUnqueued(0, tx.now, call.op, call.name, cut_offs=cut_offs)
        _finish(tx, row, [lost], goes_on=False)
    for route in lines.routes(lines.BOUND, [worker]):
        for row in tx.find(WorkRow, "line", route.line):
            if (run := tx.get(RunRow, row.run_id)) is not None:
                work.send_on(tx, run, row)
