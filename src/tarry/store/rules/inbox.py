"""A run's inbox: accepted messages, each of them an event that the log does not have yet."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from tarry.model import bounds
from tarry.model.events import AnyEvent, CancelRequested, HookReceived, decode_message, encode
from tarry.model.inbox import InboxPage, Message
from tarry.store.rows import MailRow, RunRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import RunAlert, RunDue, RunDueLater

# The checksum is the sum of the messages' times of acceptance, kept within a database's integers.
_CHECKSUM_MODULUS = 2**62
_ACCEPTED_AT = attrgetter("accepted_at")


def put(tx: Tx, run: RunRow, event: AnyEvent, accepted_at: int | None = None) -> None:
    data, seq = encode(event), run.mail_end
    if run.deadline is not None and not accepted_at:  # it must truly come on that side of it
        tx.good_until = min(tx.good_until, run.deadline)
    accepted_at, size = accepted_at or tx.now, tx.bulk.size_of(data)
    tx.add((run.id, seq), MailRow(run.id, seq, accepted_at, data))
    run.mail_end += 1
    _account(run, size, accepted_at)
    if run.owner is None:
        return None if run.is_held else make_due(tx, run, tx.now)
    run.alert = 1
    page = None
    if tx.bulk.is_whole(data):  # an owner in this process need not read it back
        message = Message(seq, accepted_at, size, event)
        page = InboxPage(seq, seq + 1, [message], tx.now, type(event) is CancelRequested)
    tx.notify(RunAlert(run.owner, run.id, page, (run.epoch, run.log, run.length)))


def _account(run: RunRow, size: int, accepted_at: int) -> None:
    run.mail_bytes += size
    run.mail_checksum = (run.mail_checksum + accepted_at) % _CHECKSUM_MODULUS


def make_due(tx: Tx, run: RunRow, when: int, *, is_new: bool = False) -> None:
    if run.wake_at is None or when < run.wake_at:
        standing = None if run.packed_extras is None or when > tx.now else run.extras().standing
        run.wake_at, since = when, max(tx.now, run.created_at)
        run.place = None if standing is None else standing.place(since, run.id)
        if when > tx.now:
            tx.notify(RunDueLater(at=when))
        else:
            tx.notify(RunDue(started_at=when if is_new else None))


def has_cancel(run: RunRow) -> bool:
    return run.packed_extras is not None and run.extras().cancel is not None


def want_page(rows: Loaded, run: RunRow, first: int) -> None:
    for seq in _page_from(run, first):
        rows.want(MailRow, (run.id, seq))


def _page_from(run: RunRow, first: int) -> range:
    waiting = run.mail_end - run.mail_taken
    fitting = bounds.INBOX_PAGE_BYTES * waiting // run.mail_bytes if run.mail_bytes > 0 else waiting
    count = max(1, min(fitting, bounds.INBOX_PAGE_MESSAGES))
    return range(first, min(run.mail_end, first + count))


def front(tx: Tx, run: RunRow, *, fence_moved: bool) -> InboxPage:
    first = run.mail_taken
    if run.deadline is not None and run.deadline <= tx.now:  # a timer will fire on this
        tx.waits_for_writers = True
    if first == run.mail_end:
        return InboxPage(first, first, [], tx.now)
    seqs = _page_from(run, first)
    messages, end = [], seqs.stop
    for row in tx.get_all(MailRow, [(run.id, seq) for seq in seqs]):
        if not tx.bulk.is_whole(row.event):
            end = row.seq
            break
        event = decode_message(row.event)
        messages.append(Message(row.seq, row.accepted_at, len(row.event), event, fence_moved))
    return InboxPage(first, end, messages, tx.now if end == run.mail_end else None, has_cancel(run))


def in_doubt(stored: RunRow, taken: Sequence[Message]) -> list[Message]:
    """Which of these a store that went back in time could have replaced, for all its row says."""
    if stored.mail_checksum == sum(map(_ACCEPTED_AT, taken)) % _CHECKSUM_MODULUS:
        return []  # they are exactly what the inbox holds
    return [each for each in taken if not each.behind_fence]


def still_has(tx: Tx, run: RunRow, taken: Sequence[Message]) -> bool:
    """Whether the messages that an actor took are the ones that the store has in those places."""
    if not (doubtful := in_doubt(tx.as_loaded(RunRow, run.id) or run, taken)):
        return True
    rows = tx.get_all(MailRow, [(run.id, each.seq) for each in doubtful])
    return [row.accepted_at for row in rows] == [each.accepted_at for each in doubtful]


def remove_taken(tx: Tx, run: RunRow, taken: Sequence[Message], upto: int) -> None:
    """Removes the messages that the run's actor has moved into the log."""
    for message in taken:
        tx.delete(MailRow, (run.id, message.seq))
        _account(run, -message.size, -message.accepted_at)
    run.mail_taken = upto
    if upto == run.mail_end:
        run.mail_checksum = 0  # it did not count messages that format 1 stored


def take(tx: Tx, run: RunRow, wanted: Callable[[AnyEvent], bool], *, first: int = 0) -> list[Any]:
    taken = []
    seqs = range(max(first, run.mail_taken), run.mail_end)
    for row in tx.get_all(MailRow, [(run.id, seq) for seq in seqs]):
        if wanted(event := decode_message(row.event)):
            if isinstance(event, HookReceived):
                event.accepted_at = row.accepted_at
            taken.append(event)
            tx.delete(MailRow, (run.id, row.seq))
            _account(run, -tx.bulk.size_of(row.event), -row.accepted_at)
    return taken


def take_payloads(
    tx: Tx, run: RunRow, wanted: Callable[[str], bool], *, first: int = 0
) -> list[HookReceived]:
    """Removes and returns the payloads for the hooks, by id, that are closing."""
    return take(tx, run, lambda e: isinstance(e, HookReceived) and wanted(e.hook_id), first=first)


def empty(tx: Tx, run: RunRow) -> list[HookReceived]:
    """Removes every message, and returns the payloads."""
    if run.mail_taken == run.mail_end:
        return []
    payloads = take_payloads(tx, run, lambda _: True)
    for seq in range(run.mail_taken, run.mail_end):
        tx.delete(MailRow, (run.id, seq))
    run.mail_taken, run.mail_bytes, run.mail_checksum = run.mail_end, 0, 0
    return payloads
