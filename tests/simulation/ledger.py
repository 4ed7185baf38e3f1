"""What happened in a history, as seen from outside the engine."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tarry.model import commands, events
from tarry.model.clock import SECOND
from tarry.store import envelope, sql
from tarry.store.custody import Stale, Taken
from tarry.store.rows import LimitRow, LogRow, PieceRow, RunRow, TokenRow, WorkerRow, WorkRow
from tarry.store.rules import work
from tarry.store.rules.dispatch import FinishStep, TakeSteps
from tarry.store.rules.ending import Cancel
from tarry.store.rules.flush import Flushed
from tarry.store.rules.pausing import Unpause
from tarry.store.rules.rewind import Rewind
from tarry.store.rules.sending import Send
from tests.simulation.timeline import BEGINNING
from tests.support.tokens import tokens_in

_ALARMING_LOGS = ("job_failed", "run_set_aside", "store_went_back")
_CHANGED_BY_DEPLOYS = ("evolving", "meter")
_MOST_PASSES = 6


class Violation(NamedTuple):
    invariant: str
    detail: str


class Logged(NamedTuple):
    at: int
    run_id: str
    log: int
    event: Any


class Commit(NamedTuple):
    logged: list[Logged]
    claims: dict[str, str]  # the store's live hook for each token, afterwards


class Accepted(NamedTuple):
    at: int
    send: Send
    run_id: str | None  # None if a workflow sent it, or if it was held for a later hook
    hook_id: str | None


@dataclass
class Execution:
    """One time that a step's function ran."""

    run_id: str
    label: str
    step: str
    node: Any
    began: int
    was_delayed: bool  # by a recent fault
    ended: int | None = None


