"""A run whose workflow has a limit asks for its place before its body begins."""

from functools import partial

from tarry.codec import failures
from tarry.model import events
from tarry.runtime.specs import WorkflowSpec
from tarry.store.custody import Fence
from tarry.store.rows import RunRow
from tarry.store.rules.places import AskForPlace, has_place_under


def needs_a_place(run: RunRow) -> bool:
    """At the start of each log. One that was under way before there was a limit goes on without."""
    is_new = not (run.has_begun and run.applied)
    return is_new or run.extras().revived_at == (run.log, run.length)


def request_for(
    workflow: WorkflowSpec, run: RunRow, created: events.RunCreated
) -> AskForPlace | events.RunFailed | None:
    """None if it has its place, or if the arguments do not fit, which the body will report."""
    assert workflow.limit is not None
    try:
        named = workflow.signature.decode_named(created.arguments)
    except Exception:
        return None
    if not named.keys() >= {*workflow.signature.required()}:
        return None
    try:
        claim = workflow.limit.claim(partial(dict, named))
    except Exception as error:
        return events.failed(failures.capture(error))
    if has_place_under(run, claim):
        return None
    return AskForPlace(Fence.of(run), claim, workflow.manner_in(run.workflow), created.deadline)
