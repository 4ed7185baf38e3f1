"""The rows that a request is likely to need, so that a batch loads in bulk and locks in order.

This is only a guess. A rule that needs more gets it, at the cost of running the batch again.
"""

from collections.abc import Callable
from typing import Any

from tarry.model import commands
from tarry.store import requests, rows
from tarry.store.rows import RunRow, TokenRow, WorkerRow
from tarry.store.rules import inbox, log, sending
from tarry.store.tx.snapshot import Loaded


def prefetch(loaded: Loaded, request: commands.Request[Any]) -> bool:
    """Notes what is wanted next. True once everything is there."""
    misses = loaded.misses
    _GUESSES.get(type(request), _named_run)(loaded, request)
    return loaded.misses == misses


def _named_run(loaded: Loaded, request: Any) -> None:
    if run_id := getattr(request, "run_id", None):
        loaded.want(RunRow, run_id)


def _start(loaded: Loaded, start: commands.Start) -> None:
    if start.owner is not None:
        loaded.want(WorkerRow, start.owner)
    if start.key is not None:
        loaded.want(rows.StartKeyRow, (start.key, start.namespace))


def _send(loaded: Loaded, send: commands.Send) -> None:
    if send.start is not None:
        _start(loaded, send.start)
    token = loaded.peek(TokenRow, send.token)
    if token is not None and token.live:
        loaded.want(RunRow, token.run_id)
    if sending.may_be_known(send):
        loaded.want(rows.ResumeRow, (send.token, send.resume_id))
        if token is not None and token.live:
            loaded.want(rows.RunResumeRow, (token.run_id, send.resume_id))


def _flush(loaded: Loaded, flush: requests.Flush) -> None:
    for command in flush.commands:
        if type(command) is commands.MakeCall:
            prefetch(loaded, command.call)
        elif type(command) is commands.Reply:
            loaded.want(rows.ResumeRow, (command.token, command.resume_id))
        elif not isinstance(command, commands.MakeCall | commands.CancelChildren):
            loaded.want(TokenRow, command.token)
    if flush.closing is not None:
        for token, _ in flush.closing.hooks or ():
            loaded.want(TokenRow, token)
    if run := loaded.peek(RunRow, flush.run_id):
        if flush.wants_mail and flush.mail_taken < run.mail_end:
            _mail(loaded, run, flush.mail_taken)
        if flush.closing is not None and run.packed_extras and run.extras().watched:
            for _, waiter, _ in loaded.want_found(rows.WatcherRow, "run_id", run.id) or ():
                loaded.want(RunRow, waiter)


def _mail(loaded: Loaded, run: RunRow, first: int) -> None:
    for seq in inbox.page(run, first):
        loaded.want(rows.MailRow, (run.id, seq))


def _to_be_taken(loaded: Loaded, run_id: str) -> None:
    if run := loaded.peek(RunRow, run_id):
        _mail(loaded, run, run.mail_taken)
        if log.is_short(run):
            loaded.want_found(rows.LogRow, "run_id", run.id)


def _take(loaded: Loaded, take: requests.Take) -> None:
    loaded.want(WorkerRow, take.worker)
    for run_id in loaded.want_found(RunRow, "due", (take.workflows, take.limit)) or ():
        _to_be_taken(loaded, run_id)


def _prune(loaded: Loaded, prune: requests.Prune) -> None:
    for run_id in prune.run_ids:
        loaded.want_found(TokenRow, "run_id", run_id)
        loaded.want_found(rows.RunResumeRow, "run_id", run_id)
        loaded.want(RunRow, run_id)


def _permits(loaded: Loaded, request: requests.SetPermits) -> None:
    loaded.want(WorkerRow, request.worker)
    loaded.want(rows.LimitRow, request.step)


def _stream(loaded: Loaded, write: requests.WriteStream) -> None:
    loaded.want(RunRow, write.run_id)
    loaded.want(RunRow, write.writer[0])
    loaded.want(rows.StreamRow, (write.run_id, write.name))


_GUESSES: dict[type, Callable[[Loaded, Any], object]] = {
    commands.Start: _start,
    commands.Send: _send,
    requests.Flush: _flush,
    requests.Take: _take,
    requests.Retake: lambda loaded, retake: _to_be_taken(loaded, retake.run_id),
    requests.Renew: lambda loaded, renew: loaded.want(WorkerRow, renew.worker.id),
    requests.Reap: lambda loaded, reap: loaded.want(WorkerRow, reap.worker),
    requests.SetPermits: _permits,
    requests.WriteStream: _stream,
    requests.Prune: _prune,
}
