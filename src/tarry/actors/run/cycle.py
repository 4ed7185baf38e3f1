"""A run actor's cycle, as a table from its phase and a cue to its next phase and an action.

The usual way round is:

    TAKING ─> REPLAYING ─> TURNING ─> FLUSHING ─> SCHEDULED ─┐
                              │  ^───────────────────^───────┘
                              └─> RESTING ───────────┘

In a turn, the body is told what has happened, and runs until it suspends. If that leaves something
to write, a flush writes it and another turn follows. If not, the actor rests until it is woken.

A phase that waits for the store has exactly one request there. A write that fails or is stale is
never patched up: the actor takes the run again, and replays what the store has. Waking a busy actor
does nothing, since a turn follows anyway.
"""

from enum import StrEnum, auto


class Phase(StrEnum):
    NEW = auto()
    TAKING = auto()  # waits for the run's row
    REPLAYING = auto()  # applies the log, and waits for each further page
    SCHEDULED = auto()  # a turn is due
    TURNING = auto()
    TURNING_WOKEN = auto()  # as TURNING, and something has happened since the turn began
    FLUSHING = auto()
    RESTING = auto()
    BACKING_OFF = auto()
    HOLDING = auto()  # the run is paused, or this code cannot go on with it: that is being written
    HELD = auto()  # and its running steps have yet to end
    FAILING = auto()  # ends the run, without its body
    RELEASING = auto()
    GONE = auto()


class Cue(StrEnum):
    # From the worker.
    WAKE = auto()
    EVICT = auto()
    DISMISS = auto()  # leave at once, and write nothing
    # From the loop and the store.
    DUE = auto()  # the turn or the retry that the actor scheduled
    TAKEN = auto()
    LOG_PAGE = auto()
    COMMITTED = auto()
    STALE = auto()
    STORE_FAILED = auto()
    # What an action found.
    CAUGHT_UP = auto()
    NEEDS_REPLAY = auto()
    NEEDS_FLUSH = auto()
    NOTHING_TO_WRITE = auto()
    NEEDS_PLACE = auto()  # under its workflow's limit
    NOT_FOR_HERE = auto()  # this worker lacks the workflow, or has no room
    ENDED = auto()
    HAS_MISFITS = auto()
    PAUSED = auto()
    REFUSED = auto()  # this code cannot go on with the run
    CANNOT_GO_ON = auto()
    HUNG = auto()
    BROKE = auto()  # an error of tarry's own


class Action(StrEnum):
    NOTHING = auto()
    RETAKE = auto()
    LOAD = auto()
    ASK_FOR_PLACE = auto()
    REPLAY = auto()
    END_REST = auto()
    SCHEDULE_TURN = auto()
    TURN = auto()
    FLUSH = auto()
    APPLY_ANSWER = auto()
    REST = auto()
    BACK_OFF = auto()
    CHECK_MISFITS = auto()
    HOLD = auto()
    WRITE_HOLD = auto()
    READ_HOLD = auto()
    FAIL = auto()
    RELEASE = auto()
    RELEASE_NOW = auto()
    SET_ASIDE = auto()
    LEAVE = auto()


P, C, A = Phase, Cue, Action
Move = tuple[Phase, Action]

