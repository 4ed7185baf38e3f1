"""A posted payload that the body never took goes back to its token, and may start another run."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable

from msgspec.structs import replace

from tarry.model import ids
from tarry.model.commands import ENTROPY_BYTES
from tarry.model.events import AnyEvent, HookReceived, HookReturned
from tarry.store.rows import RunRow, TokenRow
from tarry.store.rules import claims, held, log, pieces
from tarry.store.rules.starting import Start
from tarry.store.tx.view import Tx


def give_back(tx: Tx, run: RunRow, untaken: Iterable[HookReceived]) -> list[HookReturned]:
    """Of hooks that have just freed their tokens. Gives the records of those that went back."""
    by_hook: dict[tuple[str, str], list[HookReceived]] = defaultdict(list)
    for event in untaken:
        if event.post is not None:
            by_hook[event.hook_id, event.token].append(event)
    records = []
    for (hook_id, token), posts in by_hook.items():
        row = tx.get(TokenRow, token)
        if row is not None and not (row.live or row.is_retained(tx.now)):
            held.put_back(tx, row, run, posts)
            resume_ids = [event.resume_id for event in posts]
            records.append(HookReturned(0, tx.now, hook_id, token, resume_ids))
    return records


def count(records: list[HookReturned]) -> int:
    return sum(len(record.resume_ids) for record in records)


def unread_posts(tx: Tx, run: RunRow) -> list[HookReceived]:
    """For a run that ends with no body to ask. A body takes a hook's payloads in order."""
    left, found = dict(run.extras().unread_posts), []
    for event in reversed(log.whole(tx, run)) if left else ():
        if not isinstance(event, HookReceived) or event.skipped or event.is_gone:
            continue
        if event.post is not None and left.get(event.hook_id, 0) > 0:
            left[event.hook_id] -= 1
            found.append(event)
    return pieces.all_opened(tx, run.id, found[::-1])


def note_freed(tx: Tx, run: RunRow, token: str) -> None:
    row = tx.get(TokenRow, token)
    if row is not None and row.held_first < row.held_end and row.extras().wants_a_run:
        run.set_extras(left_posts=[*dict.fromkeys([*run.extras().left_posts, token])])


def start_heirs(tx: Tx, run: RunRow, took_from: Container[str]) -> None:
    """After a run that took nothing, the next would only do the same, without end."""
    extras = run.extras()
    for row in tx.get_all(TokenRow, extras.left_posts):
        start = row.extras().start if row.extras().wants_a_run else None
        if (
            start
            and claims.holder(tx, row) is None
            and (extras.has_taken or row.token in took_from)
        ):
            run_id = ids.derived_id(run.created_at, run.secret, f"{run.log} {row.token}")
            new = start.new_run(run_id, os.urandom(ENTROPY_BYTES))
            heir = tx.get(RunRow, Start(new).apply(tx))
            assert heir is not None
            claims.reserve([row], heir)


def marked(old: list[AnyEvent]) -> list[AnyEvent]:
    """A log for copying, in which no body can take what has gone back."""
    returned: set[tuple[str, str]] = set()
    copy = []
    for event in reversed(old):
        if isinstance(event, HookReturned):
            returned.update((event.token, resume_id) for resume_id in event.resume_ids)
        elif isinstance(event, HookReceived) and (event.token, event.resume_id) in returned:
            event = replace(event, post=event.post and replace(event.post, is_gone=True))
        copy.append(event)
    return copy[::-1]
