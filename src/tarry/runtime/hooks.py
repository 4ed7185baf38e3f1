"""A body's hooks, and what their events do."""

import base64
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from tarry.codec.payloads import PayloadCodec
from tarry.errors import TarryError
from tarry.model import events
from tarry.model.commands import CreateHook
from tarry.model.durations import Span
from tarry.runtime.choosing import Chooser
from tarry.runtime.divergence import Mismatch
from tarry.runtime.hook import OVER, TRANSITIONS, HookRecord, OpenReply, Tally
from tarry.runtime.journal import Journal

TokenMaker = Callable[[str], str]  # from a hook's id


def generate_token(secret: bytes, hook_id: str) -> str:
    digest = blake2b(hook_id.encode(), key=secret, digest_size=24).digest()
    return "t" + base64.urlsafe_b64encode(digest).decode()  # never reads as a command's option


class Hooks:
    __slots__ = ("_carried", "_choices", "_journal", "_make_token", "conflicts", "live", "tally")

    def __init__(self, journal: Journal, choices: Chooser, make_token: TokenMaker) -> None:
        self._choices = choices
        self._journal = journal
        self._make_token = make_token
        self.tally = Tally()
        self.live: dict[str, HookRecord] = {}  # by id, until the log has a conflict or a disposal
        self._carried: dict[str, HookRecord] = {}  # by token, until the body waits on it
        self.conflicts: list[events.HookConflict] = []

    def take_conflicts(self) -> list[events.HookConflict]:
        conflicts, self.conflicts = self.conflicts, []
        return conflicts

    def clear(self) -> None:
        self.live.clear()

    # From the body.

    def create(
        self,
        token: str | None,
        codec: PayloadCodec,
        *,
        metadata: bytes | None,
        shape: str,
        retain: Span | None,
        webhook: bytes | None,
    ) -> HookRecord:
        journal = self._journal
        op = journal.next_op()
        hook = self._carried.pop(token, None) if token else None
        if hook is None:
            hook_id = f"{journal.run_id}.{journal.log_number}.{op}"
            hook = HookRecord(journal, self.tally, hook_id, token or self._make_token(hook_id))
        hook.bind(codec, is_generated=token is None)
        self.live[hook.hook_id] = hook
        journal.open(op, hook)
        journal.owe(op, CreateHook(op, hook.hook_id, hook.token, metadata, shape, retain, webhook))
        for event in hook.unpack_carried() if hook.buffer else ():
            self._deliver(hook, event, is_new=False)
        return hook

    # From the log.

    def on_claimed(self, event: events.HookCreated | events.HookConflict) -> None:
        journal = self._journal
        hook = journal.expect(event.op, HookRecord)
        if hook.token != event.token:
            raise Mismatch(str(hook), hook.site)
        journal.close(event.op)
        if type(event) is events.HookConflict and not journal.replaying:
            self.conflicts.append(event)
        self.move_on(event)

    def on_carried(self, event: events.HookCarried) -> None:
        hook = HookRecord(self._journal, self.tally, event.hook_id, event.token)
        self.live[event.hook_id] = self._carried[event.token] = hook
        self.move_on(event)

    def on_received(self, event: events.HookReceived) -> None:
        self._deliver(self.move_on(event), event, is_new=self._journal.is_new)

    def on_replied(self, event: events.HookReplied) -> None:
        reply = self._journal.expect(event.op, OpenReply)
        if reply.resume_id != event.resume_id:
            raise Mismatch(str(reply), reply.site)
        self._journal.close(event.op)

    def move_on(self, event: events.HookLifeEvent) -> HookRecord:
        """Takes the event's hook one step through the table."""
        hook = self.live.get(event.hook_id)
        recorded = TRANSITIONS.get((hook.recorded, type(event))) if hook else None
        if hook is None or recorded is None:
            raise Mismatch("has no such live hook, and")
        if recorded is not hook.recorded:
            hook.move_to(recorded, getattr(event, "conflicting_run_id", None))
            if recorded in OVER:
                del self.live[hook.hook_id]
        return hook

    def _deliver(self, hook: HookRecord, event: events.HookReceived, *, is_new: bool) -> None:
        """A new event also gets the verdict on whether its payload fits, which replay obeys."""
        if event.fits is False:
            return
        payload: Any = None
        if hook.codec is not None and not self._journal.finished:
            try:
                payload = self._payload_of(event, hook.codec, is_new)
            except TarryError as error:
                if event.fits:
                    raise Mismatch("rejects it", hook.site, error) from None
                if is_new:
                    event.fits = False
                else:
                    self._journal.warn("payload_skipped", hook_id=hook.hook_id)
                return
            if is_new:
                event.fits = True
        hook.deliver(event, payload)

    def _payload_of(self, event: events.HookReceived, codec: PayloadCodec, is_new: bool) -> Any:
        if self._journal.format == 1:
            return codec.read(event.payload, by_alias=False)
        if event.fits or event.taken is not None:
            return codec.admit_again(event.payload, event.taken)
        payload, taken = codec.admit(event.payload)
        if not is_new and taken is not None and codec.has_varying_default:
            # The event is in the log already, with no room for what a factory has made.
            kept = self._choices.once(f"payload {event.hook_id} {event.resume_id}", taken.hex())
            payload = codec.read(taken := bytes.fromhex(kept))
        event.taken = taken
        return payload
