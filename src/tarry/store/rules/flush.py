"""A run's flush: its facts, the store's decisions on its commands, and perhaps its ending."""

from collections.abc import Collection, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from tarry.model import events
from tarry.model.choices import Choices
from tarry.model.clock import END_OF_TIME, SECOND
from tarry.model.commands import Closing, Command, CreateHook, DisposeHook, MakeCall, TakeMore
from tarry.model.events import AnyEvent
from tarry.model.holds import Build
from tarry.model.inbox import InboxPage, Message
from tarry.store.custody import Fence, Stale
from tarry.store.envelope import Sealer
from tarry.store.rows import MailRow, RunRow, StateRow, TokenRow
from tarry.store.rules import claims, continuing, decisions, ending, inbox, log, returning
from tarry.store.rules.sending import Send
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx

_LATE = SECOND // 20


class Flushed(Struct, gc=False):
    fence: Fence  # for the next write
    events: list[AnyEvent]  # what the store decided, then the flush's `starts`
    are_whole: bool  # if not, their values were too much to carry: read them from the log
    inbox: InboxPage | None  # None if the flush did not ask, and what the actor has still stands


class Flush(Request[Flushed | Stale], kw_only=True):
    """All that a run has to write, as one. The log gets `facts`, then decisions, then `starts`."""

    fence: Fence
    facts: Sequence[AnyEvent] = ()  # which the body has already seen
    commands: Sequence[Command] = ()
    starts: list[AnyEvent] = field(
        default_factory=list
    )  # of timers and attempts, and those given up
    timers_set_at: int | None = None
    fixed_timers: Collection[int] = ()
    closing: Closing | None = None
    # The messages that have left the inbox for `facts`, and where the inbox then begins.
    taken: Sequence[Message] = ()
    taken_upto: int
    wants_inbox: bool = True
    # The body's state. With `applied` None no body ran, and what the last one reported holds.
    applied: int | None = None
    deadline: int | None = None
    buffered: int = 0
    buffered_bytes: int = 0
    unread_posts: dict[str, int] | None = None
    choices: Choices | None = None
    state: bytes | None = None  # if it has changed
    is_frozen: bool | None = None  # once it has seen a cancel
    build: Build | None = None  # that ran the body
    size: int = 0  # of its values
    sealer: Sealer | None = None  # with its large values, if their pieces were stored ahead

    def tokens(self) -> dict[str, bool]:
        """Each token that the body creates, disposes or sends to, and whether it claims it."""
        tokens: dict[str, bool] = {}
        for command in self.commands:
            if type(command) is CreateHook:
                tokens[command.token] = True
            elif type(command) is DisposeHook or type(command) is TakeMore:
                tokens.setdefault(command.token, False)
            elif type(command) is MakeCall and isinstance(command.call, Send):
                tokens.setdefault(command.call.token, False)
        for token, _ in self.closing.disposed if self.closing else ():
            tokens.setdefault(token, False)
        return tokens

    def subjects(self) -> tuple[str, ...]:
        freed = self.closing.hooks or () if self.closing else ()
        return self.fence.run_id, *self.tokens(), *(token for token, _ in freed)

    def needs(self, rows: Loaded) -> None:
        if self.commands:
            decisions.want_rows(rows, self.fence, self.commands)
        if self.closing is not None:
            for token, _ in self.closing.hooks or ():
                rows.want(TokenRow, token)
        if run := rows.peek(RunRow, self.fence.run_id):
            if self.taken:
                for message in inbox.in_doubt(run, self.taken):
                    rows.want(MailRow, (run.id, message.seq))
            if self.wants_inbox and self.taken_upto < run.mail_end:
                inbox.want_page(rows, run, self.taken_upto)
            if self.closing is not None:
                ending.want_others(rows, run)

    def apply(self, tx: Tx) -> Flushed | Stale:
        run = tx.get(RunRow, self.fence.run_id)
        if run is None or not self.fence.holds_for(run):
            return Stale(went_back=self.fence.is_ahead_of(run))
        if run.status == "paused":
            return Stale()
        if self.taken and not inbox.still_has(tx, run, self.taken):
            return Stale(went_back=True)
        if self.closing and not self.closing.saw_cancel and inbox.has_cancel(run):
            return Stale(cancel=run.extras().cancel)
        if self.sealer is not None:
            tx.bulk.sealer.update(self.sealer)
        self._note_progress(tx, run)
        decided, wants_inbox = self.starts, self.wants_inbox
        if self.timers_set_at is not None and tx.now > self.timers_set_at + _LATE:
            decided = [self._set_again(each, tx.now) for each in decided]
        if self.commands:
            is_failing = self.closing is not None and type(self.closing.ending) is events.RunFailed
            made = decisions.Decisions(tx, run, self.commands, is_failing=is_failing)
            decided, wants_inbox = made.events + decided, wants_inbox or made.took_from_inbox
        logged = [*self.facts, *decided]
        if self.build is not None:
            _note_build(run, self.build, has_advanced=bool(logged or self.closing))
        if self.closing is not None:
            _close(tx, run, self.closing, logged)
            return Flushed(Fence.of(run), decided, False, None)
        are_whole = log.append(tx, run, logged)
        run.alert = int(run.mail_taken < run.mail_end)
        page = None
        if wants_inbox or inbox.has_cancel(run):
            page = inbox.front(tx, run, fence_moved=bool(logged))
        return Flushed(Fence.of(run), decided, are_whole, page)

    def _set_again(self, event: AnyEvent, now: int) -> AnyEvent:
        """A flush that was held up on its way must not log a timer that is already due."""
        if type(event) is not events.WaitCreated or event.op in self.fixed_timers:
            return event
        deadline = min(event.deadline + now - event.time, END_OF_TIME)
        return replace(event, time=now, deadline=deadline)

    def _note_progress(self, tx: Tx, run: RunRow) -> None:
        if self.taken_upto != run.mail_taken:
            inbox.remove_taken(tx, run, self.taken, self.taken_upto)
        if self.applied is not None:
            run.status, run.applied, run.deadline = "running", self.applied, self.deadline
            run.buffered, run.buffered_bytes = self.buffered, self.buffered_bytes
            if self.unread_posts or (run.packed_extras is not None and run.extras().unread_posts):
                run.set_extras(unread_posts=self.unread_posts or {})
        if self.is_frozen is not None:
            run.set_extras(is_frozen=self.is_frozen)
        if self.choices is not None:
            run.set_extras(patches=self.choices.patches, pins=self.choices.pins)
        if self.state is not None:
            _store_state(tx, run, self.state)
        for fact in self.facts if self.taken else ():
            if type(fact) is events.HookReceived and fact.asks and fact.skipped:
                decisions.skip_ask(tx, fact.token, fact.resume_id)


def _store_state(tx: Tx, run: RunRow, value: bytes) -> None:
    if run.extras().has_state:
        tx.delete_known(StateRow(run.id, b""))  # so that the old value need not be read
    else:
        run.set_extras(has_state=True)
    tx.add(run.id, StateRow(run.id, value))


def _note_build(run: RunRow, build: Build, *, has_advanced: bool) -> None:
    if has_advanced:
        if run.last_build is None and not run.has_begun:
            run.first_build = build.name
        run.last_build, run.python = build.name, build.python
    # Otherwise what stalled the run may still be ahead, in its inbox.
    if run.packed_extras is not None and (has_advanced or run.mail_taken == run.mail_end):
        run.forget_stall()


def _close(tx: Tx, run: RunRow, closing: Closing, logged: list[AnyEvent]) -> None:
    for token, hook_id in closing.disposed:
        claims.free(tx, token, hook_id)
        returning.note_freed(tx, run, token)
    if isinstance(closing.ending, events.RunContinued):
        continuing.go_on(tx, run, closing, closing.ending, logged)
    else:
        ending.end(
            tx,
            run,
            closing.ending,
            after=logged,
            hooks=closing.hooks,
            posts=closing.posts,
            took_from=closing.took_from,
        )
