"""Payloads that wait on their token, in order: posted ones, and a long-lived hook's backlog."""

from msgspec.structs import replace

from tarry.model.clock import END_OF_TIME
from tarry.model.events import AnyEvent, HookReceived, decode_message, encode
from tarry.model.ids import short_hash
from tarry.store.rows import HeldRow, ResumeRow, RunResumeRow, RunRow, TokenRow
from tarry.store.rules import inbox
from tarry.store.tx.view import Tx


def add(tx: Tx, row: TokenRow, event: HookReceived, expires_at: int) -> None:
    """Keeps a payload for the token's next hook."""
    _put(tx, row, row.held_end, event, expires_at)
    row.held_end += 1


def put_back(tx: Tx, row: TokenRow, run: RunRow, posts: list[HookReceived]) -> None:
    """In front of the others. Their ids are the token's again, and no longer the run's."""
    upto = _make_room(row, len(posts))
    row.set_extras(returned_upto=max(upto, row.extras().returned_upto or upto))
    for seq, event in enumerate(posts, row.held_first):
        assert event.post is not None
        fresh = replace(event, hook_id="", fits=None, taken=None, accepted_at=None)
        _put(tx, row, seq, fresh, event.post.expires_at, event.accepted_at or event.time)
        release_id(tx, run, event)


def keep_backlog(tx: Tx, row: TokenRow, unread: list[HookReceived]) -> None:
    """In front of the others. They stay the live hook's, and so do not expire."""
    _make_room(row, len(unread))
    row.set_extras(has_backlog=True)
    for seq, event in enumerate(unread, row.held_first):
        fresh = replace(event, fits=None, accepted_at=None)
        _put(tx, row, seq, fresh, END_OF_TIME, event.accepted_at or event.time)


def _make_room(row: TokenRow, count: int) -> int:
    """At the front. Gives the place that follows it."""
    if row.has_held:
        row.held_first -= count
    else:
        row.held_end += count
    return row.held_first + count


def release_id(tx: Tx, run: RunRow, event: HookReceived) -> None:
    if resume := tx.get(ResumeRow, (event.token, event.resume_id)):
        resume.run_id = resume.hook_id = None
    claim = tx.get(RunResumeRow, (run.id, event.resume_id))
    if claim is not None and claim.token == event.token:
        tx.delete(RunResumeRow, (run.id, event.resume_id))


def _put(
    tx: Tx, row: TokenRow, seq: int, event: HookReceived, expires_at: int, accepted_at: int = 0
) -> None:
    data = encode(event)
    tx.add((row.token, seq), HeldRow(row.token, seq, accepted_at or tx.now, expires_at, data))
    row.held_bytes += tx.bulk.size_of(data)
    if event.post and event.post.starts and expires_at > tx.now and not row.extras().wants_a_run:
        row.set_extras(wants_a_run=True)


def deliver_to_new_hook(tx: Tx, row: TokenRow, run: RunRow) -> None:
    """Those that have come back once go one at first, or a hook for each would move them all."""
    upto = row.extras().returned_upto
    deliver(tx, row, run, 1 if upto is not None and row.held_first < upto else None)


def deliver(tx: Tx, row: TokenRow, run: RunRow, most: int | None = None) -> None:
    """To the live hook. If any stay, the last that goes says so."""
    live: list[tuple[HeldRow, AnyEvent]] = []
    while row.has_held and not live:
        end = row.held_end if most is None else min(row.held_end, row.held_first + most)
        found = tx.get_all(HeldRow, [(row.token, seq) for seq in range(row.held_first, end)])
        for each in found:
            if not expire(tx, row, each):
                _remove(tx, row, each)
                live.append((each, decode_message(each.event)))
        move_front(row, end, gaps=end - row.held_first - len(live))
        most = most and 8 * most
        if tx.will_run_again:
            break
    for each, event in live:
        if isinstance(event, HookReceived):  # or else it stalls the run
            event.has_more = row.has_held and each is live[-1][0]
            if event.hook_id != row.hook_id:
                _hand_to(tx, row, run, event)
        inbox.put(tx, run, event, each.accepted_at)


def _hand_to(tx: Tx, row: TokenRow, run: RunRow, event: HookReceived) -> None:
    event.hook_id = row.hook_id or ""
    if resume := tx.get(ResumeRow, (row.token, event.resume_id)):
        resume.run_id, resume.hook_id = run.id, event.hook_id
    key = (run.id, event.resume_id)
    if tx.get(RunResumeRow, key) is None:
        tx.add(key, RunResumeRow(*key, row.token))
    else:
        run.set_extras(shares_resume_ids=True)


def move_front(row: TokenRow, first: int, *, gaps: int) -> None:
    """Past that many empty places."""
    row.held_first = first
    if not row.has_held:
        row.held_bytes = 0
    if row.packed_extras is None:
        return
    if row.has_held:
        row.set_extras(gaps=max(0, row.extras().gaps - gaps))  # format 1 did not count its own
    else:
        row.set_extras(gaps=0, returned_upto=None, wants_a_run=False, has_backlog=False)


def expire(tx: Tx, row: TokenRow, held: HeldRow) -> bool:
    """Drops it if its time is up. One that cannot be read stays, as its id cannot be freed."""
    if held.expires_at > tx.now:
        return False
    if not isinstance(event := decode_message(held.event), HookReceived):
        held.expires_at = END_OF_TIME
        return False
    _remove(tx, row, held)
    row.set_extras(gaps=row.extras().gaps + 1)
    tx.delete(ResumeRow, (row.token, event.resume_id))  # so that the sender may send it again
    tx.warnings.append(("posted_payload_expired", {"token_hash": short_hash(row.token)}))
    return True


def _remove(tx: Tx, row: TokenRow, held: HeldRow) -> None:
    tx.delete(HeldRow, (row.token, held.seq))
    row.held_bytes -= tx.bulk.size_of(held.event)
