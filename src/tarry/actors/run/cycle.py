"""A run actor's cycle, as a table from its phase and a message to its next phase and an action.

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
    HANDING_OVER = auto()  # looks for a worker whose code can replay the log
    FAILING = auto()  # ends the run, without its body
    RELEASING = auto()
    GONE = auto()


class Message(StrEnum):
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
    NOT_FOR_HERE = auto()  # this worker lacks the workflow, or has no room
    ENDED = auto()
    DIVERGED = auto()
    CANNOT_GO_ON = auto()
    HUNG = auto()
    BROKE = auto()  # an error of tarry's own, or a log that cannot be read


class Action(StrEnum):
    NOTHING = auto()
    RETAKE = auto()
    LOAD = auto()
    REPLAY = auto()
    END_REST = auto()
    SCHEDULE_TURN = auto()
    TURN = auto()
    FLUSH = auto()
    APPLY_ANSWER = auto()
    REST = auto()
    BACK_OFF = auto()
    HAND_OVER = auto()
    READ_HAND_OVER = auto()
    FAIL = auto()
    RELEASE = auto()
    RELEASE_NOW = auto()
    SET_ASIDE = auto()
    LEAVE = auto()


P, M, A = Phase, Message, Action
Move = tuple[Phase, Action]

_IN_ANY_PHASE: dict[Message, Move] = {
    M.DISMISS: (P.GONE, A.LEAVE),
    M.STORE_FAILED: (P.BACKING_OFF, A.BACK_OFF),
    M.HUNG: (P.BACKING_OFF, A.BACK_OFF),
    M.DIVERGED: (P.HANDING_OVER, A.HAND_OVER),
    M.BROKE: (P.RELEASING, A.SET_ASIDE),
}
_BY_PHASE: dict[Phase, dict[Message, Move]] = {
    P.NEW: {
        M.TAKEN: (P.REPLAYING, A.LOAD),
        M.WAKE: (P.TAKING, A.RETAKE),
    },
    P.TAKING: {
        M.TAKEN: (P.REPLAYING, A.LOAD),
        M.STALE: (P.GONE, A.LEAVE),
        M.BROKE: (P.GONE, A.LEAVE),
    },
    P.REPLAYING: {
        M.LOG_PAGE: (P.REPLAYING, A.REPLAY),
        M.CAUGHT_UP: (P.TURNING, A.TURN),
        M.NOT_FOR_HERE: (P.RELEASING, A.RELEASE_NOW),
        M.CANNOT_GO_ON: (P.FAILING, A.FAIL),
    },
    P.SCHEDULED: {
        M.DUE: (P.TURNING, A.TURN),
    },
    P.TURNING: {
        M.WAKE: (P.TURNING_WOKEN, A.NOTHING),
        M.NEEDS_REPLAY: (P.TAKING, A.RETAKE),
        M.NEEDS_FLUSH: (P.FLUSHING, A.FLUSH),
        M.NOTHING_TO_WRITE: (P.RESTING, A.REST),
    },
    P.TURNING_WOKEN: {
        M.NEEDS_FLUSH: (P.FLUSHING, A.FLUSH),
        M.NOTHING_TO_WRITE: (P.SCHEDULED, A.SCHEDULE_TURN),
    },
    P.FLUSHING: {
        M.COMMITTED: (P.FLUSHING, A.APPLY_ANSWER),
        M.STALE: (P.TAKING, A.RETAKE),
        M.CAUGHT_UP: (P.SCHEDULED, A.SCHEDULE_TURN),
        M.NEEDS_REPLAY: (P.TAKING, A.RETAKE),
        M.ENDED: (P.GONE, A.LEAVE),
    },
    P.RESTING: {
        M.WAKE: (P.SCHEDULED, A.END_REST),
        M.EVICT: (P.RELEASING, A.RELEASE),
    },
    P.BACKING_OFF: {
        M.DUE: (P.TAKING, A.RETAKE),
    },
    P.HANDING_OVER: {
        M.COMMITTED: (P.HANDING_OVER, A.READ_HAND_OVER),
        M.STALE: (P.TAKING, A.RETAKE),
        M.ENDED: (P.GONE, A.LEAVE),
        M.CANNOT_GO_ON: (P.FAILING, A.FAIL),
    },
    P.FAILING: {
        M.COMMITTED: (P.GONE, A.LEAVE),
        M.STALE: (P.TAKING, A.RETAKE),
    },
    P.RELEASING: {
        M.COMMITTED: (P.GONE, A.LEAVE),
        M.STALE: (P.TAKING, A.RETAKE),
        M.BROKE: (P.GONE, A.LEAVE),
    },
}

# A pair that is not here cannot happen.
CYCLE: dict[Phase, dict[Message, Move]] = {
    phase: {M.WAKE: (phase, A.NOTHING), **_IN_ANY_PHASE, **moves}
    for phase, moves in _BY_PHASE.items()
} | {P.GONE: dict.fromkeys(Message, (P.GONE, A.NOTHING))}
