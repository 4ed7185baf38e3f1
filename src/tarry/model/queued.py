"""A step that waits in the store. The names of the fields are the stored format."""

from msgspec import Struct

from tarry.model.deaths import NO_CUT_OFFS, CutOffs


class RunContext(Struct, array_like=True, gc=False):
    """What a step may ask about its run."""

    workflow: str
    started_at: int | None = None
    trace: str | None = None
    scheduled_for: int | None = None
    handles_failure: bool = False


class QueuedCall(Struct, omit_defaults=True):
    """All that a worker needs to make an attempt with no body at hand."""

    step: str  # with its namespace
    name: str  # as the log has it
    log: int
    op: int
    arguments: bytes  # if large, an envelope
    run: RunContext
    build: str  # that queued it
    spelling: tuple[int, int] | None = None
    is_cancellable: bool = False
    is_last: bool = False
    is_insisted: bool = False  # it was handed back once, by a worker with other code
    # As the log has them so far.
    starts: int = 0
    attempt: int = 0
    forgiven: int = 0
    started_at: int = 0
    tried_since: int = 0
    cut_offs: CutOffs = NO_CUT_OFFS
