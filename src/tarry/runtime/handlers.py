"""What each type of event does to a body: one handler, for live runs and replay alike."""

from collections.abc import Callable
from typing import Any

from tarry.model import events
from tarry.runtime import sites
from tarry.runtime.body import Body
from tarry.runtime.calls import StoreCalls
from tarry.runtime.divergence import Mismatch, cannot_begin, diverged
from tarry.runtime.hooks import Hooks
from tarry.runtime.journal import Journal
from tarry.runtime.steps import StepCalls
from tarry.runtime.timers import Timers

# The part of the body that takes the event, or None for the body itself; and its method.
_HANDLERS: dict[type, tuple[str | None, Callable[[Any, Any], object]]] = {
    events.RunCreated: (None, Body.on_created),
    events.RunStarted: (None, Body.on_started),
    events.RunRetried: (None, Body.on_retried),
    events.RunRewound: (None, Body.on_rewound),
    events.Unreadable: (None, Body.on_unreadable),
    events.CancelRequested: (None, Body.on_cancel_requested),
    events.RunCompleted: (None, Body.on_ended),
    events.RunFailed: (None, Body.on_ended),
    events.RunCancelled: (None, Body.on_ended),
    events.RunContinued: (None, Body.on_ended),
    events.FormatChanged: ("journal", Journal.on_format),
    events.StepQueued: ("steps", StepCalls.on_queued),
    events.StepUnqueued: ("steps", StepCalls.on_unqueued),
    events.StepStarted: ("steps", StepCalls.on_started),
    events.StepRetrying: ("steps", StepCalls.on_retrying),
    events.StepCompleted: ("steps", StepCalls.on_completed),
    events.StepFailed: ("steps", StepCalls.on_failed),
    events.StepAbandoned: ("steps", StepCalls.on_abandoned),
    events.WaitCancelled: ("journal", Journal.on_given_up),
    events.WaitCreated: ("timers", Timers.on_created),
    events.WaitCompleted: ("timers", Timers.on_completed),
    events.CallMade: ("calls", StoreCalls.on_made),
    events.AwaitedRunEnded: ("calls", StoreCalls.on_run_ended),
    events.HookCreated: ("hooks", Hooks.on_claimed),
    events.HookConflict: ("hooks", Hooks.on_claimed),
    events.HookCarried: ("hooks", Hooks.on_carried),
    events.HookReceived: ("hooks", Hooks.on_received),
    events.HookReplied: ("hooks", Hooks.on_replied),
    events.HookReturned: ("hooks", Hooks.on_returned),
    events.HookDisposed: ("hooks", Hooks.move_on),
}


def apply(body: Body, event: events.AnyEvent, is_new: bool) -> None:
    """Raises ReplayDivergenceError if the body did not do what the event records."""
    body.journal.move_past(event, is_new)
    part, handle = _HANDLERS[type(event)]
    try:
        handle(body if part is None else getattr(body, part), event)
    except Mismatch as mismatch:
        if body.slip is not None and not body.slip.has_begun:
            raise cannot_begin(body.journal.run_id, body.slip) from None
        raise diverged(body.journal.run_id, event, mismatch, _where(body, mismatch.site)) from None
    if (loop := body.journal.loop).ready or loop.refusal or body.journal.frozen:
        body.go_on()


def _where(body: Body, site: str | None) -> str:
    if site is None:
        return body.whereabouts()
    return f"at {sites.defined_at(body.workflow.function) if site == sites.UNKNOWN else site}"
