"""Reviving a failed run on a new log, copied up to where its failure began."""

from typing import NamedTuple

from msgspec.structs import replace

from tarry.errors import EntityConflictError
from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.events import AnyEvent
from tarry.store.rows import RunRow, TokenRow
from tarry.store.rules import claims, held, inbox, log, ownership, pieces, returning, reviving
from tarry.store.rules.calls import existing
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_HOLD_FOR = 7 * 86400 * SECOND


class _Plan(NamedTuple):
    before: list[AnyEvent]
    failed_steps: list[int]
    after: list[AnyEvent]  # later outcomes of what was under way, which must not run again
    orphans: list[events.HookReceived]  # payloads for hooks that the body will create anew
    acted_since: bool


def _plan(old: list[AnyEvent], cut_seq: int, cut_op: int, in_conflict: set[str]) -> _Plan:
    before, later = old[:cut_seq], old[cut_seq:]
    failed = {e.op for e in later if isinstance(e, events.StepFailed) and e.op < cut_op}
    new_hooks = {e.hook_id for e in later if isinstance(e, events.HookCreated) and e.op >= cut_op}
    after: list[AnyEvent] = []
    orphans: list[events.HookReceived] = []
    acted_since = False
    disposals: dict[str, events.HookDisposed] = {}  # most are on the way out, and are undone
    for event in later:
        if isinstance(event, events.HookReceived):
            if not event.is_gone:
                (orphans if event.hook_id in new_hooks else after).append(event)
        elif isinstance(event, events.HookDisposed):
            disposals[event.token] = event
        elif isinstance(event, events.FormatChanged):
            after.append(event)
        elif (op := getattr(event, "op", None)) is None or isinstance(event, events.GivenUp):
            continue
        elif op >= cut_op:
            acted_since |= reviving.acts_on_others(event)
        elif op not in failed and not _is_refusal(event):
            if isinstance(event, events.HookCreated) and event.token in disposals:
                after.append(disposals.pop(event.token))  # so it came before the failure too
            after.append(event)
    # A claim whose conflict failed the run is made again.
    conflicts = {e.token: e.op for e in before + after if isinstance(e, events.HookConflict)}

    def stands(event: AnyEvent) -> bool:
        if isinstance(event, events.HookConflict):
            return event.token not in in_conflict or event.op != conflicts[event.token]
        return True

    before, after = ([*filter(stands, each)] for each in reviving.without_open_waits(before, after))
    return _Plan(before, sorted(failed), after, orphans, acted_since)


def _is_refusal(event: AnyEvent) -> bool:
    if isinstance(event, events.AwaitedRunEnded):
        return not isinstance(event.ending, events.RunCompleted)
    return isinstance(event, events.CallMade) and event.failure is not None


class Retry(Request[None]):
    """A stalled run has only to be tried again."""

    run_id: str
    force: bool
    failed_log: int
    in_conflict: set[str]  # tokens whose HookConflictError is part of the failure
    was_stalled: bool = False

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        run = existing(tx, self.run_id)
        if run.log != self.failed_log:  # revived meanwhile, perhaps by this very request
            return
        if run.status == "stalled":  # its limit still counts from its first stall
            run.status, run.offered_upto = "running", None
            run.set_extras(refused_by=[])
            return ownership.alert_or_wake(tx, run, tx.now)
        if self.was_stalled:  # and has been tried since
            return
        if run.status != "failed":
            raise EntityConflictError(
                f"Run {run.id} is {run.status}; only a failed or stalled run is retried."
            )
        reviving.check_key(tx, run)
        old, ending = returning.marked(log.whole(tx, run)[:-1]), log.ending(tx, run)
        assert isinstance(ending, events.RunFailed)
        cut_seq, cut_op = ending.cut or (len(old), 0)
        plan = _plan(old, cut_seq, cut_op, self.in_conflict)
        if plan.acted_since and not self.force:
            raise EntityConflictError(
                f"Steps of run {run.id} ran after its failure, and may have undone earlier ones. "
                "If it is safe to go on from the failure, retry with force."
            )
        live = reviving.live_hooks(plan.before + plan.after)
        tokens = reviving.free_tokens(tx, run, [*live, *(event.token for event in plan.orphans)])
        late = reviving.take_late_payloads(plan.after if ending.cut else plan.before, old)
        late, orphans = (pieces.all_opened(tx, run.id, each) for each in (late, plan.orphans))
        mark = events.RunRetried(0, tx.now, run.log + 1, plan.failed_steps, cut_op)
        reviving.begin_log(
            tx, run, plan.before, mark, plan.after, min(run.applied, len(plan.before))
        )
        for payload in late:  # by way of the inbox, so that a timer which was due first fires first
            inbox.put(tx, run, payload, payload.accepted_at)
        # A cancel that was acknowledged, though the run diverged before it could act on it.
        cancel = run.extras().cancel
        if cancel is not None and not any(isinstance(e, events.CancelRequested) for e in old):
            inbox.put(tx, run, cancel)
        for token, hook_id in live.items():
            claims.revive(tx, tokens[token], run, hook_id)
        for event in orphans:
            _hold_again(tx, run, tokens[event.token], event)


def _hold_again(tx: Tx, run: RunRow, row: TokenRow, event: events.HookReceived) -> None:
    held.release_id(tx, run, event)
    held.add(tx, row, replace(event, fits=None, taken=None), tx.now + _HOLD_FOR)
