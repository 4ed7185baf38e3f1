"""The store's tables, one class for each. A row's fields are its columns, with the key first."""

import enum
import json
from typing import Any, ClassVar

from msgspec import DecodeError, Raw, Struct, convert, msgpack

from tarry.errors import ErrorCode, SerializationError
from tarry.model.charter import Charter
from tarry.model.choices import Choices, Pin
from tarry.model.commands import HookInfo, RunTemplate
from tarry.model.cron import Timing
from tarry.model.deaths import NO_DEATHS, Deaths
from tarry.model.events import CancelRequested, RunStatus
from tarry.model.holds import Build, Pause, Stall, between
from tarry.model.lines import Standing
from tarry.model.permits import Change, Terms, Usage
from tarry.model.queued import QueuedCall, RunContext

Values = tuple[Any, ...]  # a row, as a database gives and takes it
UNLOCKED = 9
SPOILT = b"\xc1"  # stands for an encrypted value that was altered. Nothing decodes it


class Row(Struct, gc=False):
    table: ClassVar[str]
    key_width: ClassVar[int] = 1
    # Rows are locked in this order. The rest belong to a run or a token, whose lock covers them.
    lock_rank: ClassVar[int] = UNLOCKED
    # The table that its key begins with, if a row that was read stays so while that row does.
    follows: ClassVar["type[Row] | None"] = None
    is_constant: ClassVar[bool] = False  # once it is there
    holds_events: ClassVar[bool] = False  # in its last column
    large_column: ClassVar[int] = -1  # the one that may be
    private: ClassVar[tuple[str, ...]] = ()  # the columns that a key encrypts
    if_spoilt: ClassVar[bytes | None] = None  # what then stands for such a value
    is_partial: ClassVar[bool] = False  # it has only some of its table's columns

    @staticmethod
    def is_private(value: bytes) -> bool:
        return True

    @classmethod
    def key_of(cls, values: Values) -> Any:
        return values[0] if cls.key_width == 1 else values[: cls.key_width]


class CharterRow(Row):
    """See tx/warden.py."""

    table = "charter"

    edition: int
    packed: bytes | None

    def charter(self) -> Charter:
        return Charter() if self.packed is None else msgpack.decode(self.packed, type=Charter)


class WorkflowRow(Row):
    """A name that some worker has had."""

    table, is_constant = "workflows", True

    name: str
    is_known: int = 1  # by which to find them all


class SignatureRow(Row):
    """A workflow's parameters."""

    table, lock_rank = "signatures", 1

    name: str
    json_schema: str = ""


class OutboxRow(Row):
    """How far the delivery of an application's outbox has come. See rules/outboxes.py."""

    table, lock_rank = "outboxes", 1

    id: str
    turn: int = 0
    worker: str = ""
    packed_verdicts: bytes | None = None

    def verdicts(self) -> dict[str, str | None]:
        """On the entries that the outbox may still show as waiting: a refusal, or None."""
        return msgpack.decode(self.packed_verdicts) if self.packed_verdicts else {}


class Duties(Struct, omit_defaults=True):
    """What a worker's code has, besides the workflows that it runs."""

    crons: list[str] = []  # those of them that are scheduled
    queues: dict[str, list[str]] = {}  # the steps that it takes from each but the default


class WorkerRow(Row):
    table, lock_rank = "workers", 0

    id: str
    host: str
    pid: int
    started_at: int
    lease_until: int
    release: str
    protocol: int
    workflows: str  # a JSON list
    packed_duties: str
    draining: int = 0
    build: str = ""
    arrival: int = 0  # counts workers as they join; one that was away, or has changed, joins anew
    lease: int = 0  # its length
    presence: int = 0  # by which the doorbell can tell that it lives

    def workflow_names(self) -> list[str]:
        return json.loads(self.workflows)  # type: ignore[no-any-return]

    def duties(self) -> Duties:
        return convert(json.loads(self.packed_duties) or {}, Duties)


class CounterRow(Row):
    table, lock_rank = "counters", 1

    name: str
    value: int = 0


class Plan(Struct, omit_defaults=True):
    """What a schedule starts, and when."""

    timing: Timing
    run: RunTemplate
    skips_overlap: bool = False


class ScheduleRow(Row):
    """One with no plan is from format 1, and only says when a cron line last ticked."""

    table, lock_rank = "schedules", 1
    private, if_spoilt = ("packed_plan",), SPOILT

    name: str
    seen_upto: int  # the latest time by which all its ticks were dealt with
    workflow: str = ""
    next_at: int | None = None  # None while it is paused
    checked_at: int | None = None  # when that was worked out, by a clock that may have been wrong
    declared_by: int | None = None  # if it is in the code: the arrival of the worker that said so
    last_run_id: str | None = None
    last_ticks_run_id: str | None = None  # the same, but for triggers
    pruned_upto: int = 0  # the last tick that may have had a run of which nothing is left
    packed_plan: bytes | None = None

    @property
    def is_spoilt(self) -> bool:
        return self.packed_plan == SPOILT

    def plan(self) -> Plan:
        if self.is_spoilt:
            raise SerializationError(
                f"The schedule {self.name!r} has been altered in the store, and is refused. "
                "Replace it, or delete it."
            )
        return _read_plan(self.packed_plan or b"")