_IN_ANY_PHASE: dict[Cue, Move] = {
    C.DISMISS: (P.GONE, A.LEAVE),
    C.STORE_FAILED: (P.BACKING_OFF, A.BACK_OFF),
    C.HUNG: (P.BACKING_OFF, A.BACK_OFF),
    C.REFUSED: (P.HOLDING, A.HOLD),
    C.BROKE: (P.RELEASING, A.SET_ASIDE),
}
_BY_PHASE: dict[Phase, dict[Cue, Move]] = {
    P.NEW: {
        C.TAKEN: (P.REPLAYING, A.LOAD),
        C.WAKE: (P.TAKING, A.RETAKE),
    },
    P.TAKING: {
        C.TAKEN: (P.REPLAYING, A.LOAD),
        C.STALE: (P.GONE, A.LEAVE),
        C.BROKE: (P.GONE, A.LEAVE),
    },
    P.REPLAYING: {
        C.LOG_PAGE: (P.REPLAYING, A.REPLAY),
        C.CAUGHT_UP: (P.TURNING, A.TURN),
        C.NEEDS_PLACE: (P.REPLAYING, A.ASK_FOR_PLACE),
        C.STALE: (P.TAKING, A.RETAKE),
        C.ENDED: (P.GONE, A.LEAVE),
        C.PAUSED: (P.HOLDING, A.HOLD),
        C.NOT_FOR_HERE: (P.RELEASING, A.RELEASE_NOW),
        C.CANNOT_GO_ON: (P.FAILING, A.FAIL),
    },
    P.SCHEDULED: {
        C.DUE: (P.TURNING, A.TURN),
    },
    P.TURNING: {
        C.WAKE: (P.TURNING_WOKEN, A.NOTHING),
        C.NEEDS_REPLAY: (P.TAKING, A.RETAKE),
        C.NEEDS_FLUSH: (P.FLUSHING, A.FLUSH),
        C.HAS_MISFITS: (P.FLUSHING, A.CHECK_MISFITS),
        C.NOTHING_TO_WRITE: (P.RESTING, A.REST),
    },
    P.TURNING_WOKEN: {
        C.NEEDS_FLUSH: (P.FLUSHING, A.FLUSH),
        C.HAS_MISFITS: (P.FLUSHING, A.CHECK_MISFITS),
        C.NOTHING_TO_WRITE: (P.SCHEDULED, A.SCHEDULE_TURN),
    },
    P.FLUSHING: {
        C.NEEDS_FLUSH: (P.FLUSHING, A.FLUSH),  # after its misfits, or its large values
        C.COMMITTED: (P.FLUSHING, A.APPLY_ANSWER),
        C.STALE: (P.TAKING, A.RETAKE),
        C.CAUGHT_UP: (P.SCHEDULED, A.SCHEDULE_TURN),
        C.NEEDS_REPLAY: (P.TAKING, A.RETAKE),
        C.ENDED: (P.GONE, A.LEAVE),
    },
    P.RESTING: {
        C.WAKE: (P.SCHEDULED, A.END_REST),
        C.EVICT: (P.RELEASING, A.RELEASE),
    },
    P.BACKING_OFF: {
        C.DUE: (P.TAKING, A.RETAKE),
    },
    P.HOLDING: {
        C.COMMITTED: (P.HOLDING, A.READ_HOLD),
        C.STALE: (P.TAKING, A.RETAKE),
        C.NEEDS_FLUSH: (P.HOLDING, A.WRITE_HOLD),
        C.NOTHING_TO_WRITE: (P.HELD, A.NOTHING),
        C.REFUSED: (P.BACKING_OFF, A.BACK_OFF),
        C.ENDED: (P.GONE, A.LEAVE),
    },
    P.HELD: {
        C.WAKE: (P.HOLDING, A.WRITE_HOLD),
    },
    P.FAILING: {
        C.COMMITTED: (P.GONE, A.LEAVE),
        C.STALE: (P.TAKING, A.RETAKE),
    },
    P.RELEASING: {
        C.COMMITTED: (P.GONE, A.LEAVE),
        C.STALE: (P.TAKING, A.RETAKE),
        C.BROKE: (P.GONE, A.LEAVE),
    },
}

# A pair that is not here cannot happen.
CYCLE: dict[Phase, dict[Cue, Move]] = {
    phase: {C.WAKE: (phase, A.NOTHING), **_IN_ANY_PHASE, **moves}
    for phase, moves in _BY_PHASE.items()
} | {P.GONE: dict.fromkeys(Cue, (P.GONE, A.NOTHING))}
