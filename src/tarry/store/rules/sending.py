"""Accepting a payload: resume, deliver, post and ask are all this one rule."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from msgspec import msgpack
from msgspec.structs import replace

from tarry.errors import HookNotFoundError, HookResumeConflictError, TarryError
from tarry.model import limits
from tarry.model.clock import END_OF_TIME
from tarry.model.commands import HookInfo, RunTemplate
from tarry.model.durations import Span
from tarry.model.events import (
    AnyEvent,
    HookReceived,
    Post,
    decode_event,
    decode_events,
)
from tarry.store.rows import (
    HeldRow,
    LogRow,
    MailRow,
    PastHookRow,
    ResumeRow,
    RunResumeRow,
    RunRow,
    ShapeRow,
    TokenRow,
)
from tarry.store.rules import claims, held, inbox, pieces
from tarry.store.rules.calls import Caller, CallRequest, existing
from tarry.store.rules.starting import Start
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Round:
    """Shared by the sends that a token's actor has submitted one behind another.

    Once one of them has come too early and will be repeated, the round is lost: a hook that appears
    meanwhile must accept none of the others, or they would overtake it.
    """

    is_lost = False


class OvertakingError(TarryError):
    """Only the token's actor sees this. It repeats the send behind the earlier one."""


def _packed_names(claim: ResumeRow) -> bytes:
    """In a packed event, the two stand side by side."""
    return msgpack.encode(claim.token) + msgpack.encode(claim.resume_id)


def _is_for(event: AnyEvent, claim: ResumeRow) -> TypeGuard[HookReceived]:
    names = claim.token, claim.resume_id
    return type(event) is HookReceived and (event.token, event.resume_id) == names


class Found(NamedTuple):
    run_id: str | None  # None while the payload is held
    log: int = 0
    event: HookReceived | None = None  # once its run has logged it


class FindPayload(Request[Found | None]):
    """It changes nothing."""

    searches = True

    token: str
    resume_id: str

    def apply(self, tx: Tx) -> Found | None:
        if (claim := tx.get(ResumeRow, (self.token, self.resume_id))) is None:
            return None
        rows = tx.holding(LogRow, claim.run_id, _packed_names(claim)) if claim.run_id else []
        found = [
            Found(claim.run_id, row.log, event)
            for row in rows
            for event in decode_events(row.events)
            if _is_for(event, claim)
        ]
        return max(found, key=lambda each: each.log, default=Found(claim.run_id))


