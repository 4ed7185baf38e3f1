"""One run as a machine: events go in by `advance`, and an `Output` comes out. It does no I/O."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from tarry.model import bounds, events
from tarry.model.choices import NO_CHOICES, Choices
from tarry.model.commands import Closing, Command, MakeCall
from tarry.model.events import AnyEvent
from tarry.model.inbox import Message
from tarry.runtime import handlers
from tarry.runtime.body import Body
from tarry.runtime.hooks import TokenMaker
from tarry.runtime.loop import internals, threads
from tarry.runtime.misfits import Misfit
from tarry.runtime.slips import Slip
from tarry.runtime.specs import WorkflowSpec
from tarry.runtime.steps import StepCall


class News(Struct, gc=False):
    """What has happened to a run, and is not yet in its log."""

    clock: Callable[[], int]
    messages: Collection[Message]  # the front of the inbox
    complete_at: int  # every message accepted before this time is among those, or in the log
    has_cancel: bool  # further back in the inbox, perhaps
    outcomes: Collection[AnyEvent]  # of attempts at steps, in the order that they ended
    cancel: events.CancelRequested | None = None  # one that goes ahead of everything else


class Output(Struct, gc=False):
    """Where the body stands, and after `News` also what it wants written."""

    created: events.RunCreated
    open_steps: Mapping[int, StepCall]
    bound_steps: Mapping[int, StepCall]  # those that are queued, and need this body
    asked_about: Container[str]  # ids of hooks whose conflict the body expects
    started_at: int = 0
    applied: int = 0  # events, the `facts` included
    is_finished: bool = False
    is_frozen: bool = False  # a cancel waits for the running steps, and no other may start
    saw_cancel: bool = False
    slip: Slip | None = None  # what it finished with
    # The rest is filled in after `News` only, as nothing is written until a log is fully checked.
    messages_taken: int = 0
    outcomes_taken: int = 0
    facts: Sequence[AnyEvent] = ()
    commands: Sequence[Command] = ()
    timers: Sequence[events.WaitCreated] = ()
    fixed_timers: Collection[int] = ()  # the operations of those that are set for a moment
    given_up: Sequence[AnyEvent] = ()  # for the log, if there is to be a flush anyway
    closing: Closing | None = None
    changed_steps: Sequence[StepCall] = ()  # that need an attempt, or that the body gave up
    conflicts: Sequence[events.HookConflict] = ()
    misfits: Sequence[Misfit] = ()
    next_deadline: int | None = None
    buffered: int = 0
    buffered_bytes: int = 0
    unread_posts: dict[str, int] | None = None  # among those, by the id of the hook
    choices: Choices = NO_CHOICES
    state: bytes | None = None  # the latest that it has set


class Machine:
    """Owns one run's body, and fixes the order in which things happen to it.

    A live run is a replay of a log that is still growing: committed events and news go through the
    same handlers. Given the same log it reaches the same state, in any process and with no store.
    Call it from a plain loop callback, as a body's tasks cannot be stepped from inside a task.
    """

    __slots__ = ("_body", "_facts")

    def __init__(
        self,
        workflow: WorkflowSpec,
        run_id: str,
        created: events.RunCreated,
        *,
        make_token: TokenMaker,
        stored: int,
        applied: int = 0,
        choices: Choices = NO_CHOICES,
    ) -> None:
        """The log has `stored` events, and an earlier machine ran on the first `applied`."""
        internals.check()
        threads.guard()
        self._body = Body(workflow, run_id, created, stored, applied, choices, make_token)
        self._facts: list[AnyEvent] = []

    def advance(self, given: Iterable[AnyEvent] | News) -> Output:
        """Applies the log's next committed events, from its first on, or else news.

        Raises ReplayDivergenceError if the body does not do what the log records.
        """
        body = self._body
        journal = body.journal
        output = Output(
            body.created, body.steps.open, body.steps.bound, body.hooks.tally.asked_about
        )
        journal.loop.is_attended = True
        try:
            if isinstance(given, News):
                self._take_in(given, output)
            else:
                for event in given:
                    handlers.apply(body, event, False)
        finally:
            journal.loop.is_attended = False
        output.started_at, output.applied = journal.started_at, journal.position
        if journal.finished or journal.cancel is not None:
            output.saw_cancel = journal.cancel is not None
            output.is_finished, output.is_frozen = journal.finished, journal.frozen
            output.slip = body.slip
        return output

    def payload_shapes(self) -> dict[str, str]:
        """Of the class that each hook now has, by the hook's id, while it takes payloads."""
        hooks = self._body.hooks.live.values()
        return {hook.hook_id: hook.shape for hook in hooks if hook.shape and not hook.disposed}

    def drop(self) -> None:
        """Unwinds the body, which records nothing. The machine is of no use after this."""
        self._body.drop()

    def _take_in(self, news: News, output: Output) -> None:
        body = self._body
        journal, tally = body.journal, body.hooks.tally
        output.facts = self._facts = []
        if journal.format < events.FORMAT:
            # With the time of the latest event, so that the workflow's clock does not move.
            self._record(events.FormatChanged(0, journal.now, events.FORMAT))
        if not journal.has_started:
            self._record(events.RunStarted(0, news.clock()))
        if news.cancel is not None:
            self._admit(news.cancel)
        if news.outcomes or news.messages or body.timers.deadlines or body.created.deadline:
            self._merge(news, output)
        if journal.owed:
            output.commands = journal.take_owed()
            tally.wanting_more.clear()
        if journal.finished:
            output.commands = [each for each in output.commands if type(each) is not MakeCall]
            output.closing = self._closing()
        else:
            if body.timers.unwritten:
                output.timers, output.fixed_timers = body.timers.take_unwritten(news.clock())
            if journal.given_up:
                now, given_up = news.clock(), journal.given_up.values()
                known = (each for each in given_up if not body.steps.may_have_begun(each.op))
                output.given_up = [replace(each, time=now) for each in known]
        if body.steps.changed:
            output.changed_steps = body.steps.take_changed()
        if body.hooks.conflicts:
            output.conflicts = body.hooks.take_conflicts()
        if body.hooks.misfits:
            output.misfits = body.hooks.take_misfits()
        if tally.buffered:
            output.buffered, output.buffered_bytes = tally.buffered, tally.buffered_bytes
            output.unread_posts = tally.unread_posts.copy() or None
        output.choices, output.state = body.choices.made, body.state

    def _merge(self, news: News, output: Output) -> None:
        """Applies messages, outcomes and timers in the order that they happened."""
        body = self._body
        journal, messages, outcomes = body.journal, iter(news.messages), iter(news.outcomes)
        message, outcome = next(messages, None), next(outcomes, None)
        while not journal.finished:
            has_deadlines = body.timers.deadlines or body.created.deadline is not None
            output.next_deadline = deadline = self._next_deadline() if has_deadlines else None
            if (
                message is not None
                and (outcome is None or message.accepted_at <= outcome.time)
                and not self._has_read_far_enough(news, deadline)
            ):
                if deadline is not None and deadline <= message.accepted_at:
                    self._fire(deadline)
                else:
                    self._admit(message.event)
                    message = next(messages, None)
                    output.messages_taken += 1
            elif outcome is not None and (deadline is None or outcome.time < deadline):
                self._record(outcome)
                outcome = next(outcomes, None)
                output.outcomes_taken += 1
            # A timer fires only once it is certain that no message was accepted before it.
            elif (
                deadline is not None
                and not body.hooks.tally.wanting_more
                and deadline <= (news.complete_at if message is None else message.accepted_at)
            ):
                self._fire(deadline)
            else:
                break

    def _has_read_far_enough(self, news: News, deadline: int | None) -> bool:
        """Whether to leave further messages in the inbox for now.

        There they take no memory, and continue_as_new need not copy them. That is safe only if they
        can be nothing but more payloads for a hook that has plenty, and a step will end and bring
        the body back for them.
        """
        body = self._body
        return (
            body.hooks.tally.buffered >= bounds.READ_AHEAD
            and len(body.hooks.live) == 1
            and body.steps.has_work
            and not (body.calls.awaited or news.has_cancel)
            and (deadline is None or deadline > news.clock())
        )

    def _record(self, event: AnyEvent) -> None:
        self._facts.append(event)
        handlers.apply(self._body, event, True)

    def _admit(self, message: AnyEvent) -> None:
        """Records a message, unless the log has no more use for it."""
        if type(message) is events.CancelRequested and self._body.journal.cancel is not None:
            return
        if type(message) is not events.AwaitedRunEnded or self._body.calls.waits_for(message):
            self._record(message)

    def _next_deadline(self) -> int | None:
        """Of the first timer, or of the run's own time limit."""
        body = self._body
        limit = body.created.deadline if body.journal.cancel is None else None
        timer = body.timers.earliest()
        return timer[0] if timer and (limit is None or timer[0] <= limit) else limit

    def _fire(self, deadline: int) -> None:
        timer = self._body.timers.earliest()
        if timer and timer[0] == deadline:
            self._record(events.WaitCompleted(0, deadline, timer[1]))
        else:
            self._record(events.CancelRequested(0, deadline, "it reached its time limit"))

    def _closing(self) -> Closing:
        body = self._body
        ending, tally = body.ending, body.hooks.tally
        assert ending is not None
        live = [hook for hook in body.hooks.live.values() if not hook.disposed]
        closing = Closing(
            ending,
            saw_cancel=body.journal.cancel is not None,
            hooks=[(hook.token, hook.hook_id) for hook in live],
            took_from=tally.took_from,
        )
        if tally.buffered:
            untaken = [event for hook in live for event, _ in hook.buffer]
            untaken += tally.strays.all() if tally.strays else ()
            closing.posts = [event for event in untaken if event.post is not None]
        if isinstance(ending, events.RunContinued):
            closing.created = body.created
            closing.carry = {
                hook.hook_id: [event for event, _ in hook.buffer]
                for hook in live
                if not hook.is_generated
            }
            if tally.strays is not None:
                closing.carry[""] = tally.strays.all()
        return closing
