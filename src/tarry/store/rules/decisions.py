"""The store's decisions on a body's commands."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from msgspec import msgpack
from msgspec.structs import replace

from tarry.codec import failures
from tarry.errors import TarryError
from tarry.model import events
from tarry.model.commands import (
    CancelChildren,
    Command,
    CreateHook,
    DisposeHook,
    MakeCall,
    QueueCommand,
    Reply,
    SkipAsk,
    TakeMore,
)
from tarry.store.custody import Fence
from tarry.store.rows import ResumeRow, RunRow, TokenRow
from tarry.store.rules import claims, ending, held, inbox, queueing, returning
from tarry.store.rules.calls import Caller, CallRequest
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import Replied


def want_rows(rows: Loaded, fence: Fence, commands: Sequence[Command]) -> None:
    for command in commands:
        if type(command) is CreateHook:
            rows.expect_new(TokenRow, command.token)
        elif type(command) is DisposeHook or type(command) is TakeMore:
            rows.want(TokenRow, command.token)
        elif type(command) is MakeCall:
            cast(CallRequest[Any], command.call).needs(rows)
        elif type(command) is Reply or type(command) is SkipAsk:
            rows.want(ResumeRow, (command.token, command.resume_id))
        elif isinstance(command, QueueCommand):
            queueing.want_rows(rows, (fence.run_id, fence.log), command)


def answer_ask(tx: Tx, token: str, resume_id: str, value: bytes) -> None:
    resume = tx.get(ResumeRow, (token, resume_id))
    if resume is not None and resume.answer is None:
        resume.answer = value
        tx.notify(Replied(Replied.key_for(token, resume_id), value))


def skip_ask(tx: Tx, token: str, resume_id: str) -> None:
    """No encoded value is empty, so this tells the asker that its payload was skipped."""
    answer_ask(tx, token, resume_id, b"")


class Decisions:
    """Decides a flush's commands one by one, in the order that the body issued them."""

    def __init__(
        self, tx: Tx, run: RunRow, commands: Sequence[Command], *, is_failing: bool
    ) -> None:
        self._is_failing = is_failing  # a retry will want the payloads
        self.events: list[events.AnyEvent] = []
        self.took_from_inbox = False
        self._tx, self._run = tx, run
        self._conflicted: set[str] = set()
        # The inbox is searched once for all the hooks that are closing, and again if it has grown.
        self._disposing = {each.hook_id for each in commands if type(each) is DisposeHook}
        self._late: dict[str, list[events.HookReceived]] = defaultdict(list)
        self._searched_upto = run.mail_taken
        for command in commands:
            self._decide(command)

    def _decide(self, command: Command) -> None:
        if type(command) is CreateHook:
            self.events.append(claims.claim(self._tx, self._run, command))
            if type(self.events[-1]) is events.HookConflict:
                self._conflicted.add(command.hook_id)
        elif type(command) is DisposeHook:
            if command.hook_id not in self._conflicted:
                self._dispose(command)
        elif type(command) is TakeMore:
            self._deliver_held(command.token, command.hook_id, command.count)
        elif type(command) is Reply:
            self._reply(command)
        elif type(command) is SkipAsk:
            skip_ask(self._tx, command.token, command.resume_id)
        elif type(command) is MakeCall:
            self._call(command)
        elif type(command) is CancelChildren:
            ending.cancel_children(self._tx, self._run, command.reason)
        elif isinstance(command, QueueCommand):
            self.events += queueing.decide(self._tx, self._run, command)

    def _deliver_held(self, token: str, hook_id: str, most: int | None) -> None:
        row = self._tx.get(TokenRow, token)
        if row is not None and row.live and row.hook_id == hook_id:
            held.deliver(self._tx, row, self._run, most)

    def _dispose(self, dispose: DisposeHook) -> None:
        tx, run, token = self._tx, self._run, dispose.token
        if dispose.takes_the_rest:
            self._deliver_held(token, dispose.hook_id, None)
        claims.free(tx, token, dispose.hook_id)
        if self._searched_upto < run.mail_end:
            for event in inbox.take_payloads(
                tx, run, self._disposing.__contains__, first=self._searched_upto
            ):
                self._late[event.hook_id].append(event)
                self.took_from_inbox = True
            self._searched_upto = run.mail_end
        late = self._late.pop(dispose.hook_id, [])
        untaken, returned = dispose.untaken + len(late), []
        if dispose.open_asks is None:
            if (dispose.posts or late) and not self._is_failing:
                returned = returning.give_back(tx, run, [*dispose.posts, *late])
                untaken -= returning.count(returned)
        else:
            untaken = 0
            asks = dispose.open_asks + [event.resume_id for event in late if event.asks]
            for resume in tx.get_all(ResumeRow, [(token, resume_id) for resume_id in asks]):
                resume.outlives_hook = 1
        returning.note_freed(tx, run, token)
        disposed = events.HookDisposed(0, tx.now, dispose.hook_id, token, untaken)
        self.events += [*late, *returned, disposed]

    def _reply(self, reply: Reply) -> None:
        answer_ask(self._tx, reply.token, reply.resume_id, reply.value)
        self.events.append(
            events.HookReplied(
                0, self._tx.now, reply.hook_id, reply.token, reply.op, reply.resume_id, reply.value
            )
        )

    def _call(self, command: MakeCall) -> None:
        tx, call = self._tx, cast(CallRequest[Any], command.call)
        answer, failure = None, None
        try:
            answer = call.apply(tx, Caller(self._run, command.op))
        except TarryError as refusal:
            failure = replace(failures.capture(refusal.with_traceback(None)), traceback="")
        packed = msgpack.encode(answer)
        self.events.append(
            events.CallMade(
                0, tx.now, command.op, call.logged_as, command.arguments, packed, failure
            )
        )