class Send(CallRequest[HookInfo | None]):
    """A payload for a token. The answer names the hook or run that has it, if any does yet."""

    logged_as = "resume_sent"
    answer_type = HookInfo | None

    token: str
    resume_id: str
    payload: bytes
    digest: bytes
    made_at: int
    shape: str  # of the sender's class
    # The sender's own check of the payload against the JSON Schema of a hook of another shape.
    check_fits: Callable[[bytes, str], None]
    is_same: Callable[[bytes, bytes], bool]  # of two payloads whose digests differ
    id_is_new: bool = False
    hook_id: str | None = None  # binds the payload to that hook alone
    asks: bool = False
    keep: Span | None = None  # how long to hold it for a hook that is not there yet
    start: Start | None = None  # a run to reserve the token for, if it has no owner
    wait: Span | None = None  # how long its sender will repeat it for want of a hook
    round: Round | None = None
    trace: str | None = None

    @property
    def size(self) -> int:
        return len(self.payload)

    def subjects(self) -> tuple[str, ...]:
        return (self.token,)

    def join_trace(self, trace: str | None) -> None:
        self.trace = self.trace or trace
        if self.start is not None:
            self.start.run.trace = trace

    def needs(self, rows: Loaded) -> None:
        if self.start is not None:
            self.start.needs(rows)
        token = rows.peek(TokenRow, self.token)
        if token is not None and token.live:
            rows.want(RunRow, token.run_id)
        if self.repeated or not self.id_is_new:
            rows.expect_new(ResumeRow, (self.token, self.resume_id))
            if token is not None and token.live:
                rows.expect_new(RunResumeRow, (token.run_id, self.resume_id))

    def apply(self, tx: Tx, caller: Caller | None = None) -> HookInfo | None:
        row = tx.get(TokenRow, self.token)
        is_new = self.id_is_new and not self.repeated
        earlier = None if is_new else tx.get(ResumeRow, (self.token, self.resume_id))
        if earlier is not None:
            hook = _hook_that_got(tx, earlier, row) if earlier.run_id else None
            if earlier.run_id and hook is None:
                earlier = None
            elif earlier.digest != self.digest and not self._repeats(tx, earlier):
                raise HookResumeConflictError(self.resume_id)
            elif hook is not None:
                return hook
        if row is not None and row.live and self.hook_id in (None, row.hook_id):
            # Those come first.
            if row.held_first < row.held_end and (earlier or not row.extras().has_backlog):
                if self.keep is not None:
                    return self._hold(tx, row, self.keep, caller, is_held=earlier is not None)
                held.deliver(tx, row, existing(tx, row.run_id or ""))
                if earlier is not None and earlier.run_id is not None:
                    return row.info()
            return self._deliver(tx, row, is_new=is_new)
        if self.keep is None or (row is not None and row.is_retained(tx.now)):
            raise self._no_hook(tx, row)
        row = row or TokenRow(self.token)
        return self._hold(tx, row, self.keep, caller, is_held=earlier is not None)

    def _repeats(self, tx: Tx, earlier: ResumeRow) -> bool:
        """Whether the stored payload is this one, from before its class gained a field."""
        names = _packed_names(earlier)
        found: list[AnyEvent]
        found = [decode_event(row.event) for row in tx.holding(HeldRow, self.token, names)]
        if earlier.run_id is not None:
            found += [decode_event(row.event) for row in tx.holding(MailRow, earlier.run_id, names)]
            for row in tx.holding(LogRow, earlier.run_id, names):
                found += decode_events(row.events)
        return any(
            self.is_same(pieces.opened(tx, earlier.run_id or "", event).payload, self.payload)
            for event in found
            if _is_for(event, earlier)
        )

    def _deliver(self, tx: Tx, row: TokenRow, *, is_new: bool) -> HookInfo:
        if self.round is not None and (self.round.is_lost or self.round in tx.lost_rounds):
            raise OvertakingError
        hook = row.info()
        run, run_key = existing(tx, hook.run_id), (hook.run_id, self.resume_id)
        if not is_new and tx.get(RunResumeRow, run_key):
            raise HookResumeConflictError(self.resume_id, "another token of the same run")
        self._check_shape(tx, row)
        waiting = run.mail_end - run.mail_taken + 1
        waiting_bytes = run.mail_bytes + len(self.payload)
        limits.check_log_length(run.length + waiting)
        if has_backlog := row.held_first < row.held_end:
            waiting, waiting_bytes = waiting + row.held_count, waiting_bytes + row.held_bytes
        limits.check_untaken(waiting + run.buffered, waiting_bytes + run.buffered_bytes)
        resume = ResumeRow(self.token, self.resume_id, self.digest, run.id, hook.hook_id)
        tx.add((self.token, self.resume_id), resume)
        tx.add(run_key, RunResumeRow(run.id, self.resume_id, self.token))
        if has_backlog:
            held.add(tx, row, self._event(tx, row, hook.hook_id), END_OF_TIME)
        else:
            inbox.put(tx, run, self._event(tx, row, hook.hook_id))
        return hook

    def _check_shape(self, tx: Tx, row: TokenRow) -> None:
        if row.shape != self.shape and (shape := tx.get(ShapeRow, row.shape)):
            self.check_fits(self.payload, shape.json_schema)

    def _no_hook(self, tx: Tx, row: TokenRow | None) -> HookNotFoundError:
        was_claimed = self.hook_id or (row is not None and row.hook_id)
        refusal = HookNotFoundError(self.token, "ended" if was_claimed else "unknown")
        if self.wait is not None:
            refusal.waits_until = self.wait.deadline(tx.now)
            tx.lost_rounds.add(self.round)
        return refusal

    def _hold(
        self, tx: Tx, row: TokenRow, keep: Span, caller: Caller | None, *, is_held: bool
    ) -> HookInfo | None:
        if not is_held:
            limits.check_untaken(row.held_count + 1, row.held_bytes + len(self.payload))
            if row.live:
                self._check_shape(tx, row)
        owner = claims.holder(tx, row) or self._start_owner(tx, row, caller)
        # Also for a repeat: if another writer has made the row since, this reveals the race.
        tx.add(self.token, row)
        if not is_held:
            held.add(tx, row, self._event(tx, row, ""), keep.deadline(tx.now))
            tx.add((self.token, self.resume_id), ResumeRow(self.token, self.resume_id, self.digest))
        return None if owner is None else HookInfo(self.token, "", owner, 0, None)

    def _start_owner(self, tx: Tx, row: TokenRow, caller: Caller | None) -> str | None:
        if self.start is None:
            return None
        start = replace(self.start, repeated=True) if self.repeated else self.start
        run = existing(tx, start.apply(tx, caller))
        if run.ended_at is not None:  # its key, or an earlier attempt, led to a run that is over
            return None
        claims.reserve([row], run)
        return run.id

    def _event(self, tx: Tx, row: TokenRow, hook_id: str) -> HookReceived:
        if self.start is not None:  # in case the payload goes back
            row.set_extras(start=RunTemplate.of(self.start.run), start_for=claims.holder(tx, row))
        made_at = min(self.made_at, tx.now)
        return HookReceived(
            0,
            made_at,
            hook_id,
            self.token,
            self.resume_id,
            self.payload,
            asks=self.asks,
            trace=self.trace,
            post=self.keep and Post(self.keep.deadline(tx.now), self.start is not None),
        )


