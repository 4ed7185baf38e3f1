"""Says how today's code differs from a log."""

from tarry.codec.signature import describe_call
from tarry.errors import ReplayDivergenceError
from tarry.model import events


class Mismatch(Exception):
    """An event that the body's operations do not account for.

    `code_does` finishes "the code now …". With no `site`, where the body now waits is added.
    """

    def __init__(
        self, code_does: str, site: str | None = None, because: Exception | None = None
    ) -> None:
        self.code_does = code_does
        self.site = site
        self.because = because


def diverged(run_id: str, event: events.AnyEvent, code_does: str) -> ReplayDivergenceError:
    return ReplayDivergenceError(
        f"Run {run_id} diverged at event {event.seq}. The log has {_describe(event)}; "
        f"the code now {code_does}. Roll back and run `tarry retry --diverged`, "
        "or guard the change with tarry.patched()."
    )


def _describe(event: events.AnyEvent) -> str:
    match event:
        case events.StepStarted(arguments=bytes(arguments)):
            return f"step {describe_call(event.name, arguments)}"
        case events.StepStarted() | events.StepCompleted() | events.StepFailed():
            return f"{event.type} for step {event.name}"
        case events.WaitCreated():
            return "a timer"
        case events.CallMade():
            return describe_call(event.name, event.arguments)
        case events.HookLifeEvent():
            return f"{event.type} for the token {event.token!r}"
        case _:
            return event.type
