"""The events of a run's log. Their tags and the order of their fields are the stored format."""

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, Literal, cast

from msgspec import DecodeError, Struct, msgpack

from tarry.errors import ErrorCode
from tarry.model.clock import to_datetime
from tarry.model.deaths import CutOffs
from tarry.model.failure import Failure

RunStatus = Literal["pending", "running", "stalled", "paused", "completed", "failed", "cancelled"]
CallName = Literal[
    "child_started", "run_awaited", "run_inspected", "cancel_sent", "resume_sent", "attributes_set"
]

# Of the carried message, and of what a starter writes for a worker to read.
PROTOCOL_VERSION = 1
# Of the store's tables, and of the rules by which a log's events replay.
FORMAT = 2


class Event(Struct, array_like=True, gc=False):
    seq: int  # the place in the log, from 0; the store sets it
    time: int

    if not TYPE_CHECKING:  # each kind declares its own, so that comparing it narrows an event

        @property
        def type(self) -> str:
            return self.__struct_config__.tag

    @property
    def at(self) -> datetime:
        return to_datetime(self.time)


class Rewound(Struct, array_like=True, gc=False):
    """How hooks are named from an operation on. A body needs that before it meets `run_rewound`."""

    first_op: int
    log: int  # for their ids
    tokens: list[str]  # generated for the hooks that were undone, and given out again in order


class RunCreated(Event, tag="run_created"):
    type: ClassVar[Literal["run_created"]]
    workflow: str
    arguments: bytes
    seed: bytes
    version: int = PROTOCOL_VERSION
    log: int = 0  # which of the run's logs began here; part of the ids of its operations
    deadline: int | None = None
    attributes: dict[str, str] = {}
    trace: str | None = None
    format: int = 1  # whose rules the log's events follow, until a `format_changed`
    rewinds: tuple[Rewound, ...] = ()
    scheduled_for: int | None = None
    handles_failure: bool = False


class FormatChanged(Event, tag="format_changed"):
    """An older release wrote the events before this one, and they replay by its rules."""

    type: ClassVar[Literal["format_changed"]]
    format: int


class RunStarted(Event, tag="run_started"):
    type: ClassVar[Literal["run_started"]]


class RunRetried(Event, tag="run_retried"):
    type: ClassVar[Literal["run_retried"]]
    log: int
    steps: list[int]  # those that had failed, and get their attempts anew
    first_op: int = 0  # steps from this one on are not those of the old log


class RunRewound(Event, tag="run_rewound"):
    type: ClassVar[Literal["run_rewound"]]
    log: int
    to: int  # the first event of the log before that was undone
    reopened: list[str] = []  # ids of the hooks whose disposal was


class CancelRequested(Event, tag="cancel_requested"):
    type: ClassVar[Literal["cancel_requested"]]
    reason: str | None


class RunEnded(Event):
    untaken: int  # payloads that were accepted and that the body never took


class RunCompleted(RunEnded, tag="run_completed"):
    type: ClassVar[Literal["run_completed"]]
    result: bytes


class RunFailed(RunEnded, tag="run_failed"):
    type: ClassVar[Literal["run_failed"]]
    failure: Failure
    code: ErrorCode = "USER_ERROR"
    # Where the failure began, for retry(): the first event and the first operation that follow
    # from it. None keeps the whole log.
    cut: tuple[int, int] | None = None


class RunCancelled(RunEnded, tag="run_cancelled"):
    type: ClassVar[Literal["run_cancelled"]]
    reason: str | None
    terminated: bool = False
    failure: Failure | None = None  # what its clean-up raised


class RunContinued(RunEnded, tag="run_continued"):
    type: ClassVar[Literal["run_continued"]]
    arguments: bytes


class OperationEvent(Event):
    op: int  # operations are numbered in the order that the body issues them


class StepQueued(OperationEvent, tag="step_queued"):
    """It waits in the store. Its start and its outcome will come by way of the inbox."""

    type: ClassVar[Literal["step_queued"]]
    name: str
    queue: str
    limit: str | None
    arguments: bytes | None  # if no earlier event has them
    needs_body: bool = False


class StepUnqueued(OperationEvent, tag="step_unqueued"):
    """It has left the queue with no outcome. If it had started, it was cut off."""

    type: ClassVar[Literal["step_unqueued"]]
    name: str
    needs_body: bool = False  # another build's worker could not make the call
    cut_offs: CutOffs | None = None


class StepStarted(OperationEvent, tag="step_started"):
    type: ClassVar[Literal["step_started"]]
    name: str
    attempt: int
    arguments: bytes | None  # if no earlier event has them


class StepRetrying(OperationEvent, tag="step_retrying"):
    type: ClassVar[Literal["step_retrying"]]
    name: str
    failure: Failure | None  # None after a clean shutdown, which costs no attempt
    retry_at: int
    cut_offs: CutOffs | None = None  # if its worker died, which costs no retry
    needs_body: bool = False  # it was taken from the queue by a worker that could not call it


class StepCompleted(OperationEvent, tag="step_completed"):
    type: ClassVar[Literal["step_completed"]]
    name: str
    result: bytes


class StepFailed(OperationEvent, tag="step_failed"):
    type: ClassVar[Literal["step_failed"]]
    name: str
    failure: Failure
    reraised: bool = False  # the body got the step's own exception


class StepAbandoned(OperationEvent, tag="step_abandoned"):
    """The body has cancelled its wait. An attempt that is running may finish, and none follows."""

    type: ClassVar[Literal["step_abandoned"]]
    name: str


class WaitCreated(OperationEvent, tag="wait_created"):
    type: ClassVar[Literal["wait_created"]]
    deadline: int