def _hook_that_got(tx: Tx, resume: ResumeRow, row: TokenRow | None) -> HookInfo | None:
    """The hook that accepted an earlier send of the same id.

    None if another writer made the token's row after this transaction looked for it. There was
    then no row to lock, and adding one will reveal the race.
    """
    if row is not None and row.hook_id == resume.hook_id:
        return row.info()
    past = tx.get(PastHookRow, (resume.token, resume.hook_id))
    if past is None:
        return None
    return HookInfo(past.token, past.hook_id, past.run_id, past.created_at, past.metadata)


class ExpireHeld(Request[None]):
    """Drops those of these posted payloads whose time is up."""

    token: str
    seqs: list[int]

    def needs(self, rows: Loaded) -> None:
        rows.want(TokenRow, self.token)
        for seq in self.seqs:
            rows.want(HeldRow, (self.token, seq))

    def apply(self, tx: Tx) -> None:
        row = tx.get(TokenRow, self.token)
        if row is None:
            return
        gone = set()
        for each in tx.get_all(HeldRow, [(row.token, seq) for seq in self.seqs]):
            if held.expire(tx, row, each):
                gone.add(each.seq)
        first = row.held_first if row.held_bytes else row.held_end
        while first in gone:
            first += 1
        held.move_front(row, first, gaps=first - row.held_first)
        if not row.has_held and row.hook_id is None and row.reserved_for is None:
            tx.delete(TokenRow, row.token)


class SaveShape(Request[None]):
    """Stores a payload class's schema, for senders that do not have the class."""

    id: str
    json_schema: str

    def needs(self, rows: Loaded) -> None:
        rows.want(ShapeRow, self.id)

    def apply(self, tx: Tx) -> None:
        if tx.get(ShapeRow, self.id) is None:
            tx.add(self.id, ShapeRow(self.id, self.json_schema))
