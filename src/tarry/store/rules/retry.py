"""Reviving a failed run on a new log, copied up to where its failure began."""

from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tarry.errors import EntityConflictError, RunNotFoundError
from tarry.model import events
from tarry.model.clock import SECOND
from tarry.model.events import AnyEvent
from tarry.store.rows import ResumeRow, RunResumeRow, RunRow, TokenRow
from tarry.store.rules import claims, inbox, log, pieces
from tarry.store.rules.attributes import Inspect, SetAttributes
from tarry.store.rules.calls import existing
from tarry.store.rules.ending import AwaitRun
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_HOLD_FOR = 7 * 86400 * SECOND
_HARMLESS_CALLS = (AwaitRun.logged_as, Inspect.logged_as, SetAttributes.logged_as)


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
            (orphans if event.hook_id in new_hooks else after).append(event)
        elif isinstance(event, events.HookDisposed):
            disposals[event.token] = event
        elif isinstance(event, events.FormatChanged):
            after.append(event)
        elif (op := getattr(event, "op", None)) is None:
            continue
        elif op >= cut_op:
            is_call = isinstance(event, events.CallMade) and event.name not in _HARMLESS_CALLS
            acted_since |= is_call or isinstance(event, events.StepStarted)
        elif op not in failed and not _is_refusal(event):
            if isinstance(event, events.HookCreated) and event.token in disposals:
                after.append(disposals.pop(event.token))  # so it came before the failure too
            after.append(event)
    # An awaited run's ending was not kept for a failed waiter: unrecorded, the wait is made again.
    answered = {e.op for e in before + after if isinstance(e, events.AwaitedRunEnded)}

    # Likewise a claim whose conflict failed the run is made again.
    conflicts = {e.token: e.op for e in before + after if isinstance(e, events.HookConflict)}

    def stands(event: AnyEvent) -> bool:
        if isinstance(event, events.HookConflict):
            return event.token not in in_conflict or event.op != conflicts[event.token]
        if not isinstance(event, events.CallMade) or event.name != AwaitRun.logged_as:
            return True
        return event.op in answered or event.failure is not None

    kept_before, kept_after = list(filter(stands, before)), list(filter(stands, after))
    return _Plan(kept_before, sorted(failed), kept_after, orphans, acted_since)


def _is_refusal(event: AnyEvent) -> bool:
    if isinstance(event, events.AwaitedRunEnded):
        return not isinstance(event.ending, events.RunCompleted)
    return isinstance(event, events.CallMade) and event.failure is not None


def _take_late_payloads(kept: list[AnyEvent], old: list[AnyEvent]) -> list[events.HookReceived]:
    """Removes the payloads that only the failure moved from the inbox to the log."""
    first = len(old)
    while isinstance(event := old[first - 1], events.HookReceived) and event.fits is None:
        first -= 1
    late = [e for e in kept if isinstance(e, events.HookReceived) and e.seq >= first]
    del kept[len(kept) - len(late) :]
    return late


def _live_hooks(copied: list[AnyEvent]) -> dict[str, str]:
    live = {}
    for event in copied:
        if isinstance(event, events.HookCreated | events.HookCarried):
            live[event.token] = event.hook_id
        elif isinstance(event, events.HookDisposed) and live.get(event.token) == event.hook_id:
            del live[event.token]
    return live


class Retry(Request[None]):
    run_id: str
    force: bool
    failed_log: int
    in_conflict: set[str]  # tokens whose HookConflictError is part of the failure

    def needs(self, rows: Loaded) -> None:
        rows.want(RunRow, self.run_id)

    def apply(self, tx: Tx) -> None:
        run = existing(tx, self.run_id)
        if run.log != self.failed_log:  # revived meanwhile, perhaps by this very request
            return
        if run.status != "failed":
            raise EntityConflictError(
                f"Run {run.id} is {run.status}; only a failed run is retried."
            )
        old, ending = log.whole(tx, run)[:-1], log.ending(tx, run)
        assert isinstance(ending, events.RunFailed)
        cut_seq, cut_op = ending.cut or (len(old), 0)
        plan = _plan(old, cut_seq, cut_op, self.in_conflict)
        if plan.acted_since and not self.force:
            raise EntityConflictError(
                f"Steps of run {run.id} ran after its failure, and may have undone earlier ones. "
                "If it is safe to go on from the failure, retry with force."
            )
        live = _live_hooks(plan.before + plan.after)
        tokens = _free_tokens(tx, run, [*live, *(event.token for event in plan.orphans)])
        late = _take_late_payloads(plan.after if ending.cut else plan.before, old)
        late, orphans = (_opened(tx, run, each) for each in (late, plan.orphans))
        _copy_log(tx, run, plan, cut_op)
        for payload in late:  # by way of the inbox, so that a timer which was due first fires first
            inbox.put(tx, run, payload, payload.accepted_at)
        # A cancel that was acknowledged, though the run diverged before it could act on it.
        cancel = run.extras().cancel
        if cancel is not None and not any(isinstance(e, events.CancelRequested) for e in old):
            inbox.put(tx, run, cancel)
        inbox.make_due(tx, run, tx.now)
        for token, hook_id in live.items():
            claims.revive(tx, tokens[token], run, hook_id)
        for event in orphans:
            _hold_again(tx, run, tokens[event.token], event)


def _opened(tx: Tx, run: RunRow, payloads: list[events.HookReceived]) -> list[events.HookReceived]:
    """Those that leave the log. All are tried, so that one more pass has all their pieces."""
    whole = []
    for payload in payloads:
        with suppress(RunNotFoundError):
            whole.append(pieces.opened(tx, run.id, payload))
    if len(whole) < len(payloads):
        raise RunNotFoundError(run.id)
    return whole


def _free_tokens(tx: Tx, run: RunRow, tokens: list[str]) -> dict[str, TokenRow]:
    """The tokens' rows, if no other run holds any of them."""
    rows = {token: tx.get(TokenRow, token) or TokenRow(token) for token in tokens}
    for row in rows.values():
        if (owner := claims.holder(tx, row)) not in (None, run.id):
            raise EntityConflictError(f"A token of run {run.id} has a new owner, run {owner}.")
    return {token: tx.add(token, row) for token, row in rows.items()}


def _copy_log(tx: Tx, run: RunRow, plan: _Plan, cut_op: int) -> None:
    applied = min(run.applied, len(plan.before))
    log.begin_another(run)
    log.append(tx, run, plan.before, copied=True)
    log.append(tx, run, [events.RunRetried(0, tx.now, run.log, plan.failed_steps, cut_op)])
    log.append(tx, run, plan.after, copied=True)
    run.status, run.applied, run.ended_at, run.error_code = "running", applied, None, None
    run.set_extras(refused_by=[], hangs=0)


def _hold_again(tx: Tx, run: RunRow, row: TokenRow, event: events.HookReceived) -> None:
    if resume := tx.get(ResumeRow, (event.token, event.resume_id)):
        resume.run_id = resume.hook_id = None
    tx.delete_known(RunResumeRow(run.id, event.resume_id, event.token))
    claims.hold(tx, row, replace(event, fits=None, taken=None), tx.now + _HOLD_FOR)