class WaitCompleted(OperationEvent, tag="wait_completed"):
    type: ClassVar[Literal["wait_completed"]]


class WaitCancelled(OperationEvent, tag="wait_cancelled"):
    type: ClassVar[Literal["wait_cancelled"]]


class CallMade(OperationEvent, tag="call_made"):
    """A call from the body that the store carried out. Its type is the call's own name."""

    name: str
    arguments: bytes
    answer: bytes
    failure: Failure | None = None

    @property
    def type(self) -> CallName:
        return cast(CallName, self.name)


class AwaitedRunEnded(OperationEvent, tag="awaited_run_ended"):
    type: ClassVar[Literal["awaited_run_ended"]]
    run_id: str
    ending: RunCompleted | RunFailed | RunCancelled


class HookLifeEvent(Event):
    hook_id: str
    token: str


class HookCreated(HookLifeEvent, tag="hook_created"):
    type: ClassVar[Literal["hook_created"]]
    op: int


class HookConflict(HookLifeEvent, tag="hook_conflict"):
    type: ClassVar[Literal["hook_conflict"]]
    op: int
    conflicting_run_id: str


class HookCarried(HookLifeEvent, tag="hook_carried"):
    """A live hook that continue_as_new brought over from the log before."""

    type: ClassVar[Literal["hook_carried"]]
    has_more: bool = False


class Post(Struct, array_like=True, gc=False):
    """Of a payload that was posted, and so goes back to its token unless the body takes it."""

    expires_at: int
    starts: bool  # it was posted with start=
    is_gone: bool = False  # in a log's copy: it went back, so the body cannot have it


class HookReceived(HookLifeEvent, tag="hook_received"):
    """With no `hook_id`, a rewind has undone its hook, and the token's next ones may take it."""

    type: ClassVar[Literal["hook_received"]]
    resume_id: str
    payload: bytes
    asks: bool = False
    fits: bool | None = None  # False: skipped. None: logged where the hook's type was not at hand
    trace: str | None = None
    accepted_at: int | None = None  # of one that the store logged, for retry() to put back
    # What the hook's class made of the payload, if that is not just what was sent.
    taken: bytes | None = None
    post: Post | None = None
    has_more: bool = False  # the token keeps further ones, until the body asks for them
    problems: dict[str, str] | None = None  # for which it was skipped, by field

    @property
    def is_gone(self) -> bool:
        return self.post is not None and self.post.is_gone

    @property
    def skipped(self) -> bool:
        return self.fits is False


class HookReplied(HookLifeEvent, tag="hook_replied"):
    type: ClassVar[Literal["hook_replied"]]
    op: int
    resume_id: str
    value: bytes


class HookReturned(HookLifeEvent, tag="hook_returned"):
    """Posted payloads that the body never took have gone back to the front of the token."""

    type: ClassVar[Literal["hook_returned"]]
    resume_ids: list[str]


class HookDisposed(HookLifeEvent, tag="hook_disposed"):
    type: ClassVar[Literal["hook_disposed"]]
    untaken: int = 0


class Unreadable(Event, tag="unreadable"):
    """Stands for a message or a part of a log that cannot be decoded. It is never stored."""

    type: ClassVar[Literal["unreadable"]]


GivenUp = StepAbandoned | WaitCancelled  # for operators; replay does not depend on them
Ending = RunCompleted | RunFailed | RunCancelled
StepOutcome = StepRetrying | StepCompleted | StepFailed
StepNews = StepStarted | StepUnqueued | StepOutcome  # what an inbox may have of a queued step
AnyEvent = (
    RunCreated
    | FormatChanged
    | RunStarted
    | RunRetried
    | RunRewound
    | CancelRequested
    | Ending
    | RunContinued
    | StepQueued
    | StepUnqueued
    | StepStarted
    | StepRetrying
    | StepCompleted
    | StepFailed
    | StepAbandoned
    | WaitCreated
    | WaitCancelled
    | WaitCompleted
    | CallMade
    | AwaitedRunEnded
    | HookCreated
    | HookConflict
    | HookCarried
    | HookReceived
    | HookReplied
    | HookReturned
    | HookDisposed
    | Unreadable
)


# An ending as it is handed to the store, which fills in its place, its time and `untaken`.


def completed(result: bytes) -> RunCompleted:
    return RunCompleted(seq=0, time=0, untaken=0, result=result)


def failed(
    failure: Failure, code: ErrorCode = "USER_ERROR", cut: tuple[int, int] | None = None
) -> RunFailed:
    return RunFailed(seq=0, time=0, untaken=0, failure=failure, code=code, cut=cut)


def cancelled(
    reason: str | None, *, terminated: bool = False, failure: Failure | None = None
) -> RunCancelled:
    return RunCancelled(
        seq=0, time=0, untaken=0, reason=reason, terminated=terminated, failure=failure
    )


def continued(arguments: bytes) -> RunContinued:
    return RunContinued(seq=0, time=0, untaken=0, arguments=arguments)


encode = msgpack.Encoder().encode
decode_event = msgpack.Decoder(AnyEvent).decode
decode_events = msgpack.Decoder(list[AnyEvent]).decode


def decode_message(data: bytes) -> AnyEvent:
    """One run's damaged message must not fail a request that serves many."""
    try:
        return decode_event(data)
    except DecodeError:
        return Unreadable(0, 0)


def running_steps(log: Iterable[AnyEvent], running: dict[int, int]) -> dict[int, int]:
    """Notes in `running`, by operation, when each attempt that has no outcome began."""
    for event in log:
        if isinstance(event, StepStarted):
            running[event.op] = event.time
        elif isinstance(event, StepOutcome):
            running.pop(event.op, None)
    return running
