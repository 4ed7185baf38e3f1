"""Token actors. Each puts its token's creates, disposes and receives in one order.

Creates and disposes come inside a run's flush, and receives as sends. An actor hands them to the
store's queue one behind another without waiting for answers, so that they share commits. Those that
go this way make a round. When a send has to be repeated, because it came before its hook or because
the store failed, a new round begins with it.
"""

import asyncio
from collections import deque
from functools import partial
from typing import Any

from tarry.errors import HookNotFoundError
from tarry.model.commands import HookInfo
from tarry.store.failures import RefusedError
from tarry.store.lanes import Callback
from tarry.store.rules.flush import Flush
from tarry.store.rules.sending import OvertakingError, Round, Send
from tarry.store.store import Store, pause_after
from tarry.store.tx.request import Request
from tarry.store.waking.notices import EVERYONE, Closed, TokenChanged


class TokenActors:
    """A process's only way to the store for a request that names a token."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.by_token: dict[str, TokenActor] = {}
        self._to_advance: deque[TokenActor] = deque()
        store.switchboard.listen(Closed, EVERYONE, self._on_closed)

    def send(self, send: Send) -> "asyncio.Future[HookInfo | None]":
        """Repeats the send for as long as its `wait` says, if the token has no hook."""
        entry = _EnrolledSend(send, self.store)
        self._actor_for(send.token).enrol_send(entry)
        return entry.answered

    def flush(self, flush: Flush, callback: Callback) -> None:
        """Submits the flush, as one write, once it is next in the mailbox of each of its tokens."""
        tokens = flush.tokens() if flush.commands or flush.closing else {}
        if flush.closing is not None:
            # A run's end is no operation on the tokens that it frees, but must not pass one.
            for token, _ in flush.closing.hooks or ():
                if token in self.by_token:
                    tokens.setdefault(token, False)
        self.write(flush, tokens, callback)

    def write(self, request: Request[Any], tokens: dict[str, bool], callback: Callback) -> None:
        """The same for any request. With each token goes whether the request claims it."""
        if not tokens:
            return self.store.submit(request, callback)
        entry, is_next = _EnrolledFlush(request, callback), True
        for token, claims in tokens.items():
            actor = self._actor_for(token)
            entry.actors[actor] = claims
            is_next &= actor.enrol_flush(entry)
        if is_next:
            self.submit(entry)

    def _actor_for(self, token: str) -> "TokenActor":
        actor = self.by_token.get(token)
        if actor is None:
            actor = self.by_token[token] = TokenActor(self, token)
        return actor

    def submit(self, entry: "_EnrolledFlush") -> None:
        self.store.submit(entry.flush, partial(self._answered, entry))
        # One flush may let the next go, in a chain too long for recursion.
        is_nested = bool(self._to_advance)
        for actor in entry.actors:
            if actor.submitted(entry):
                self._to_advance.append(actor)
        while self._to_advance and not is_nested:
            self._to_advance[0].advance()
            self._to_advance.popleft()

    def _answered(self, entry: "_EnrolledFlush", answer: Any) -> None:
        for actor in entry.actors:
            actor.remove(entry)
        entry.callback(answer)

    def _on_closed(self, notice: Closed) -> None:
        for actor in [*self.by_token.values()]:
            actor.repeat_now()  # and so be told that the store is closed


class _EnrolledFlush:
    """A run's flush or an outbox's batch: one entry in the mailbox of each of its tokens."""

    __slots__ = ("actors", "callback", "flush", "next_in")

    def __init__(self, flush: Request[Any], callback: Callback) -> None:
        self.flush = flush
        self.callback = callback
        self.actors: dict[TokenActor, bool] = {}  # and whether it claims that actor's token
        self.next_in: set[TokenActor] = set()  # the mailboxes that have nothing to go before it


class _EnrolledSend:
    """A payload from a caller in this process."""

    __slots__ = ("answered", "failures", "give_up_at", "send", "tried_since")

    def __init__(self, send: Send, store: Store) -> None:
        self.send = send
        self.answered: asyncio.Future[Any] = store.loop.create_future()
        self.give_up_at = 0.0
        if send.wait is not None:
            self.give_up_at = store.loop.time() + send.wait.seconds(store.clock.now())
        self.failures = 0
        self.tried_since = 0.0


_Entry = _EnrolledFlush | _EnrolledSend


class TokenActor:
    """One token's mailbox. An entry stays until it is answered, and the actor until none is left.

    Entries take effect in the order that they were enrolled. A send that waits for a hook keeps
    its place among the sends to that hook, but does not hold up what needs no hook or may make one:
    a flush, a post, or a resume that fails for want of a hook.
    """

    __slots__ = (
        *("_all", "_is_backing_off", "_mailbox", "_must_repeat", "_sends_in_store", "_store"),
        *("_timer", "_timer_at", "_token", "_token_key", "_round", "_unsent"),
    )

    def __init__(self, actors: TokenActors, token: str) -> None:
        self._all = actors
        self._store = actors.store
        self._token = token
        self._mailbox: dict[_Entry, bool] = {}  # and whether each is in the store
        self._unsent: deque[_Entry] = deque()  # the rest of this round
        self._round = Round()
        self._sends_in_store = 0
        self._must_repeat = False  # begin another round, once those in the store are answered
        self._is_backing_off = False
        self._token_key: str | None = None  # set while it listens for the token to be claimed
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    def __contains__(self, request: object) -> bool:
        return any(
            request is (each.flush if isinstance(each, _EnrolledFlush) else each.send)
            for each in self._mailbox
        )

    def enrol_flush(self, entry: _EnrolledFlush) -> bool:
        """Returns whether it is next here."""
        if is_next := not (self._unsent or self._must_repeat):
            entry.next_in.add(self)
        self._mailbox[entry] = False
        self._unsent.append(entry)
        return is_next

    def enrol_send(self, entry: _EnrolledSend) -> None:
        self._mailbox[entry] = False
        if entry.give_up_at:
            if self._token_key is None:
                self._token_key = TokenChanged.key_for(self._token)
                self._store.switchboard.listen_here(TokenChanged, self._token_key, self._on_claim)
            # Unless it may be a repeat, it would only be told the same as the one before it.
            if self._round.is_lost and entry.send.id_is_new:
                return self._look_again_within(entry.give_up_at - self._store.loop.time())
        self._unsent.append(entry)
        self.advance()

    def advance(self) -> None:
        """Submits all that may go now."""
        if self._is_backing_off or (self._must_repeat and self._sends_in_store):
            return
        if self._must_repeat:
            self._begin_round()
        while self._unsent:
            entry = self._unsent[0]
            if isinstance(entry, _EnrolledFlush):
                entry.next_in.add(self)
                if len(entry.next_in) == len(entry.actors):
                    self._all.submit(entry)
                return
            self._submit(entry)

    def _begin_round(self) -> None:
        self._must_repeat, self._round = False, Round()
        self._unsent.clear()
        for entry, is_in_store in self._mailbox.items():
            if not is_in_store:
                self._unsent.append(entry)
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def submitted(self, entry: _EnrolledFlush) -> bool:
        """Returns whether there may now be more to submit."""
        self._unsent.popleft()
        self._mailbox[entry] = True
        if entry.actors[self] and self._token_key is not None:
            self._must_repeat = True  # so that an early send follows the claim into its commit
        return self._must_repeat or bool(self._unsent)

    def _submit(self, entry: _EnrolledSend) -> None:
        self._unsent.popleft()
        if entry.answered.done():  # its caller has left
            return self.remove(entry)
        if not entry.failures:
            entry.tried_since = self._store.loop.time()
        entry.send.round = self._round
        self._mailbox[entry] = True
        self._sends_in_store += 1
        self._store.submit(entry.send, partial(self._answered, entry))

    def _answered(self, entry: _EnrolledSend, answer: Any) -> None:
        self._sends_in_store -= 1
        self._mailbox[entry] = False
        if entry.answered.done():
            self.remove(entry)
        elif not isinstance(answer, Exception):
            entry.answered.set_result(answer)
            self.remove(entry)
        elif not self._will_repeat(entry, answer):
            entry.answered.set_exception(answer)
            self.remove(entry)
        if self._mailbox and (self._must_repeat or self._unsent):
            self.advance()

    def _will_repeat(self, entry: _EnrolledSend, error: Exception) -> bool:
        if isinstance(error, OvertakingError):
            self._hold_for_repeat()
        elif isinstance(error, HookNotFoundError):
            if (left := entry.give_up_at - self._store.loop.time()) <= 0:
                return False
            entry.failures, self._round.is_lost = 0, True
            self._store.switchboard.reach((TokenChanged, self._token_key or ""))
            self._look_again_within(left)
        else:
            # A refusal fails no other request, so what came after it is already on its way.
            is_overtaken = isinstance(error, RefusedError) and self._sends_in_store
            if is_overtaken or not self._store.may_repeat(error, entry.tried_since):
                return False
            entry.send.repeated = self._is_backing_off = True
            entry.failures += 1
            self._hold_for_repeat()
            self._repeat_in(pause_after(entry.failures))
        return True

    def remove(self, entry: _Entry) -> None:
        del self._mailbox[entry]
        if not self._mailbox:
            del self._all.by_token[self._token]
            if self._timer is not None:
                self._timer.cancel()
            if self._token_key is not None:
                self._store.switchboard.unlisten(TokenChanged, self._token_key, self._on_claim)
                self._store.switchboard.stop_polling(self._on_claim)

    def _hold_for_repeat(self) -> None:
        self._must_repeat = True
        if self._unsent and isinstance(first := self._unsent[0], _EnrolledFlush):
            first.next_in.discard(self)

    def _on_claim(self, notice: TokenChanged | None = None) -> None:
        self._hold_for_repeat()
        self.advance()

    def repeat_now(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_backing_off = None, False
        self._hold_for_repeat()
        self.advance()

    def _look_again_within(self, seconds: float) -> None:
        """For a hook that has come with no notice, or to give up."""
        switchboard = self._store.switchboard
        if seconds < switchboard.poll_seconds:
            self._repeat_in(seconds)
        else:
            switchboard.poll_soon(self._on_claim)

    def _repeat_in(self, seconds: float) -> None:
        loop = self._store.loop
        if self._timer is not None:
            if self._timer_at <= loop.time() + seconds:
                return
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self.repeat_now)
        self._timer_at = loop.time() + seconds
