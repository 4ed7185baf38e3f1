"""What a retry and a rewind share: a run goes on, on a new log that is copied from its last."""

from tarry.errors import EntityConflictError
from tarry.model import events
from tarry.model.deaths import NO_DEATHS
from tarry.model.events import AnyEvent
from tarry.store.rows import RunRow, TokenRow
from tarry.store.rules import claims, inbox, log, starting
from tarry.store.rules.attributes import Inspect, SetAttributes
from tarry.store.rules.ending import AwaitRun
from tarry.store.tx.view import Tx

_HARMLESS_CALLS = (AwaitRun.logged_as, Inspect.logged_as, SetAttributes.logged_as)


def acts_on_others(event: AnyEvent) -> bool:
    """Whether it starts a step or a child, or sends something."""
    is_call = isinstance(event, events.CallMade) and event.name not in _HARMLESS_CALLS
    return is_call or isinstance(event, events.StepStarted)


def without_open_waits(*parts: list[AnyEvent]) -> list[list[AnyEvent]]:
    """An awaited run's ending is not kept for a waiter that is over, so the wait is made again."""
    answered = {e.op for part in parts for e in part if isinstance(e, events.AwaitedRunEnded)}

    def stands(event: AnyEvent) -> bool:
        if not isinstance(event, events.CallMade) or event.name != AwaitRun.logged_as:
            return True
        return event.op in answered or event.failure is not None

    return [list(filter(stands, part)) for part in parts]


def take_late_payloads(kept: list[AnyEvent], old: list[AnyEvent]) -> list[events.HookReceived]:
    """Removes the payloads that only the ending moved from the inbox to the log."""
    first = len(old)
    while isinstance(event := old[first - 1], events.HookReceived) and event.fits is None:
        first -= 1
    late = [e for e in kept if isinstance(e, events.HookReceived) and e.seq >= first]
    del kept[len(kept) - len(late) :]
    return late


def live_hooks(copied: list[AnyEvent]) -> dict[str, str]:
    live = {}
    for event in copied:
        if isinstance(event, events.HookCreated | events.HookCarried):
            live[event.token] = event.hook_id
        elif isinstance(event, events.HookDisposed) and live.get(event.token) == event.hook_id:
            del live[event.token]
    return live


def free_tokens(tx: Tx, run: RunRow, tokens: list[str]) -> dict[str, TokenRow]:
    """The tokens' rows, if no other run holds any of them."""
    rows = {token: tx.get(TokenRow, token) or TokenRow(token) for token in tokens}
    for row in rows.values():
        if (owner := claims.holder(tx, row)) not in (None, run.id):
            raise EntityConflictError(
                f"A token of run {run.id} has a new owner, run {owner}. To give it back, "
                "cancel that run or let it end, and then try again."
            )
    return {token: tx.add(token, row) for token, row in rows.items()}


def check_key(tx: Tx, run: RunRow) -> None:
    if (row := starting.key_row(tx, run)) is not None and row.run_id != run.id:
        raise EntityConflictError(f"The key of run {run.id} has a new owner, run {row.run_id}.")


def _unqueued(copied: list[AnyEvent]) -> list[AnyEvent]:
    """The steps that the copy leaves in the queue, or running from it, went with the old log."""
    left: dict[int, AnyEvent] = {}
    for event in copied:
        if isinstance(event, events.StepQueued):
            left[event.op] = events.StepUnqueued(0, event.time, event.op, event.name)
        elif isinstance(event, events.StepUnqueued | events.StepOutcome):
            left.pop(event.op, None)
    return [*left.values()]


def begin_log(
    tx: Tx, run: RunRow, before: list[AnyEvent], mark: AnyEvent, after: list[AnyEvent], applied: int
) -> None:
    log.begin_another(tx, run)
    log.append(tx, run, before, copied=True)
    log.append(tx, run, [mark])
    log.append(tx, run, [*after, *_unqueued([*before, *after])], copied=True)
    if run.ended_at is not None:
        run.set_extras(revived_at=(run.log, run.length))
    run.status, run.applied, run.ended_at, run.error_code = "running", applied, None, None
    run.forget_stall()
    run.set_extras(hangs=0, deaths=NO_DEATHS, pause=None, unread_posts={}, is_frozen=False)
    inbox.make_due(tx, run, tx.now)