class Ledger:
    def __init__(self, timeline, database, stories):
        self.stories = stories
        self._timeline = timeline
        self._database = database
        self.violations = []
        self.commits = []
        self.logs = defaultdict(list)  # by run id and number
        self.accepted = defaultdict(list)  # by token and payload: each time that the store said yes
        self.executions = []
        self.taken = []  # the queued steps whose starts were committed, and when
        self.reaped = defaultdict(list)  # by worker: the times that it was given up for dead
        self.faults = Counter()
        self._held = set()
        self._trace = []
        self._is_open = True

    def close(self):
        """What happens while the history is cleared away is no part of it."""
        self._is_open = False

    def violation(self, invariant, detail):
        if self._is_open:
            self.violations.append(Violation(invariant, detail))
        self.note(f"VIOLATION of {invariant}: {detail}")

    def expect(self, holds, invariant, *details):
        if not holds:
            self.violation(invariant, " ".join(map(str, details)))

    def note(self, *what):
        if self._is_open:
            self._trace.append((self._timeline.now, what))

    def fault(self, fault, node):
        self.faults[fault] += 1
        if node is not None:
            node.troubled_at = max(node.troubled_at, self._timeline.now)
            self.note(node.name, fault.upper())

    def log_line(self, event, **fields):
        self.expect(event not in _ALARMING_LOGS, "no internal error", event, fields)
        if event in ("run_handed_over", "run_stalled"):  # another worker's replay would hide this
            workflow = self.logs[fields["run_id"], 0][0].workflow
            self.expect(
                workflow in _CHANGED_BY_DEPLOYS, "only changed code diverges", fields["run_id"]
            )

    def loop_error(self, context):
        self.violation("no internal error", f"{context['message']}: {context.get('exception')!r}")

    def submitted(self, node, batch):
        actors = node.client.tokens.by_token
        for request in batch:
            for token in tokens_in(request):
                is_enrolled = request in actors.get(token, ())
                self.expect(is_enrolled, "a token's operations go through its actor", request)

    def committed(self, node, work, outcome):
        batch, now, logged, moves_claims = work.requests, outcome.tx.now, [], False
        self.expect(work.passes <= _MOST_PASSES, "a commit takes few passes", work.passes, batch)
        for request, answer in zip(batch, outcome.answers, strict=True):
            self._answered(now, request, answer)
            self.note(node.name, type(request).__name__, _subject(request), _verdict(answer))
        for write in outcome.writes:
            verb, table, rows = write.verb, write.table, write.rows
            moves_claims |= table is TokenRow
            if (verb, table) == ("insert", LogRow):
                for run_id, log, upto, _ in rows:  # as stored, with no stand-ins for values
                    ((data,),) = self._query(
                        "SELECT events FROM tarry.log WHERE run_id = ? AND log = ? AND upto = ?",
                        (run_id, log, upto),
                    )
                    whole = [self._opened(run_id, each) for each in events.decode_events(data)]
                    logged += [Logged(now, run_id, log, each) for each in whole]
            elif (verb, table) == ("delete", WorkerRow):
                for (worker,) in rows:
                    self.reaped[worker].append(now)
                    self._check_reaped(node, worker)
        for _, run_id, log, event in logged:
            self.logs[run_id, log].append(event)
            self.note("   ", run_id, log, event)
        self._check_holds(batch, logged)
        if any(write.table in (WorkRow, LimitRow) for write in outcome.writes):
            self._check_counts()
        if logged or moves_claims:
            live = self._query("SELECT token, hook_id FROM tarry.tokens WHERE live = 1")
            self.commits.append(Commit(logged, dict(live)))

    def _check_counts(self):
        rows = Counter(
            (row.limit_line, 2 if row.line is None else int(work.is_admitted(row)))
            for row in self.work()
            if row.limit_line
        )
        counted = Counter()
        for row in self.limits():
            counted[row.line, 2] = row.usage().running
            for share in row.usage().shares.values():
                counted.update({(row.line, 0): share.waiting, (row.line, 1): share.admitted})
        self.expect(rows == counted, "a limit's counts agree with its work", rows, counted)

    def _check_reaped(self, reaper, worker):
        for node in reaper.cluster.nodes:
            if node.id == worker and node.context is not None:  # not starting or stopping
                calm_for = self._timeline.now - self._timeline.stepped - node.troubled_at
                self.expect(calm_for < 4 * SECOND, "a live worker keeps its lease", node.name)

    def _check_holds(self, batch, logged):
        held = {
            *self._query("SELECT id, status FROM tarry.runs WHERE status IN ('paused', 'stalled')")
        }
        if not any(isinstance(request, Unpause | Cancel | Rewind) for request in batch):
            for _, run_id, _, event in logged:
                if {(run_id, "paused"), (run_id, "stalled")} & held & self._held:
                    self.expect(
                        isinstance(event, events.StepNews),
                        "a held run records only outcomes",
                        event,
                    )
        self._held = held

    def _answered(self, now, request, answer):
        if isinstance(answer, Exception):
            self.expect(answer.__cause__ is None, "no internal error", answer)
        elif isinstance(request, Send):
            taker = (answer.run_id, answer.hook_id) if answer and answer.hook_id else (None, None)
            self.accepted[request.token, request.payload].append(Accepted(now, request, *taker))
        elif isinstance(request, TakeSteps):
            self.taken += [(now, row) for row in answer]
        elif isinstance(answer, Flushed):
            made = {e.op for e in answer.events if type(e) is events.CallMade and not e.failure}
            for command in request.commands:
                if isinstance(command, commands.MakeCall) and command.op in made:
                    self._answered(now, command.call, None)

    def began(self, node, run_id, label, step):
        now = self._timeline.now
        was_delayed = (
            now < max(node.troubled_at, node.delayed_until) + 2 * SECOND + self._timeline.stepped
        )
        self.executions.append(Execution(run_id, label, step, node, now, was_delayed))
        self.note(node.name, "begins", step, label, run_id)
        return self.executions[-1]

    def _opened(self, run_id, event):
        piece = "SELECT * FROM tarry.pieces WHERE run_id = ? AND digest = ?"
        pieces = {
            digest: PieceRow(*self._query(piece, (run_id, digest)).fetchone())
            for digest in envelope.digests_in(envelope.envelopes_in(event))
        }
        return envelope.opened(event, pieces)

    def _query(self, statement, parameters=()):
        return self._database.execute(_for_sqlite(statement), parameters)

    def runs(self):
        return {row[0]: RunRow(*row) for row in self._query("SELECT * FROM tarry.runs")}

    def ticks(self, workflow):
        """Of each of its runs that a schedule started, with when that was."""
        created = (log[0] for (_, number), log in self.logs.items() if number == 0)
        own = (each for each in created if each.workflow == workflow and each.scheduled_for)
        return [(each.scheduled_for, each.time) for each in own]

    def work(self):
        return [WorkRow(*row) for row in self._query("SELECT * FROM tarry.work")]

    def limits(self):
        return [LimitRow(*row) for row in self._query("SELECT * FROM tarry.limits")]

    def held(self):
        rows = self._query("SELECT event FROM tarry.held")
        return {
            (each.token, each.payload) for each in (events.decode_event(data) for (data,) in rows)
        }

    def entries(self):
        return [entry for commit in self.commits for entry in commit.logged]

    def events_of(self, run_id, kind):
        logs = (log for (owner, _), log in self.logs.items() if owner == run_id)
        return [event for log in logs for event in log if isinstance(event, kind)]

    def trace(self):
        return [
            f"{(at - BEGINNING) / SECOND:10.6f} {' '.join(map(str, what))}"
            for at, what in self._trace
        ]


@cache
def _for_sqlite(statement):
    return sql.in_dialect(statement, "sqlite")


def _subject(request):
    if fence := getattr(request, "fence", None):
        return fence.run_id
    if isinstance(request, FinishStep):
        return request.taken.run_id, request.taken.name, [each.type for each in request.news]
    if keys := getattr(request, "keys", None):
        return keys
    return getattr(request, "run_id", None) or getattr(request, "resume_id", "")


def _verdict(answer):
    if isinstance(answer, list):
        return [
            each.run.id if isinstance(each, Taken) else getattr(each, "name", each)
            for each in answer
        ]
    return type(answer).__name__ if isinstance(answer, Exception | Stale) else ""
