"""Ending one log and beginning the next, for `continue_as_new`."""

from hashlib import blake2b
from operator import attrgetter

from msgspec.structs import replace

from tarry.model import bounds, events
from tarry.model.commands import Closing
from tarry.model.events import AnyEvent
from tarry.store.rows import RunRow, TokenRow
from tarry.store.rules import claims, held, inbox, log, returning, work
from tarry.store.tx.view import Tx


def go_on(
    tx: Tx, run: RunRow, closing: Closing, continued: events.RunContinued, logged: list[AnyEvent]
) -> None:
    """The carried hooks keep their claims. A backlog moves to its token, so it is copied once."""
    carried: list[AnyEvent] = []
    kept, payloads = set(), [*closing.carry.get("", ())]
    untaken = run.buffered - len(payloads)
    for token, hook_id in closing.hooks or ():
        row = tx.get(TokenRow, token)
        if hook_id in closing.carry and row is not None and row.hook_id == hook_id:
            kept.add(hook_id)
            untaken -= len(unread := closing.carry[hook_id])
            if len(unread) > bounds.CARRIED_PAYLOADS:
                held.keep_backlog(tx, row, unread + inbox.take_payloads(tx, run, hook_id.__eq__))
            else:
                payloads += unread
            carried.append(events.HookCarried(0, tx.now, hook_id, token, row.has_held))
        else:
            claims.free(tx, token, hook_id, retain=True)
    logged = [*logged, *work.drop_steps(tx, run)]
    late = inbox.take_payloads(tx, run, lambda hook_id: hook_id not in kept)
    carried += [replace(event, fits=None) for event in sorted(payloads, key=attrgetter("seq"))]
    dropped = [event for event in closing.posts if event.hook_id and event.hook_id not in kept]
    returned = returning.give_back(tx, run, [*dropped, *late])
    untaken += len(late) - returning.count(returned)
    log.append(
        tx, run, [*logged, *late, *returned, replace(continued, time=tx.now, untaken=untaken)]
    )
    log.begin_another(tx, run)
    assert closing.created is not None
    created = replace(
        closing.created,
        time=tx.now,
        arguments=continued.arguments,
        seed=blake2b(closing.created.seed, digest_size=16).digest(),
        log=run.log,
        format=events.FORMAT,
        rewinds=(),
    )
    log.append(tx, run, [created])
    log.append(tx, run, carried, copied=True)
    run.alert = 1
    if run.packed_extras is not None or closing.took_from:
        has_taken = run.extras().has_taken or bool(closing.took_from)
        run.set_extras(patches=[], pins=[], hangs=0, unread_posts={}, has_taken=has_taken)
