"""What a body asks the store for, and what the store answers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Literal, Protocol

from msgspec import Struct
from msgspec.structs import asdict

from tarry.model.durations import Span
from tarry.model.events import Ending, HookReceived, RunContinued, RunCreated, RunStatus
from tarry.model.lines import Route
from tarry.model.permits import Claim
from tarry.model.queued import QueuedCall

ENTROPY_BYTES = 48
Reuse = Literal["never", "failed", "ended"]


class Call(Protocol):
    """A client's request that a body may make too. The log then records its answer."""

    logged_as: ClassVar[str]
    answer_type: ClassVar[Any]

    @property
    def awaited_run(self) -> str | None:
        """The run whose ending is the real answer, which comes later by way of the inbox."""


class StartKey(Struct, gc=False):
    text: str
    namespace: str
    # Of the arguments with and without their defaults. If either matches, it is the same call.
    digests: tuple[bytes, bytes]
    is_same: Callable[[RunCreated], bool]  # otherwise this is asked, of the first run
    aliases: tuple[str, ...] = ()  # of the workflow
    reuse: Reuse = "never"


class NewRun(Struct):
    """All that it takes to begin a run."""

    run_id: str
    workflow: str
    arguments: bytes
    entropy: bytes  # the run's secret, then the seed of its random numbers
    key: StartKey | None = None
    delay: Span | None = None
    timeout: Span | None = None
    attributes: dict[str, str] = {}
    detached: bool = False
    trace: str | None = None
    priority: int | None = None  # with None, its parent's, as for its group
    group: str | None = None
    scheduled_for: int | None = None
    is_by_name: bool = False  # its starter has not seen the code, and may have mistyped it
    handles_failure: bool = False  # it is an `on_failure` run, or one of those started it


class RunTemplate(Struct, array_like=True):
    """A run to begin later, perhaps many times."""

    workflow: str
    arguments: bytes
    delay: Span | None
    timeout: Span | None
    attributes: dict[str, str]
    priority: int | None = None
    group: str | None = None

    @classmethod
    def of(cls, new: NewRun) -> "RunTemplate":
        return cls(*(getattr(new, name) for name in cls.__struct_fields__))

    def new_run(self, run_id: str, entropy: bytes) -> NewRun:
        return NewRun(run_id, entropy=entropy, **asdict(self))


class HookInfo(Struct, array_like=True, gc=False):
    token: str
    hook_id: str
    run_id: str
    created_at: int
    metadata: bytes | None


class RunState(Struct, array_like=True):
    status: RunStatus
    attributes: dict[str, str]


class CreateHook(Struct, gc=False):
    op: int
    hook_id: str
    token: str
    metadata: bytes | None
    shape: str
    retain: Span | None
    webhook: bytes | None  # the settings of a hook that HTTP may reach


class DisposeHook(Struct, gc=False):
    hook_id: str
    token: str
    untaken: int
    # From close(): the body gets what is left, and may still answer these asks and later ones.
    open_asks: list[str] | None
    posts: Sequence[HookReceived] = ()  # among the untaken
    takes_the_rest: bool = False  # from close(): also what the token keeps


class TakeMore(Struct, gc=False):
    """The body waits on a hook whose token keeps further payloads."""

    hook_id: str
    token: str
    count: int


class Reply(Struct, gc=False):
    op: int
    hook_id: str
    token: str
    resume_id: str
    value: bytes


class SkipAsk(Struct, gc=False):
    """Its payload does not fit, which was not known when it was logged."""

    token: str
    resume_id: str


class MakeCall(Struct):
    op: int
    arguments: bytes
    call: Call


class CancelChildren(Struct):
    reason: str | None


class QueueStep(Struct, gc=False):
    call: QueuedCall
    route: Route
    claim: Claim | None
    manner: str


class RebindStep(Struct, gc=False):
    """A queued step needs its body, which this worker now has."""

    op: int
    starts: int


class WithdrawStep(Struct, gc=False):
    op: int
    starts: int  # when it was queued


QueueCommand = QueueStep | RebindStep | WithdrawStep
Command = (
    CreateHook | DisposeHook | TakeMore | Reply | SkipAsk | MakeCall | CancelChildren | QueueCommand
)


class Closing(Struct):
    """How a log ends."""

    ending: Ending | RunContinued
    saw_cancel: bool
    hooks: list[tuple[str, str]] | None  # token and id of those that may be live, if known
    # Token and id of hooks that the body disposed, whose events could not be written.
    disposed: list[tuple[str, str]] = []
    posts: Sequence[HookReceived] = ()  # that the live hooks have, and the body has not taken
    took_from: Collection[str] = ()  # tokens
    # For continue_as_new: how the old log began, and the unread payloads of each hook to carry.
    # Those that a rewind has left with no hook are under "".
    created: RunCreated | None = None
    carry: dict[str, list[HookReceived]] = {}
