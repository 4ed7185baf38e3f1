"""Token actors: one for each token that this process is sending to, gone when its mailbox is empty.

Whatever touches a token goes through here into the store's one ordered queue. A create or a
dispose goes straight on, inside its run's flush. A payload stays in the mailbox, in order, until
the store has accepted or refused it; one that is early waits there, and follows the create that it
is waiting for into the same commit.
"""

import asyncio
from functools import partial
from typing import Any

from tarry.errors import HookNotFoundError
from tarry.model.commands import CreateHook, HookInfo, Send
from tarry.store import channels
from tarry.store.requests import Flush
from tarry.store.store import Callback, Store, pause_after


class Tokens:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.actors: dict[str, TokenActor] = {}

    def receive(self, send: Send, wait_seconds: float = 0) -> asyncio.Future[HookInfo | None]:
        actor = self.actors.get(send.token)
        if actor is None:
            actor = self.actors[send.token] = TokenActor(self, send.token)
        return actor.receive(send, wait_seconds)

    def create_and_dispose(self, flush: Flush, callback: Callback) -> None:
        self.store.submit(flush, callback)
        for command in flush.commands:
            if type(command) is CreateHook and command.token in self.actors:
                self.actors[command.token].forward()


class _Letter:
    __slots__ = ("answered", "claims_seen", "failing_since", "failures", "give_up_at", "send")

    def __init__(self, send: Send, answered: asyncio.Future[Any], give_up_at: float) -> None:
        self.send = send
        self.answered = answered
        self.give_up_at = give_up_at
        self.claims_seen = 0
        self.failures = 0
        self.failing_since = 0.0


class TokenActor:
    def __init__(self, tokens: Tokens, token: str) -> None:
        self._tokens = tokens
        self._store = tokens.store
        self._token = token
        self._mailbox: dict[_Letter, None] = {}  # waiting for a hook, or for the store to recover
        self._in_store = 0
        self._channel: str | None = None
        self._claims_seen = 0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    def receive(self, send: Send, wait_seconds: float) -> asyncio.Future[Any]:
        loop = self._store.loop
        letter = _Letter(
            send, loop.create_future(), loop.time() + wait_seconds if wait_seconds else 0
        )
        if wait_seconds and self._channel is None:
            self._channel = channels.token(self._token)
            self._store.switchboard.listen(self._channel, self._claimed)
        queues_behind = bool(wait_seconds and self._mailbox)
        self._mailbox[letter] = None
        if queues_behind:
            self._look_again_in(wait_seconds)
        else:
            self.forward()
        return letter.answered

    def forward(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        letters, self._mailbox = self._mailbox, {}
        for letter in letters:
            if not letter.answered.done():
                letter.claims_seen = self._claims_seen
                if not letter.failures:
                    letter.failing_since = self._store.loop.time()
                self._in_store += 1
                self._store.submit(letter.send, partial(self._answered, letter))
        self._retire_if_empty()

    def _claimed(self, detail: str, value: object) -> None:
        self._claims_seen += 1
        if not self._in_store:
            self.forward()

    def _answered(self, letter: _Letter, answer: Any) -> None:
        self._in_store -= 1
        if letter.answered.done():
            pass
        elif not isinstance(answer, Exception):
            letter.answered.set_result(answer)
        elif (pause := self._pause_before_repeat(letter, answer)) is None:
            letter.answered.set_exception(answer)
        else:
            self._mailbox[letter] = None
            self._look_again_in(pause)
        if not self._in_store and self._mailbox and letter.claims_seen != self._claims_seen:
            self.forward()
        else:
            self._retire_if_empty()

    def _pause_before_repeat(self, letter: _Letter, error: Exception) -> float | None:
        if isinstance(error, HookNotFoundError):
            letter.failures = 0
            left = letter.give_up_at - self._store.loop.time()
            return left if left > 0 else None
        if not self._store.may_repeat(error, letter.failing_since):
            return None
        letter.send.repeated = True
        letter.failures += 1
        return pause_after(letter.failures)

    def _look_again_in(self, seconds: float) -> None:
        loop = self._store.loop
        seconds = min(seconds, self._store.switchboard.poll_seconds)
        if self._timer is not None:
            if self._timer_at <= loop.time() + seconds:
                return
            self._timer.cancel()
        self._timer, self._timer_at = loop.call_later(seconds, self.forward), loop.time() + seconds

    def _retire_if_empty(self) -> None:
        if (
            not self._mailbox
            and not self._in_store
            and self._tokens.actors.get(self._token) is self
        ):
            del self._tokens.actors[self._token]
            if self._channel is not None:
                self._store.switchboard.unlisten(self._channel, self._claimed)