_read_plan = msgpack.Decoder(Plan).decode


class Declared(Struct, omit_defaults=True):
    """A limit, as the code has it and as it has been changed since."""

    terms: Terms
    workflows: list[str] = []  # of the set that has the step or the workflow
    declared_by: int = 0  # a worker's arrival
    change: Change | None = None

    @property
    def in_force(self) -> Terms:
        return self.terms if self.change is None else self.change.of(self.terms)


class TermsRow(Row):
    table, lock_rank = "terms", 1

    name: str
    packed: bytes

    def declared(self) -> Declared:
        return _read_declared(self.packed)


_read_declared = msgpack.Decoder(Declared).decode


class LimitRow(Row):
    """One value's use of a limit. It is there only while it has something to remember."""

    table, lock_rank = "limits", 2

    line: str
    packed_usage: bytes
    name: str
    per: str | None
    workflow: str = ""  # if runs wait here, as only its workers may admit them
    ready_at: int | None = None  # when a worker should look at it
    checked_at: int | None = None

    def usage(self) -> Usage:
        return _read_usage(self.packed_usage)


_read_usage = msgpack.Decoder(Usage).decode


class StartKeyRow(Row):
    table, key_width, lock_rank = "start_keys", 2, 3
    private = ("digest",)

    key: str
    namespace: str
    run_id: str
    digest: bytes


class TokenExtras(Struct, omit_defaults=True):
    """What only a token that is posted to, or far behind, has."""

    gaps: int = 0  # places among its held payloads, left by those that have expired
    returned_upto: int | None = None  # the held ones before this place have come back from a hook
    start: RunTemplate | None = None  # of the latest post that had one
    start_for: str | None = None  # the run that held the token then
    wants_a_run: bool = False  # such a post is among the held ones
    has_backlog: bool = False  # the held ones include some that the live hook has accepted


class _HasExtras:
    """A row whose seldom needed fields share one column."""

    __slots__ = ()
    packed_extras: bytes | None

    def set_extras(self: Any, **changes: Any) -> None:
        extras = self.extras()
        for name, value in changes.items():
            setattr(extras, name, value)
        self.packed_extras = msgpack.encode(extras)


_read_token_extras = msgpack.Decoder(TokenExtras).decode


class TokenRow(Row, _HasExtras):
    """A token, and the last hook that claimed it."""

    table, lock_rank = "tokens", 4
    private, if_spoilt = ("metadata", "packed_extras"), SPOILT

    token: str
    live: int = 0
    hook_id: str | None = None
    run_id: str | None = None
    created_at: int = 0
    shape: str = ""
    retain_until: int | None = None
    reserved_for: str | None = None  # a run that post() started, and that has yet to claim it
    held_first: int = 0
    held_end: int = 0
    held_bytes: int = 0
    webhook: bytes | None = None
    metadata: bytes | None = None
    packed_extras: bytes | None = None

    def extras(self) -> TokenExtras:
        if (packed := self.packed_extras) == SPOILT:  # its payloads are in rows of their own
            return TokenExtras(has_backlog=bool(self.live and self.has_held))
        return TokenExtras() if packed is None else _read_token_extras(packed)

    @property
    def has_held(self) -> bool:
        return self.held_first < self.held_end

    @property
    def held_count(self) -> int:
        return self.held_end - self.held_first - self.extras().gaps

    def info(self) -> HookInfo:
        return HookInfo(
            self.token, self.hook_id or "", self.run_id or "", self.created_at, self.metadata
        )

    def is_retained(self, now: int) -> bool:
        return not self.live and self.retain_until is not None and now < self.retain_until


