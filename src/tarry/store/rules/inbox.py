"""A run's inbox: accepted messages, each of them an event that the log does not have yet."""

from collections.abc import Callable

from tarry.codec.wire import pack
from tarry.model import bounds
from tarry.model.events import AnyEvent, HookReceived, decode_event
from tarry.store import channels
from tarry.store.requests import Inbox, Message
from tarry.store.rows import MailRow, RunRow
from tarry.store.tx.snapshot import Tx


def put(tx: Tx, run: RunRow, event: AnyEvent, accepted_at: int | None = None) -> None:
    data, seq = pack(event), run.mail_end
    accepted_at = accepted_at or tx.now
    tx.add((run.id, seq), MailRow(run.id, seq, accepted_at, data))
    run.mail_end += 1
    run.mail_bytes += len(data)
    if run.owner is None:
        make_due(tx, run, tx.now)
    else:
        run.alert = 1
        tx.ring(run.owner, run.id, Message(seq, accepted_at, len(data), event))


def make_due(tx: Tx, run: RunRow, when: int, detail: str = "") -> None:
    if run.wake_at is None or when < run.wake_at:
        run.wake_at = when
        tx.ring(channels.DUE, channels.LATER if when > tx.now else detail, when)


def page(run: RunRow, first: int) -> range:
    waiting = run.mail_end - run.mail_taken
    fitting = bounds.INBOX_PAGE_BYTES * waiting // run.mail_bytes if run.mail_bytes > 0 else waiting
    return range(first, min(run.mail_end, first + max(1, min(fitting, bounds.INBOX_PAGE_MESSAGES))))


def front(tx: Tx, run: RunRow, *, wanted: bool = True) -> Inbox:
    if run.mail_taken == run.mail_end:
        return Inbox([], run.mail_end, tx.now)
    has_cancel = run.packed_extras is not None and run.extras().cancel is not None
    if not wanted:
        return Inbox(None, run.mail_taken, None, has_cancel)
    seqs = page(run, run.mail_taken)
    messages = [
        Message(row.seq, row.accepted_at, len(row.event), decode_event(row.event))
        for row in tx.get_all(MailRow, [(run.id, seq) for seq in seqs])
    ]
    return Inbox(messages, seqs.stop, tx.now if seqs.stop == run.mail_end else None, has_cancel)


def drop_logged(tx: Tx, run: RunRow, upto: int, size: int) -> None:
    """Removes the messages that the run's actor has moved into the log."""
    for seq in range(run.mail_taken, upto):
        tx.delete(MailRow, (run.id, seq))
    run.mail_taken = upto
    run.mail_bytes -= size


def take_payloads(tx: Tx, run: RunRow, wanted: Callable[[str], bool]) -> list[HookReceived]:
    """Removes and returns the payloads for the hooks, by id, that are closing."""
    keys = [(run.id, seq) for seq in range(run.mail_taken, run.mail_end)]
    taken = []
    for row in tx.get_all(MailRow, keys):
        event = decode_event(row.event)
        if isinstance(event, HookReceived) and wanted(event.hook_id):
            event.accepted_at = row.accepted_at
            taken.append(event)
            tx.delete(MailRow, (run.id, row.seq))
            run.mail_bytes -= len(row.event)
    return taken
