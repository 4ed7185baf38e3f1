"""Taking a run back to just before one of its events, on a new log."""

from tarry.errors import EntityConflictError
from tarry.model import events
from tarry.model.events import AnyEvent, CancelRequested, HookReceived
from tarry.store.rows import ResumeRow, RunRow, StreamRow, TokenRow, WorkerRow
from tarry.store.rules import (
    claims,
    inbox,
    log,
    ownership,
    pausing,
    pieces,
    returning,
    reviving,
    rewind_plan,
    starting,
    work,
)
from tarry.store.rules.calls import existing
from tarry.store.rules.ending import Cancel
from tarry.store.rules.rewind_plan import Plan
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert


class Rewind(Request[None]):
    run_id: str
    seq: int
    force: bool
    # As the caller read them: the log's number and length, and the runs started from `seq` on.
    log: int
    length: int
    children: list[str]

    def needs(self, rows: Loaded) -> None:
        for run_id in self.children:
            rows.want(RunRow, run_id)
            rows.want_found(TokenRow, "run_id", run_id)
        if (run := rows.peek(RunRow, self.run_id)) and run.owner is not None:
            rows.want(WorkerRow, run.owner)

    def apply(self, tx: Tx) -> None:
        run = existing(tx, self.run_id)
        if run.log != self.log and self.repeated:  # by this very request
            return
        old = returning.marked(log.whole(tx, run)[: None if run.ended_at is None else -1])
        old += work.peek_news(tx, run)
        self._check_state(tx, run, old)
        if not old:  # not loaded yet
            return
        plan = rewind_plan.cut(old, self.seq)
        self._check_force(run, plan)
        reviving.check_key(tx, run)
        live = reviving.live_hooks(plan.before)
        tokens = reviving.free_tokens(tx, run, [*live, *rewind_plan.claimed_again(plan, run)])
        cancel = self._cancel_to_repeat(run, old, plan)
        late = self._sort_payloads(tx, run, old, plan, {*live.values()})
        if run.owner is not None:
            tx.notify(RunAlert(run.owner, run.id))
            ownership.disown(tx, run, None)
        work.drop_steps(tx, run)
        _reopen_streams(tx, run, plan)
        if run.ended_at is not None and not _has_cancel(plan.before):
            run.set_extras(cancel=cancel)
        plan.before[0] = rewind_plan.named_anew(plan, run)
        mark = events.RunRewound(0, tx.now, run.log + 1, self.seq, rewind_plan.reopened(plan, live))
        # Nothing is left of what the body did upon the last event that is kept, so that is new.
        applied = min(run.applied, len(plan.before) - 1)
        reviving.begin_log(tx, run, plan.before, mark, plan.after, applied)
        for payload in late:
            inbox.put(tx, run, payload, payload.accepted_at)
        if cancel is not None:
            inbox.put(tx, run, cancel)
        _claim(tx, run, tokens, live)
        self._cancel_children(tx, run)

    def _check_state(self, tx: Tx, run: RunRow, old: list[AnyEvent]) -> None:
        if run.ended_at is None and not run.is_held:
            raise EntityConflictError(
                f"Run {run.id} is {run.status}; only an ended, stalled or paused run is rewound. "
                "Pause it first."
            )
        if run.log != self.log or any(map(reviving.acts_on_others, old[self.length :])):
            raise EntityConflictError(f"Run {run.id} has moved on meanwhile. Look at it again.")
        owner = None if run.owner is None else tx.get(WorkerRow, run.owner)
        is_running = owner and owner.lease_until > tx.now and events.running_steps(old, {})
        if is_running or self._runs_a_queued_step(tx, run):
            raise EntityConflictError(f"A step of run {run.id} is running. Wait for it to end.")

    @staticmethod
    def _runs_a_queued_step(tx: Tx, run: RunRow) -> bool:
        workers = {row.worker for row in work.steps_of(tx, run) if row.worker is not None}
        return any(each.lease_until > tx.now for each in tx.get_all(WorkerRow, sorted(workers)))

    def _check_force(self, run: RunRow, plan: Plan) -> None:
        if self.force:
            return
        if events.running_steps(plan.before + plan.after, {}):
            raise EntityConflictError(
                f"A step of run {run.id} has no outcome, and may still be running. It would run "
                "again. If that is safe, rewind with force (--force)."
            )
        for event in plan.undone:
            if reviving.acts_on_others(event) or isinstance(event, events.HookReplied):
                raise EntityConflictError(
                    f"Run {run.id} would do again what it did at event {event.seq} ({event.type}), "
                    "and all that follows. If that is safe, rewind with force (--force)."
                )

    def _cancel_to_repeat(
        self, run: RunRow, old: list[AnyEvent], plan: Plan
    ) -> CancelRequested | None:
        """One that was acknowledged stands, unless it is what is being undone."""
        cancel = run.extras().cancel
        is_named = _has_cancel(old[self.seq : self.seq + 1])
        if is_named:
            run.set_extras(cancel=None)
        is_in_inbox = run.ended_at is None and not _has_cancel(old)
        if is_named or is_in_inbox or run.status == "cancelled" or _has_cancel(plan.before):
            return None
        return cancel

    def _sort_payloads(
        self, tx: Tx, run: RunRow, old: list[AnyEvent], plan: Plan, kept: set[str]
    ) -> list[HookReceived]:
        """Leaves with no hook those whose hook is undone. Returns those for the inbox."""
        late = reviving.take_late_payloads(plan.after, old) if run.ended_at is not None else []
        plan.after.extend(event for event in late if event.hook_id not in kept)
        late = pieces.all_opened(tx, run.id, [event for event in late if event.hook_id in kept])
        plan.after.extend(inbox.take_payloads(tx, run, lambda hook_id: hook_id not in kept))
        for event in plan.after:
            if isinstance(event, HookReceived) and event.hook_id not in kept:
                event.hook_id = ""
                if event.asks and (ask := tx.get(ResumeRow, (event.token, event.resume_id))):
                    ask.outlives_hook = 1
        return late

    def _cancel_children(self, tx: Tx, run: RunRow) -> None:
        """Those that are started anew may want the same keys and tokens."""
        in_the_way = []
        for child in tx.get_all(RunRow, self.children):
            if child.parent == run.id and child.ended_at is None:
                Cancel(child.id, "its parent was rewound").apply(tx)
                starting.free_key(tx, child)
                if any(row.live for row in tx.find(TokenRow, "run_id", child.id)):
                    in_the_way.append(child)
        if in_the_way:
            pausing.pause_until_ended(tx, run, in_the_way)


def _reopen_streams(tx: Tx, run: RunRow, plan: Plan) -> None:
    """Those that an undone step has closed."""
    steps = {str(event.op) for event in plan.undone if isinstance(event, events.StepStarted)}
    for stream in tx.find(StreamRow, "run_id", run.id) if steps else ():
        if stream.last_step.startswith(run.id) and stream.last_step.rpartition(".")[2] in steps:
            stream.closed = 0


def _has_cancel(logged: list[AnyEvent]) -> bool:
    return any(isinstance(event, CancelRequested) for event in logged)


def _claim(tx: Tx, run: RunRow, tokens: dict[str, TokenRow], live: dict[str, str]) -> None:
    """A token whose hook is undone stays the run's, so that no post starts another run on it."""
    for token, row in tokens.items():
        if row.hook_id is not None and row.hook_id != live.get(token):
            claims.free(tx, token, row.hook_id)
        if token in live:
            claims.revive(tx, row, run, live[token])
    claims.reserve([row for token, row in tokens.items() if token not in live], run)
