"""Which of a log's events a rewind keeps, and what follows from that for the run's hooks."""

from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from tarry.model import events, ids
from tarry.model.events import AnyEvent, HookReceived, OperationEvent
from tarry.store.rows import RunRow
from tarry.store.rules import reviving

# What a log holds before its body begins.
_OPENING = (
    *(events.RunCreated, events.HookCarried, HookReceived),
    *(events.FormatChanged, events.RunRetried, events.RunRewound),
)


class Plan(NamedTuple):
    before: list[AnyEvent]
    # What has happened to the run since, and stands: payloads, and the outcomes of earlier work.
    after: list[AnyEvent]
    undone: list[AnyEvent]  # what the body has done since


def cut(old: list[AnyEvent], seq: int) -> Plan:
    seq = max(seq, len([*takewhile(lambda event: isinstance(event, _OPENING), old)]))
    # To undo a step's or a wait's outcome, the whole operation goes.
    first = [event for event in old[seq : seq + 1] if not isinstance(event, events.GivenUp)]
    named = {event.op for event in first if isinstance(event, OperationEvent)}
    plan, under_way = Plan([], [], []), set()
    for place, event in enumerate(old):
        op = event.op if isinstance(event, OperationEvent) else None
        if op in named:
            plan.undone.append(event)
        elif place < seq:
            plan.before.append(event)
            under_way.add(op)
        elif isinstance(event, HookReceived) and not event.is_gone:
            plan.after.append(replace(event, fits=None, taken=None))
        elif op is not None and op in under_way and not isinstance(event, events.GivenUp):
            plan.after.append(event)
        else:
            plan.undone.append(event)
    before, after = reviving.without_open_waits(plan.before, plan.after)
    return Plan(before, after, plan.undone)


def named_anew(plan: Plan, run: RunRow) -> events.RunCreated:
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


def reopened(plan: Plan, live: dict[str, str]) -> list[str]:
    closed = {event.hook_id for event in plan.undone if isinstance(event, events.HookDisposed)}
    for event in plan.undone:
        closed.update(event.reopened if isinstance(event, events.RunRewound) else ())
    return [hook_id for hook_id in live.values() if hook_id in closed]


def claimed_again(plan: Plan, run: RunRow) -> list[str]:
    """The tokens that the body will probably claim once more."""
    tokens = [event.token for event in plan.undone if isinstance(event, events.HookCreated)]
    created = plan.before[0]
    if isinstance(created, events.RunCreated) and created.log == 0:
        claimed = {event.token for event in plan.before if isinstance(event, events.HookCreated)}
        tokens += [token for token in run.extras().reserved if token not in claimed]
    return tokens
