"""A body's hooks, and what their events do."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from tarry.codec.converting import problems_in
from tarry.codec.payloads import PayloadCodec
from tarry.errors import TarryError
from tarry.model import events
from tarry.model.commands import CreateHook, SkipAsk
from tarry.model.durations import Span
from tarry.runtime.choosing import Chooser
from tarry.runtime.divergence import Mismatch
from tarry.runtime.hook import CREATED, DISPOSED, OVER, TRANSITIONS, HookRecord, OpenReply, Tally
from tarry.runtime.journal import Journal
from tarry.runtime.misfits import Misfit
from tarry.runtime.strays import REFUSED, Strays

TokenMaker = Callable[[str], str]  # from a hook's id


class Hooks:
    __slots__ = (
        *("_carried", "_choices", "_journal", "_make_token", "_rewinds"),
        *("conflicts", "live", "misfits", "tally"),
    )

    def __init__(
        self,
        journal: Journal,
        choices: Chooser,
        make_token: TokenMaker,
        rewinds: Sequence[events.Rewound],
    ) -> None:
        self._rewinds = rewinds and [replace(each, tokens=each.tokens[::-1]) for each in rewinds]
        self._choices = choices
        self._journal = journal
        self._make_token = make_token
        self.tally = Tally()
        self.live: dict[str, HookRecord] = {}  # by id, until the log has a conflict or a disposal
        self._carried: dict[str, HookRecord] = {}  # by token, until the body waits on it
        self.conflicts: list[events.HookConflict] = []
        self.misfits: list[Misfit] = []  # whose skipping the log does not record

    def take_conflicts(self) -> list[events.HookConflict]:
        conflicts, self.conflicts = self.conflicts, []
        return conflicts

    def take_misfits(self) -> list[Misfit]:
        misfits, self.misfits = self.misfits, []
        return misfits

    def clear(self) -> None:
        self.live.clear()
        self.tally.strays = None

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
            log, given = self._after_rewind(op, token) if self._rewinds else (0, token)
            hook_id = f"{journal.run_id}.{max(log, journal.log_number)}.{op}"
            hook = HookRecord(journal, self.tally, hook_id, given or self._make_token(hook_id))
        hook.bind(codec, shape, is_generated=token is None)
        if self.tally.strays is not None:
            self.tally.strays.expect(hook)
        self.live[hook.hook_id] = hook
        journal.open(op, hook)
        journal.owe(op, CreateHook(op, hook.hook_id, hook.token, metadata, shape, retain, webhook))
        for event in hook.unpack_carried() if hook.buffer else ():
            self._deliver(hook, event, is_new=False)
        return hook

    def _after_rewind(self, op: int, token: str | None) -> tuple[int, str | None]:
        """The log for a hook's id, and its token. Whoever was given an undone one can use it."""
        for rewound in reversed(self._rewinds):
            if rewound.first_op <= op:
                return rewound.log, token or (rewound.tokens.pop() if rewound.tokens else None)
        return 0, token

    # From the log.

    def on_claimed(self, event: events.HookCreated | events.HookConflict) -> None:
        journal = self._journal
        hook = journal.expect(event.op, HookRecord)
        if hook.token != event.token:
            raise Mismatch(hook.does, hook.site)
        journal.close(event.op)
        if type(event) is events.HookConflict and not journal.replaying:
            self.conflicts.append(event)
        self.move_on(event)

    def on_carried(self, event: events.HookCarried) -> None:
        hook = HookRecord(self._journal, self.tally, event.hook_id, event.token)
        self.live[event.hook_id] = self._carried[event.token] = hook
        hook.note_more(event.has_more)
        self.move_on(event)

    def on_received(self, event: events.HookReceived) -> None:
        if event.hook_id:
            self._deliver(hook := self.move_on(event), event, is_new=self._journal.is_new)
            if event.has_more or hook.has_more:
                hook.note_more(event.has_more)
        elif not event.is_gone:
            self._expect_strays()
            self.tally.add_stray(event)

    def on_returned(self, event: events.HookReturned) -> None:
        if (hook := self.live.get(event.hook_id)) is not None:
            hook.withdraw({*event.resume_ids})

    def on_rewound(self, event: events.RunRewound) -> None:
        for hook_id in filter(self.live.__contains__, event.reopened):
            self._expect_strays()
            self.live[hook_id].is_repeated = True

    def _expect_strays(self) -> None:
        if self.tally.strays is None:
            self.tally.strays = Strays(self._read_stray)
            for hook in self.live.values():
                self.tally.strays.expect(hook)

    def _read_stray(self, hook: HookRecord, event: events.HookReceived) -> Any:
        assert hook.codec is not None
        try:
            return self._payload_of(replace(event), hook.codec, is_new=False)
        except TarryError as error:
            self._note_misfit(hook, event, error)
            self._journal.warn("payload_skipped", hook_id=hook.hook_id)
            return REFUSED

    def _note_misfit(self, hook: HookRecord, event: events.HookReceived, error: TarryError) -> None:
        if hook.recorded in (CREATED, DISPOSED):  # otherwise today's class is the one registered
            refusal = error.with_traceback(None)
            self.misfits.append(Misfit(event, hook.hook_id, hook.shape, hook.site, refusal))

    def on_replied(self, event: events.HookReplied) -> None:
        reply = self._journal.expect(event.op, OpenReply)
        if reply.resume_id != event.resume_id:
            raise Mismatch(reply.does, reply.site)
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
        if event.fits is False or (event.post is not None and event.post.is_gone):
            return
        payload: Any = None
        if hook.codec is not None and not self._journal.finished:
            try:
                payload = self._payload_of(event, hook.codec, is_new)
            except TarryError as error:
                if event.fits:
                    raise Mismatch("rejects it", hook.site, error) from None
                self._note_misfit(hook, event, error)
                if is_new:
                    event.fits, event.problems = False, problems_in(error)
                else:
                    self._skip_late(hook, event)
                return
            if is_new:
                event.fits = True
        hook.deliver(event, payload)

    def _skip_late(self, hook: HookRecord, event: events.HookReceived) -> None:
        self._journal.warn("payload_skipped", hook_id=hook.hook_id)
        if event.asks:
            skip = SkipAsk(event.token, event.resume_id)
            self._journal.owe(f"skip {event.token} {event.resume_id}", skip)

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