class Extras(Struct, omit_defaults=True):
    """What most runs never have, kept in one column."""

    attributes: dict[str, str] = {}
    patches: list[str] = []
    pins: list[Pin] = []
    key: tuple[str, str] | None = None
    cancel: CancelRequested | None = None
    detached: bool = False
    handles_failure: bool = False
    is_spoilt: bool = False  # these stand for extras that were altered, so it cannot go on
    first_log: int = 0  # those before it have been pruned
    has_children: bool = False
    has_state: bool = False
    watched: bool = False
    reserved: list[str] = []
    refused_by: list[str] = []  # workers whose code cannot go on with it
    stall: Stall | None = None  # from its first stall until it advances
    pause: Pause | None = None
    unread_posts: dict[str, int] = {}  # logged and not taken, by the id of the hook
    left_posts: list[str] = []  # tokens that it has freed, with held payloads that want a run
    has_taken: bool = False  # a payload, in an earlier log
    holds_up_parent: bool = False  # which is paused until this run ends
    hangs: int = 0
    deaths: Deaths = NO_DEATHS
    shares_resume_ids: bool = False  # one id was posted to two of its tokens; run_resumes has one
    standing: Standing | None = None  # if it is not that of a root run with no options
    queued_steps: int | None = None  # None if it has never had one
    is_frozen: bool = False  # a cancel has yet to reach its body, so no queued step may begin
    # Of its workflow's limit.
    is_in_line: bool = False
    place_of: str | None = None  # the run whose place it has: itself, or an ancestor
    places: dict[str, str] = {}  # the same by each limit's line, also those of its ancestors
    revived_at: tuple[int, int] | None = None  # the log and length with which it left its end

    def choices(self) -> Choices:
        return Choices.stored(self.patches, self.pins)


_read_extras = msgpack.Decoder(Extras).decode


class _Reasons(Struct):
    """The extras that hold an error's text, or a person's."""

    cancel: Raw = Raw()
    stall: Raw = Raw()
    pause: Raw = Raw()


_read_reasons, _NO_REASONS = msgpack.Decoder(_Reasons).decode, _Reasons()


class RunRow(Row, _HasExtras):
    table, lock_rank = "runs", 5
    private, if_spoilt = ("packed_extras",), msgpack.encode(Extras(is_spoilt=True))

    id: str
    workflow: str
    status: RunStatus
    created_at: int
    secret: bytes
    parent: str | None = None
    ended_at: int | None = None
    error_code: ErrorCode | None = None
    owner: str | None = None  # the worker that has it in memory
    epoch: int = 0  # the fence: it rises whenever the run changes hands
    alert: int = 0  # the owner has something to look at
    wake_at: int | None = None  # while it has no owner: when it needs one
    log: int = 0  # the current log; continue_as_new, retry and rewind each begin another
    length: int = 0
    size: int = 0
    applied: int = 0  # events that the body had run on at the last flush
    mail_taken: int = 0  # the inbox is the mail from here up to mail_end
    mail_end: int = 0
    mail_bytes: int = 0
    buffered: int = 0  # payloads that are logged and that the body has not taken
    buffered_bytes: int = 0
    packed_extras: bytes | None = None
    mail_checksum: int = 0  # over the messages in the inbox
    first_build: str | None = None  # that began it; format 1 recorded none
    last_build: str | None = None  # that last advanced it, and on which Python
    python: str | None = None
    offered_upto: int | None = None  # while it lies stalled: the last arrival that need not try it
    deadline: int | None = None  # its next timer or time limit, as of its last flush
    place: str | None = None  # among the due runs, if it has a standing and is not due by a timer

    @staticmethod
    def is_private(value: bytes) -> bool:
        """The rest stay readable, so that most runs can be listed with no key."""
        try:
            return _read_reasons(value) != _NO_REASONS
        except DecodeError:
            return True

    @property
    def has_begun(self) -> bool:
        return self.length > 1 or self.log > 0

    @property
    def is_spoilt(self) -> bool:
        return self.packed_extras is not None and self.extras().is_spoilt

    @property
    def is_held(self) -> bool:
        return self.status == "stalled" or self.status == "paused"

    def between_builds(self, failing: Build) -> str:
        last = None if self.last_build is None else Build(self.last_build, self.python or "")
        return between(last, failing, has_begun=self.has_begun)

    def extras(self) -> Extras:
        return Extras() if self.packed_extras is None else _read_extras(self.packed_extras)

    def standing(self) -> Standing:
        return self.extras().standing or Standing.of_root(self.id, self.workflow, self.created_at)

    def forget_stall(self) -> None:
        extras, self.offered_upto = self.extras(), None
        if extras.stall is not None or extras.refused_by:
            self.set_extras(stall=None, refused_by=[])


class Called(enum.IntEnum):
    """What the worker that runs a queued step is told."""

    ON = 0
    TO_STOP = 1  # the body has cancelled it
    OFF = 2  # its log has ended, so its outcome is of no use


class WorkRow(Row):
    """A step or a run that waits for a limit or a slot, or that now has them."""

    table, key_width, lock_rank = "work", 2, 6
    private, if_spoilt = ("packed_call",), SPOILT

    run_id: str
    name: str  # empty for the run itself
    route: str
    place: str
    since: int  # it has waited, or run
    manner: str  # a digest of its workflow, and of the queue and limit that the code then gave it
    limit_name: str | None = None
    limit_line: str | None = None
    line: str | None = None  # its limit's, then its route, and none once it has begun
    worker: str | None = None  # that runs the step
    called: int = 0
    sharers: int = 0  # the runs that have this run's place
    packed_call: bytes | None = None

    @property
    def is_spoilt(self) -> bool:
        return self.packed_call == SPOILT

    def call(self) -> QueuedCall:
        if self.is_spoilt:  # enough to hand it back to its run, whose log has the call too
            log, op, _ = map(int, self.name.split("."))
            return QueuedCall("", "", log, op, b"", RunContext(""), "")
        return _read_call(self.packed_call or b"")


