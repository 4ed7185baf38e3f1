"""What workers and operators ask of the store. What bodies may ask too is in `tarry.commands`."""

from msgspec import Struct

from tarry.model.commands import Command, Request, Start
from tarry.model.durations import Rate
from tarry.model.events import (
    AnyEvent,
    CancelRequested,
    Ending,
    HookReceived,
    RunContinued,
    RunCreated,
    StepCompleted,
    StepStarted,
)
from tarry.store.rows import RunRow, WorkerRow


class Message(Struct, gc=False):
    seq: int
    accepted_at: int
    size: int
    event: AnyEvent


class Inbox(Struct):
    """The front of a run's inbox."""

    messages: list[Message] | None  # None if the flush did not ask
    next_seq: int
    complete_at: int | None  # if that is all of it: when that was so
    has_cancel: bool = False


class Taken(Struct):
    """A run that a worker now owns."""

    run: RunRow
    inbox: Inbox
    events: list[AnyEvent] | None  # the whole log, if it is short


class Flushed(Struct):
    events: list[AnyEvent]  # what the store decided, then the flush's `starts`
    inbox: Inbox


class Stale(Struct):
    """Nothing was written: the run changed hands, or has a cancel that its ending overlooks."""

    cancel: CancelRequested | None = None


class Closing(Struct):
    ending: Ending | RunContinued
    saw_cancel: bool
    hooks: list[tuple[str, str]] | None  # token and id of those that may be live, if known
    # For continue_as_new: how the old log began, and the unread payloads of each hook to carry.
    created: RunCreated | None = None
    carry: dict[str, list[HookReceived]] = {}


class Flush(Request[Flushed | Stale]):
    """All that a run has to write, as one. The log gets `facts`, then decisions, then `starts`."""

    run_id: str
    epoch: int
    facts: list[AnyEvent]
    commands: list[Command]
    starts: list[AnyEvent]
    mail_taken: int
    mail_taken_bytes: int = 0
    applied: int | None = None  # None: no body ran, so what the last one reported still holds
    buffered: int = 0
    buffered_bytes: int = 0
    patches: list[str] | None = None
    closing: Closing | None = None
    wants_mail: bool = True  # False while the actor has the front of the inbox in hand

    @property
    def size(self) -> int:
        size = self.mail_taken_bytes
        for fact in self.facts:
            size += len(fact.result) if type(fact) is StepCompleted else 0
        for start in self.starts:
            size += len(start.arguments or b"") if type(start) is StepStarted else 0
        return size


class Release(Request[None]):
    run_id: str
    epoch: int
    wake_at: int | None
    applied: int | None = None


class Take(Request[list[Taken]]):
    """Takes runs that are due and have no owner."""

    worker: str
    workflows: tuple[str, ...]
    limit: int


class Retake(Request[Taken | None]):
    """Reads afresh a run that the worker owns, and fences off its own earlier writes."""

    worker: str
    run_id: str


class HandOver(Request[bool]):
    """Passes a run that diverges here to a worker that has not yet tried it, if there is one."""

    worker: str
    run_id: str
    epoch: int
    candidates: list[str]


class RecordHang(Request[None]):
    run_id: str


class Renew(Request[bool]):
    """Joins, or extends the lease. False if the worker had been given up for dead."""

    worker: WorkerRow
    lease: int
    joining: bool


class Reap(Request[None]):
    """Frees all that a worker holds, if its lease has lapsed or it is known to be gone."""

    worker: str
    gone: bool


class SaveShape(Request[None]):
    id: str
    json_schema: str


class Grant(Struct):
    permits: int
    retry_at: int | None


class SetPermits(Request[Grant]):
    """States how many of a limited step's permits a worker uses, and asks for more."""

    worker: str
    step: str
    concurrency: int | None
    rate: Rate | None
    using: int
    wanted: int


class Tick(Request[None]):
    schedule: str
    tick: int
    start: Start


class ExpireHeld(Request[None]):
    token: str
    seqs: list[int]


class WriteStream(Request[None]):
    run_id: str
    name: str
    write_id: str
    values: list[bytes]
    close: bool
    writer: tuple[str, str]  # the step's run, and its worker

    @property
    def size(self) -> int:
        return sum(map(len, self.values))


class Retry(Request[None]):
    run_id: str
    force: bool
    failed_log: int


class Prune(Request[int]):
    """Deletes those of these finished runs that nothing needs, and counts them."""

    run_ids: list[str]
    ended_before: int
    dry_run: bool = False
