"""Accepting a payload: resume, deliver, post and ask are all this one rule."""

from msgspec.structs import replace

from tarry.codec import fitting
from tarry.codec.wire import pack
from tarry.errors import HookNotFoundError, HookResumeConflictError
from tarry.model import limits
from tarry.model.commands import HookInfo, Send
from tarry.model.events import HookReceived, decode_received
from tarry.store.requests import ExpireHeld, SaveShape
from tarry.store.rows import (
    HeldRow,
    PastHookRow,
    ResumeRow,
    RunResumeRow,
    RunRow,
    ShapeRow,
    TokenRow,
)
from tarry.store.rules import claims, inbox, runs
from tarry.store.tx.snapshot import Tx


def may_be_known(send: Send) -> bool:
    return send.repeated or not send.id_is_new


def send(tx: Tx, send: Send, sender: RunRow | None = None) -> HookInfo | None:
    row = tx.get(TokenRow, send.token)
    earlier = tx.get(ResumeRow, (send.token, send.resume_id)) if may_be_known(send) else None
    if earlier is not None:
        hook = _hook_that_got(tx, earlier, row) if earlier.run_id else None
        if earlier.run_id and hook is None:
            earlier = None
        elif earlier.digest != send.digest:
            raise HookResumeConflictError(send.resume_id)
        elif hook is not None:
            return hook
    if row is not None and row.live and send.hook_id in (None, row.hook_id):
        return _accept(tx, row, send)
    if send.keep is None or (row is not None and row.is_retained(tx.now)):
        was_claimed = send.hook_id or (row is not None and row.hook_id)
        refusal = HookNotFoundError(send.token, "ended" if was_claimed else "unknown")
        if send.wait is not None:
            refusal.waits_until = send.wait.deadline(tx.now)
        raise refusal
    row = row or TokenRow(send.token)
    if earlier is None:
        limits.check_untaken(row.held_end - row.held_first + 1, row.held_bytes + len(send.payload))
    owner = row.reserved_for or _start_owner(tx, row, send, sender)
    # Also for a repeat: if another writer has made the row since, this is what reveals the race.
    tx.add(send.token, row)
    if earlier is None:
        resume = ResumeRow(send.token, send.resume_id, send.digest)
        hold(tx, row, _event(tx, send, ""), send.keep.deadline(tx.now))
        tx.add((send.token, send.resume_id), resume)
    return None if owner is None else HookInfo(send.token, "", owner, 0, None)


def _hook_that_got(tx: Tx, resume: ResumeRow, row: TokenRow | None) -> HookInfo | None:
    """None if the token was first claimed after `row` was looked for: no row, so no lock."""
    if row is not None and row.hook_id == resume.hook_id:
        return row.info()
    past = tx.get(PastHookRow, (resume.token, resume.hook_id))
    if past is None:
        return None
    return HookInfo(past.token, past.hook_id, past.run_id, past.created_at, past.metadata)


def _accept(tx: Tx, row: TokenRow, send: Send) -> HookInfo:
    (run,) = tx.get_all(RunRow, [row.run_id])
    hook, run_key = row.info(), (run.id, send.resume_id)
    if may_be_known(send) and tx.get(RunResumeRow, run_key):
        raise HookResumeConflictError(send.resume_id, "another token of the same run")
    if row.shape != send.shape and (shape := tx.get(ShapeRow, row.shape)):
        fitting.check_stored(send.payload, shape.json_schema)
    waiting = run.mail_end - run.mail_taken + 1
    waiting_bytes = run.mail_bytes + len(send.payload)
    limits.check_untaken(waiting + run.buffered, waiting_bytes + run.buffered_bytes)
    limits.check_log_length(run.length + waiting)
    resume = ResumeRow(send.token, send.resume_id, send.digest, run.id, hook.hook_id)
    tx.add((send.token, send.resume_id), resume)
    tx.add(run_key, RunResumeRow(run.id, send.resume_id, send.token))
    inbox.put(tx, run, _event(tx, send, hook.hook_id))
    return hook


def _event(tx: Tx, send: Send, hook_id: str) -> HookReceived:
    made_at = min(send.made_at, tx.now)
    return HookReceived(
        0, made_at, hook_id, send.token, send.resume_id, send.payload, send.asks, None, send.trace
    )


def _start_owner(tx: Tx, row: TokenRow, send: Send, sender: RunRow | None) -> str | None:
    if send.start is None:
        return None
    start = replace(send.start, repeated=True) if send.repeated else send.start
    (run,) = tx.get_all(RunRow, [runs.start(tx, start, sender)])
    if run.ended_at is not None:  # its key, or an earlier attempt, led to a run that is over
        return None
    row.reserved_for = run.id
    run.set_extras(reserved=[*run.extras().reserved, row.token])
    return run.id


def hold(tx: Tx, row: TokenRow, event: HookReceived, expires_at: int) -> None:
    data = pack(event)
    tx.add((row.token, row.held_end), HeldRow(row.token, row.held_end, tx.now, expires_at, data))
    row.held_end += 1
    row.held_bytes += len(data)


def expire_held(tx: Tx, request: ExpireHeld) -> None:
    row = tx.get(TokenRow, request.token)
    if row is None:
        return
    gone = set()
    for held in tx.get_all(HeldRow, [(row.token, seq) for seq in request.seqs]):
        if held.expires_at <= tx.now:
            claims.expire(tx, row, held, decode_received(held.event))
            gone.add(held.seq)
    while row.held_first in gone:
        row.held_first += 1
    if row.held_bytes == 0:
        row.held_first = row.held_end
        if row.hook_id is None and row.reserved_for is None:
            tx.delete(TokenRow, row.token)


def save_shape(tx: Tx, request: SaveShape) -> None:
    if tx.get(ShapeRow, request.id) is None:
        tx.add(request.id, ShapeRow(request.id, request.json_schema))
