"""Whether a turn needs a flush, and what goes in it. No I/O."""

from collections.abc import Sequence

from msgspec.structs import replace

from tarry.actors.run.inbox import Inbox
from tarry.model.choices import NO_CHOICES
from tarry.model.commands import CancelChildren, Closing, DisposeHook
from tarry.model.deaths import NO_DEATHS
from tarry.model.events import AnyEvent, RunContinued, RunFailed, StepCompleted
from tarry.model.inbox import Message
from tarry.runtime.machine import Output
from tarry.store.custody import Fence
from tarry.store.rows import Extras, RunRow
from tarry.store.rules.flush import Flush, Flushed

FINAL_DRAIN_TRIES = 8


class Committed:
    """What the store is known to have of a run."""

    __slots__ = ("_buffered", "_was_refused", "applied", "choices", "deaths", "fence", "state")

    def __init__(self, run: RunRow, extras: Extras | None) -> None:
        self.fence = Fence.of(run)
        self.choices = NO_CHOICES if extras is None else extras.choices()
        self.deaths = NO_DEATHS if extras is None else extras.deaths
        self._was_refused = extras is not None and bool(extras.stall or extras.refused_by)
        self._buffered, self.applied = run.buffered, run.applied
        self.state: bytes | None = None  # as far as this actor has written it

    def now_has(self, flush: Flush, answer: Flushed) -> None:
        self.fence, self._buffered = answer.fence, flush.buffered
        self.applied = flush.applied or self.applied
        self.choices, self._was_refused = flush.choices or self.choices, False
        self.state = flush.state or self.state

    def lacks_state(self, output: Output, inbox: Inbox) -> bool:
        """Whether something has changed that no event records."""
        return (
            inbox.first != self.fence.mail_taken
            or output.buffered < self._buffered  # senders may be waiting for that room
            or output.choices is not self.choices
            or self._was_refused
            or output.state not in (None, self.state)
        )


def next_flush(
    committed: Committed,
    output: Output,
    inbox: Inbox,
    taken: Sequence[Message],
    step_starts: list[AnyEvent],
    now: int,
) -> Flush | None:
    starts = [*output.timers, *step_starts] if output.timers else step_starts
    has_writes = output.facts or output.commands or starts or output.closing or output.misfits
    # Only the store can tell whether a payload came before a deadline that has passed.
    is_overdue = output.next_deadline is not None and output.next_deadline <= now
    if not (has_writes or inbox.is_behind or is_overdue or committed.lacks_state(output, inbox)):
        return None
    size = len(getattr(output.closing.ending, "result", b"")) if output.closing else 0
    if state := None if output.state == committed.state else output.state:
        size += len(state)
    for message in taken:
        size += message.size
    for fact in output.facts:
        size += len(fact.result) if type(fact) is StepCompleted else 0
    for start in step_starts:
        size += len(getattr(start, "arguments", None) or b"")
    deadline = output.next_deadline
    for timer in output.timers:
        deadline = min(timer.deadline, deadline or timer.deadline)
    return Flush(
        deadline=deadline,
        timers_set_at=output.timers[0].time if output.timers else None,
        fixed_timers=output.fixed_timers,
        size=size,
        state=state,
        fence=committed.fence,
        facts=output.facts,
        commands=output.commands,
        starts=[*output.given_up, *starts] if output.given_up else starts,
        closing=output.closing,
        taken=taken,
        taken_upto=inbox.first,
        wants_inbox=not inbox.messages,
        # A flush that only asks for the inbox then changes nothing, and needs no commit.
        applied=output.applied if has_writes else committed.applied,
        buffered=output.buffered,
        buffered_bytes=output.buffered_bytes,
        is_frozen=output.is_frozen if output.saw_cancel else None,
        unread_posts=output.unread_posts,
        # Every time, as the fence would not show that a store had lost them.
        choices=None if output.choices is NO_CHOICES else output.choices,
    )


def is_final_drain(flush: Flush) -> bool:
    """Whether it writes hook operations for a body that has returned or raised."""
    return (
        flush.closing is not None
        and not isinstance(flush.closing.ending, RunContinued)
        and any(type(each) is not CancelChildren for each in flush.commands)
    )


def without_hook_events(flush: Flush) -> Flush:
    """The same ending, which still logs the inbox and frees the claims of disposed hooks."""
    assert flush.closing is not None
    disposals = [each for each in flush.commands if type(each) is DisposeHook]
    disposed = [(each.token, each.hook_id) for each in disposals]
    posts = [*(post for each in disposals for post in each.posts), *flush.closing.posts]
    return replace(
        flush,
        commands=[each for each in flush.commands if type(each) is CancelChildren],
        closing=replace(flush.closing, disposed=disposed, posts=posts),
        buffered=flush.buffered + sum(each.untaken for each in disposals),
    )


def only_outcomes(fence: Fence, outcomes: Sequence[AnyEvent]) -> Flush:
    """If the body dies of them, the blame then falls on it, and not on steps that ended well."""
    size = sum(len(each.result) for each in outcomes if type(each) is StepCompleted)
    return Flush(fence=fence, facts=[*outcomes], taken_upto=fence.mail_taken, size=size)


def failure(fence: Fence, ending: RunFailed) -> Flush:
    """Fails a run whose body cannot be asked."""
    closing = Closing(ending, saw_cancel=True, hooks=None)
    return Flush(fence=fence, taken_upto=fence.mail_taken, closing=closing)