_read_call = msgpack.Decoder(QueuedCall).decode


class LogRow(Row):
    """Events that were committed together."""

    table, key_width, follows = "log", 3, RunRow
    holds_events, private = True, ("events",)

    run_id: str
    log: int
    upto: int  # the log's length after these
    events: bytes


class LogKeyRow(Row):
    """The same without its events. It is only read."""

    table, key_width, follows = "log", 3, RunRow
    is_partial = True

    run_id: str
    log: int
    upto: int


class PastLogRow(Row):
    """Logs of a run, up to `log`, that another has followed."""

    table, key_width = "past_logs", 2

    run_id: str
    log: int
    first_log: int
    ended_at: int


class PieceRow(Row):
    """Part of a large value that a run's logs hold. See envelope.py."""

    table, key_width, follows = "pieces", 2, RunRow
    private = ("data",)

    run_id: str
    digest: str
    log: int  # the last that needs it
    flags: int
    data: bytes


class PieceKeyRow(Row):
    """A piece without its data, to learn whether the run has it."""

    table, key_width, follows = "pieces", 2, RunRow
    is_partial = True

    run_id: str
    digest: str
    log: int


class MailRow(Row):
    table, key_width, follows = "mail", 2, RunRow
    holds_events, private = True, ("event",)

    run_id: str
    seq: int
    accepted_at: int
    event: bytes


class HeldRow(Row):
    """A posted payload that waits for a hook, or one of a live hook's backlog."""

    table, key_width, follows = "held", 2, TokenRow
    holds_events, private, if_spoilt = True, ("event",), SPOILT

    token: str
    seq: int
    accepted_at: int
    expires_at: int
    event: bytes


class ResumeRow(Row):
    """A resume id, claimed for its token."""

    table, key_width = "resumes", 2
    private = ("digest", "answer")

    token: str
    resume_id: str
    digest: bytes
    run_id: str | None = None  # None while the payload is held
    hook_id: str | None = None
    outlives_hook: int = 0  # close() gave it to the body, which may answer until the run ends
    answer: bytes | None = None


class RunResumeRow(Row):
    """A resume id, claimed for its run."""

    table, key_width = "run_resumes", 2

    run_id: str
    resume_id: str
    token: str


class PastHookRow(Row):
    """A hook whose token has since been claimed again."""

    table, key_width = "past_hooks", 2
    private = ("metadata",)

    token: str
    hook_id: str
    run_id: str
    created_at: int
    metadata: bytes | None
    shape: str = ""


class WatcherRow(Row):
    table, key_width = "watchers", 3

    run_id: str
    waiter: str
    op: int


class AttributeRow(Row):
    table, key_width = "attributes", 4

    key: str
    value: str
    created_at: int
    run_id: str


class StreamRow(Row):
    table, key_width = "streams", 2

    run_id: str
    name: str
    length: int = 0  # places used. That of a withdrawn chunk stays empty
    closed: int = 0
    last_step: str = ""  # the id of the step that wrote last
    withdrawn: int = 0  # chunks
    withdrawals: int = 0


class WithdrawalRow(Row):
    """A step has taken chunks back, which their readers must be told."""

    table, key_width = "withdrawals", 3

    run_id: str
    name: str
    number: int
    first_seq: int


class StreamWriteRow(Row):
    """A write that has taken effect, so that a repeat of it does not."""

    table, key_width = "stream_writes", 2

    run_id: str
    write_id: str


class ChunkRow(Row):
    table, key_width = "chunks", 3
    large_column, private = -2, ("value",)

    run_id: str
    name: str
    seq: int
    value: bytes
    step_id: str  # format 1 recorded none


class ChunkKeyRow(Row):
    """A chunk without its value. It is only read."""

    table, key_width = "chunks", 3
    is_partial = True

    run_id: str
    name: str
    seq: int
    step_id: str


class CheckpointRow(Row):
    table, key_width = "checkpoints", 2
    private = ("value",)

    run_id: str
    step_id: str
    marks: bytes  # how far the step had come in each stream
    value: bytes


class StateRow(Row):
    table, private = "states", ("value",)

    run_id: str
    value: bytes


class ShapeRow(Row):
    table, is_constant = "shapes", True

    id: str
    json_schema: str


TABLES = sorted(
    (table for table in Row.__subclasses__() if not table.is_partial), key=lambda t: t.lock_rank
)
