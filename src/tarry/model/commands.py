"""What clients and workflow bodies ask of the store, and what it answers."""

from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from tarry.model.durations import Span
from tarry.model.events import RunStatus

Answer = TypeVar("Answer", covariant=True)


class Request(Struct, Generic[Answer], kw_only=True):
    """Something that the store's rules decide within one transaction."""

    # Set once an attempt may have committed: ids that were new must then be looked up.
    repeated: bool = False

    @property
    def size(self) -> int:
        """Roughly the bytes that it adds to a commit."""
        return 0


class Call(Request[Answer]):
    """A request that a body may make too. Its answer is then logged under `logged_as`."""

    logged_as: ClassVar[str]
    answer_type: ClassVar[Any] = None


class Start(Call[str]):
    logged_as = "child_started"
    answer_type = str

    run_id: str
    workflow: str
    arguments: bytes
    entropy: bytes  # the run's secret, then the seed of its random numbers
    key: str | None = None
    namespace: str = ""
    delay: Span | None = None
    timeout: Span | None = None
    attributes: dict[str, str] = {}
    detached: bool = False
    given: bytes | None = None  # with a key: the arguments without their defaults
    trace: str | None = None
    owner: str | None = None  # a worker in this process that will take the run at once

    @property
    def size(self) -> int:
        return len(self.arguments)


class HookInfo(Struct, array_like=True, gc=False):
    token: str
    hook_id: str
    run_id: str
    created_at: int
    metadata: bytes | None


class Send(Call[HookInfo | None]):
    """A payload for a token. The answer names the hook or run that has it, if any does yet."""

    logged_as = "resume_sent"
    answer_type = HookInfo | None

    token: str
    resume_id: str
    payload: bytes
    digest: bytes
    made_at: int
    shape: str  # of the sender's class; a hook of another shape has the payload checked
    id_is_new: bool = False
    hook_id: str | None = None  # binds the payload to that hook alone
    asks: bool = False
    keep: Span | None = None  # how long to hold it for a hook that is not there yet
    start: Start | None = None  # a run to reserve the token for, if it has no owner
    wait: Span | None = None  # of a body that will try again; a refusal records until when
    trace: str | None = None

    @property
    def size(self) -> int:
        return len(self.payload)


class Cancel(Call[None]):
    logged_as = "cancel_sent"

    run_id: str
    reason: str | None
    terminate: bool = False


class SetAttributes(Call[None]):
    logged_as = "attributes_set"

    run_id: str
    changes: dict[str, str | None]
    worker: str | None = None  # of the step that writes


class RunState(Struct, array_like=True):
    status: RunStatus
    attributes: dict[str, str]


class Inspect(Call[RunState]):
    logged_as = "run_inspected"
    answer_type = RunState

    run_id: str


class AwaitRun(Call[None]):
    """Has a run's ending sent to the inbox of the body that asks."""

    logged_as = "run_awaited"

    run_id: str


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


class Reply(Struct, gc=False):
    op: int
    hook_id: str
    token: str
    resume_id: str
    value: bytes


class MakeCall(Struct):
    op: int
    arguments: bytes
    call: Call[Any]


class CancelChildren(Struct):
    reason: str | None


Command = CreateHook | DisposeHook | Reply | MakeCall | CancelChildren
