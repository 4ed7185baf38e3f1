"""Lifecycle logs. They name things and never quote them: no payload, result, token or message."""

import json
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, MutableMapping
from functools import cache
from operator import attrgetter
from typing import Any

from tarry.model import events
from tarry.model.ids import short_hash

_stdlib = logging.getLogger("tarry")
_LEVELS: dict[type, int] = {
    events.StepQueued: logging.DEBUG,
    events.StepStarted: logging.DEBUG,
    events.WaitCancelled: logging.DEBUG,
    events.StepRetrying: logging.WARNING,
    events.StepFailed: logging.WARNING,
    events.RunFailed: logging.ERROR,
}


def _uses_structlog() -> bool:
    # structlog is slow to import, and an application that configures it has imported it.
    configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return bool(configured and configured())


def _render(logger: Any, method: str, fields: MutableMapping[str, Any]) -> Any:
    failure = fields.pop("exc_info", None)
    event = str(fields.pop("event"))
    words = [event if event.isprintable() else json.dumps(event)]
    words += [f"{key}={value!r}" for key, value in fields.items()]
    return (" ".join(words),), {"exc_info": failure}


@cache
def _through_stdlib() -> Any:
    import structlog

    stdlib = structlog.stdlib
    steps: Any = [stdlib.filter_by_level, stdlib.PositionalArgumentsFormatter(), _render]
    return stdlib.BoundLogger(_stdlib, steps, {})


def get_logger() -> Any:
    """The application's structlog set-up if it has one, else its standard logging set-up."""
    if _uses_structlog():
        return sys.modules["structlog"].get_logger("tarry").bind()
    return _through_stdlib()


def warn(event: str, **fields: Any) -> None:
    get_logger().warning(event, **fields)


def error(event: str, failure: BaseException, **fields: Any) -> None:
    """Only its class and frames: a message may quote a value, and a renderer may show locals."""
    frames = "".join(traceback.format_tb(failure.__traceback__))
    get_logger().error(event, error=type(failure).__name__, traceback=frames, **fields)


def log_events(committed: Iterable[tuple[str, str, list[events.AnyEvent]]]) -> None:
    """One line for each event of each (run id, workflow, events)."""
    verbose = _stdlib.isEnabledFor(logging.INFO) or _uses_structlog()
    logger = get_logger() if verbose else None
    for run_id, workflow, batch in committed:
        for event in batch:
            # A conflict's level depends on what the body does next, so its run logs it.
            if verbose:
                if type(event) is not events.HookConflict:
                    log_event(logger, run_id, workflow, event)
            elif type(event) in _WARNS and _WARNS[type(event)](event):
                log_event(get_logger(), run_id, workflow, event)


# For each type of event that may be worth a warning: whether one is.
_WARNS: dict[type, Callable[[Any], object]] = {
    events.HookReceived: lambda event: event.fits is False,
    events.RunCancelled: lambda event: event.untaken or event.failure,
    **dict.fromkeys(
        (events.HookDisposed, events.RunCompleted, events.RunContinued), attrgetter("untaken")
    ),
    **dict.fromkeys(
        (events.StepRetrying, events.StepFailed, events.RunFailed), attrgetter("failure")
    ),
}


def _was_skipped(event: events.AnyEvent) -> bool:
    return isinstance(event, events.HookReceived) and event.skipped


def log_event(
    logger: Any, run_id: str, workflow: str, event: events.AnyEvent, level: int | None = None
) -> None:
    fields: dict[str, Any] = {"run_id": run_id, "workflow": workflow}
    if isinstance(event, events.HookLifeEvent):
        fields |= {"hook_id": event.hook_id, "token_hash": short_hash(event.token)}
    elif step := not isinstance(event, events.CallMade) and getattr(event, "name", None):
        fields["step"] = step
    details = dict(fields)
    if failure := getattr(event, "failure", None):
        details["error"] = failure.short_name
    if isinstance(event, events.RunFailed):
        details["error_code"] = event.code
    if isinstance(event, events.HookConflict):
        details["conflicting_run_id"] = event.conflicting_run_id
    if level is None:
        usual = logging.WARNING if isinstance(event, events.RunEnded) else logging.INFO
        level = _LEVELS.get(type(event), usual if failure else logging.INFO)
    if isinstance(event, events.StepRetrying) and not failure:
        level = logging.INFO
    getattr(logger, logging.getLevelName(level).lower())(event.type, **details)
    if untaken := getattr(event, "untaken", 0):
        logger.warning("payloads_not_taken", count=untaken, **fields)
    if _was_skipped(event):
        logger.warning("payload_skipped", cause="it does not fit the hook's type", **fields)
