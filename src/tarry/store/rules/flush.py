"""A run's flush: its facts, the store's decisions on its commands, and perhaps its ending."""

from collections import defaultdict
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from tarry.codec import failures
from tarry.codec.wire import pack
from tarry.errors import TarryError
from tarry.model import commands, events
from tarry.store import channels
from tarry.store.requests import Closing, Flush, Flushed, Stale
from tarry.store.rows import ResumeRow, RunRow, TokenRow
from tarry.store.rules import claims, inbox, log, runs, sending
from tarry.store.tx.snapshot import Tx

_CALLS: dict[type, Callable[[Tx, Any, RunRow], Any]] = {
    commands.Start: runs.start,
    commands.Send: sending.send,
    commands.Cancel: runs.cancel,
    commands.SetAttributes: runs.set_attributes,
    commands.Inspect: runs.inspect,
}


def fenced(tx: Tx, run_id: str, epoch: int) -> RunRow | None:
    """The run, unless it has changed hands since the writer took it."""
    run = tx.get(RunRow, run_id)
    return run if run is not None and run.epoch == epoch else None


def flush(tx: Tx, flush: Flush) -> Flushed | Stale:
    run = fenced(tx, flush.run_id, flush.epoch)
    if run is None:
        return Stale()
    closing = flush.closing
    if run.packed_extras is not None:
        extras = run.extras()
        if closing is not None and extras.cancel is not None and not closing.saw_cancel:
            return Stale(extras.cancel)
        if extras.refused_by and flush.facts:
            run.set_extras(refused_by=[])
    if flush.mail_taken != run.mail_taken:
        inbox.drop_logged(tx, run, flush.mail_taken, flush.mail_taken_bytes)
    if flush.applied is not None:
        run.status, run.applied = "running", flush.applied
        run.buffered, run.buffered_bytes = flush.buffered, flush.buffered_bytes
    if flush.patches is not None:
        run.set_extras(patches=flush.patches)
    for fact in flush.facts:
        if type(fact) is events.HookReceived and fact.asks and fact.skipped:
            _answer(tx, fact.token, fact.resume_id, b"")  # no encoded value is empty
    decided = _Decisions(tx, run).make(flush.commands) if flush.commands else []
    decided += flush.starts
    if closing is None:
        log.append(tx, run, flush.facts + decided)
        run.alert = int(run.mail_taken < run.mail_end)
    elif isinstance(closing.ending, events.RunContinued):
        _continue(tx, run, closing, closing.ending, flush.facts + decided)
    else:
        runs.end(tx, run, closing.ending, flush.facts + decided, closing.hooks)
    return Flushed(decided, inbox.front(tx, run, wanted=flush.wants_mail))


def _answer(tx: Tx, token: str, resume_id: str, value: bytes) -> None:
    resume = tx.get(ResumeRow, (token, resume_id))
    if resume is not None and resume.answer is None:
        resume.answer = value
        tx.ring(channels.answer(token, resume_id), "", value)


class _Decisions:
    """Decides a flush's commands one by one, in the order that the body issued them."""

    def __init__(self, tx: Tx, run: RunRow) -> None:
        self.tx, self.run = tx, run
        self.events: list[events.AnyEvent] = []
        self._conflicted: set[str] = set()
        self._late: dict[str, list[events.HookReceived]] = defaultdict(list)
        self._disposing: set[str] = set()
        self._scanned_upto = run.mail_taken

    def make(self, issued: list[commands.Command]) -> list[events.AnyEvent]:
        self._disposing = {c.hook_id for c in issued if type(c) is commands.DisposeHook}
        for command in issued:
            match command:
                case commands.CreateHook():
                    self.events.append(claims.claim(self.tx, self.run, command))
                    if type(self.events[-1]) is events.HookConflict:
                        self._conflicted.add(command.hook_id)
                case commands.DisposeHook() if command.hook_id not in self._conflicted:
                    self._dispose(command)
                case commands.Reply():
                    self._reply(command)
                case commands.MakeCall():
                    self._call(command)
                case commands.CancelChildren():
                    runs.cancel_children(self.tx, self.run, command.reason)
        return self.events

    def _dispose(self, dispose: commands.DisposeHook) -> None:
        tx, token = self.tx, dispose.token
        claims.free(tx, token, dispose.hook_id)
        if self._scanned_upto < self.run.mail_end:
            self._scanned_upto = self.run.mail_end
            for event in inbox.take_payloads(tx, self.run, self._disposing.__contains__):
                self._late[event.hook_id].append(event)
        late = self._late.pop(dispose.hook_id, [])
        untaken = dispose.untaken + len(late)
        if dispose.open_asks is not None:
            untaken = 0
            asks = dispose.open_asks + [event.resume_id for event in late if event.asks]
            for resume in tx.get_all(ResumeRow, [(token, resume_id) for resume_id in asks]):
                resume.outlives_hook = 1
        self.events += [*late, events.HookDisposed(0, tx.now, dispose.hook_id, token, untaken)]

    def _reply(self, reply: commands.Reply) -> None:
        tx = self.tx
        _answer(tx, reply.token, reply.resume_id, reply.value)
        self.events.append(
            events.HookReplied(
                0, tx.now, reply.hook_id, reply.token, reply.op, reply.resume_id, reply.value
            )
        )

    def _call(self, command: commands.MakeCall) -> None:
        call, answer, failure = command.call, None, None
        try:
            if isinstance(call, commands.AwaitRun):
                runs.await_run(self.tx, call, self.run, command.op)
            else:
                answer = _CALLS[type(call)](self.tx, call, self.run)
        except TarryError as refusal:
            failure = replace(failures.capture(refusal), traceback="")
        self.events.append(
            events.CallMade(
                0, self.tx.now, command.op, call.logged_as, command.arguments, pack(answer), failure
            )
        )


def _continue(
    tx: Tx,
    run: RunRow,
    closing: Closing,
    ending: events.RunContinued,
    before: list[events.AnyEvent],
) -> None:
    """Ends one log and begins the next. The carried hooks' claims and inbox are not touched."""
    carried: list[events.AnyEvent] = []
    kept = set()
    for token, hook_id in closing.hooks or ():
        row = tx.get(TokenRow, token)
        if hook_id in closing.carry and row is not None and row.hook_id == hook_id:
            kept.add(hook_id)
            carried.append(events.HookCarried(0, tx.now, hook_id, token))
            carried += [replace(event, fits=None) for event in closing.carry[hook_id]]
        else:
            claims.free(tx, token, hook_id, retain=True)
    late = inbox.take_payloads(tx, run, lambda hook_id: hook_id not in kept)
    untaken = run.buffered - (len(carried) - len(kept)) + len(late)
    log.append(tx, run, [*before, *late, replace(ending, time=tx.now, untaken=untaken)])
    log.begin_another(run)
    assert closing.created is not None
    created = replace(closing.created, time=tx.now, arguments=ending.arguments, log=run.log)
    created.seed = blake2b(created.seed, digest_size=16).digest()
    log.append(tx, run, [created])
    log.append(tx, run, carried, copied=True)
    run.alert = 1
    if run.packed_extras is not None:
        run.set_extras(patches=[], hangs=0)
