"""Taking a run back to just before one of its events, on a new log."""

from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from tarry.errors import EntityConflictError
from tarry.model import events, ids
from tarry.model.events import AnyEvent, CancelRequested, HookReceived, OperationEvent
from tarry.store.rows import ResumeRow, RunRow, StreamRow, TokenRow, WorkerRow
from tarry.store.rules import claims, inbox, log, ownership, pausing, reviving, starting
from tarry.store.rules.calls import existing
from tarry.store.rules.ending import Cancel
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert

# What a log holds before its body begins.
_OPENING = (
    *(events.RunCreated, events.HookCarried, HookReceived),
    *(events.FormatChanged, events.RunRetried, events.RunRewound),
)


class _Plan(NamedTuple):
    before: list[AnyEvent]
    # What has happened to the run since, and stands: payloads, and the outcomes of earlier work.
    after: list[AnyEvent]
    undone: list[AnyEvent]  # what the body has done since


def _plan(old: list[AnyEvent], seq: int) -> _Plan:
    seq = max(seq, len([*takewhile(lambda event: isinstance(event, _OPENING), old)]))
    # To undo a step's or a wait's outcome, the whole operation goes.
    named = {event.op for event in old[seq : seq + 1] if isinstance(event, OperationEvent)}
    plan, under_way = _Plan([], [], []), set()
    for place, event in enumerate(old):
        op = event.op if isinstance(event, OperationEvent) else None
        if op in named:
            plan.undone.append(event)
        elif place < seq:
            plan.before.append(event)
            under_way.add(op)
        elif isinstance(event, HookReceived):
            plan.after.append(replace(event, fits=None, taken=None))
        else:
            (plan.after if op is not None and op in under_way else plan.undone).append(event)
    before, after = reviving.without_open_waits(plan.before, plan.after)
    return _Plan(before, after, plan.undone)


def _named_anew(plan: _Plan, run: RunRow) -> events.RunCreated:
    """The log's first event, which says how hooks are named from the rewind on."""
    created = plan.before[0]
    assert isinstance(created, events.RunCreated)
    claimed = (events.HookCreated, events.HookConflict)
    kept = [event for event in plan.before if isinstance(event, claimed)]
    first_op = max((event.op + 1 for event in kept), default=0)
    spare = dict.fromkeys(token for each in created.rewinds for token in each.tokens)
    generated = {
        event.token: None
        for event in plan.undone
        if isinstance(event, events.HookCreated)
        and (event.token in spare or event.token == ids.generate_token(run.secret, event.hook_id))
    }
    in_use = {event.token for event in kept}
    tokens = [token for token in generated | spare if token not in in_use]
    earlier = (each for each in created.rewinds if each.first_op < first_op)
    return replace(created, rewinds=(*earlier, events.Rewound(first_op, run.log + 1, tokens)))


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
        old = log.whole(tx, run)[: None if run.ended_at is None else -1]
        self._check_state(tx, run, old)
        if not old:  # not loaded yet
            return
        plan = _plan(old, self.seq)
        self._check_force(run, plan)
        reviving.check_key(tx, run)
        live = reviving.live_hooks(plan.before)
        tokens = reviving.free_tokens(tx, run, [*live, *_claimed_again(plan, run)])
        cancel = self._cancel_to_repeat(run, old, plan)
        late = self._sort_payloads(tx, run, old, plan, {*live.values()})
        if run.owner is not None:
            tx.notify(RunAlert(run.owner, run.id))
            ownership.disown(tx, run, None)
        _reopen_streams(tx, run, plan)
        if run.ended_at is not None and not _has_cancel(plan.before):
            run.set_extras(cancel=cancel)
        plan.before[0] = _named_anew(plan, run)
        mark = events.RunRewound(0, tx.now, run.log + 1, self.seq, _reopened(plan, live))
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
        if owner is not None and owner.lease_until > tx.now and events.running_steps(old, {}):
            raise EntityConflictError(f"A step of run {run.id} is running. Wait for it to end.")

    def _check_force(self, run: RunRow, plan: _Plan) -> None:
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
        self, run: RunRow, old: list[AnyEvent], plan: _Plan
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
        self, tx: Tx, run: RunRow, old: list[AnyEvent], plan: _Plan, kept: set[str]
    ) -> list[HookReceived]:
        """Leaves with no hook those whose hook is undone. Returns those for the inbox."""
        late = reviving.take_late_payloads(plan.after, old) if run.ended_at is not None else []
        plan.after.extend(event for event in late if event.hook_id not in kept)
        late = reviving.opened(tx, run, [event for event in late if event.hook_id in kept])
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


def _reopen_streams(tx: Tx, run: RunRow, plan: _Plan) -> None:
    """Those that an undone step has closed."""
    steps = {str(event.op) for event in plan.undone if isinstance(event, events.StepStarted)}
    for stream in tx.find(StreamRow, "run_id", run.id) if steps else ():
        if stream.last_step.startswith(run.id) and stream.last_step.rpartition(".")[2] in steps:
            stream.closed = 0


def _reopened(plan: _Plan, live: dict[str, str]) -> list[str]:
    closed = {event.hook_id for event in plan.undone if isinstance(event, events.HookDisposed)}
    for event in plan.undone:
        closed.update(event.reopened if isinstance(event, events.RunRewound) else ())
    return [hook_id for hook_id in live.values() if hook_id in closed]


def _has_cancel(logged: list[AnyEvent]) -> bool:
    return any(isinstance(event, CancelRequested) for event in logged)


def _claimed_again(plan: _Plan, run: RunRow) -> list[str]:
    """The tokens that the body will probably claim once more."""
    tokens = [event.token for event in plan.undone if isinstance(event, events.HookCreated)]
    created = plan.before[0]
    if isinstance(created, events.RunCreated) and created.log == 0:
        claimed = {event.token for event in plan.before if isinstance(event, events.HookCreated)}
        tokens += [token for token in run.extras().reserved if token not in claimed]
    return tokens


def _claim(tx: Tx, run: RunRow, tokens: dict[str, TokenRow], live: dict[str, str]) -> None:
    """A token whose hook is undone stays the run's, so that no post starts another run on it."""
    for token, row in tokens.items():
        if row.hook_id is not None and row.hook_id != live.get(token):
            claims.free(tx, token, row.hook_id)
        if token in live:
            claims.revive(tx, row, run, live[token])
    claims.reserve([row for token, row in tokens.items() if token not in live], run)
