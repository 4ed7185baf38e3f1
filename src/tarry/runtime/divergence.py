"""Says how today's code differs from a log: in full, and in an outline with no value or token."""

from typing import NamedTuple

from tarry.codec.signature import describe_call
from tarry.errors import ReplayDivergenceError
from tarry.model import events
from tarry.runtime.slips import Slip


class Words(NamedTuple):
    full: str
    outline: str


class Mismatch(Exception):
    """An event that the body's operations do not account for.

    `code_does` finishes "the code now …". With no `site`, where the body now waits is added.
    """

    def __init__(
        self, code_does: Words | str, site: str | None = None, because: Exception | None = None
    ) -> None:
        self.code_does = Words(code_does, code_does) if isinstance(code_does, str) else code_does
        self.site = site
        self.because = because


def diverged(
    run_id: str, event: events.AnyEvent, mismatch: Mismatch, where: str
) -> ReplayDivergenceError:
    has, does = _describe(event), mismatch.code_does
    because = "" if mismatch.because is None else f": {mismatch.because}".rstrip(".")
    error = ReplayDivergenceError(
        f"Run {run_id} diverged at event {event.seq}. The log has {has.full}; "
        f"the code now {does.full} {where}{because}. "
        "Roll back, or guard the change with tarry.patched()."
    )
    error.seq = event.seq
    error.outline = (
        f"At event {event.seq} the log has {has.outline}; the code now {does.outline} {where}."
    )
    return error


def cannot_begin(run_id: str, slip: Slip) -> ReplayDivergenceError:
    """It has no event to rewind to, as every log begins with the arguments."""
    error = ReplayDivergenceError(f"Run {run_id} diverged. {slip.outline} {slip.failure.message}")
    error.outline = slip.outline
    return error


def _describe(event: events.AnyEvent) -> Words:
    match event:
        case (
            events.StepStarted(arguments=bytes(arguments))
            | events.StepQueued(arguments=bytes(arguments))
        ):
            return Words(f"step {describe_call(event.name, arguments)}", f"step {event.name}(…)")
        case (
            events.StepQueued()
            | events.StepStarted()
            | events.StepCompleted()
            | events.StepFailed()
        ):
            text = f"{event.type} for step {event.name}"
        case events.WaitCreated():
            text = "a timer"
        case events.CallMade():
            return Words(describe_call(event.name, event.arguments), f"{event.name}(…)")
        case events.HookLifeEvent():
            return Words(f"{event.type} for the token {event.token!r}", event.type)
        case _:
            text = event.type
    return Words(text, text)
