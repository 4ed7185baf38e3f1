"""One run as a machine: events go in by `advance`, and an `Output` comes out. It does no I/O."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from msgspec import Struct

from tarry.model import bounds, events
from tarry.model.choices import NO_CHOICES, Choices
from tarry.model.commands import Closing, Command, MakeCall
from tarry.model.events import AnyEvent
from tarry.model.inbox import Message
from tarry.runtime import handlers
from tarry.runtime.body import Body
from tarry.runtime.hooks import TokenMaker
from tarry.runtime.loop import internals
from tarry.runtime.specs import WorkflowSpec
from tarry.runtime.steps import StepCall


class News(Struct, gc=False):
    """What has happened to a run, and is not yet in its log."""

    clock: Callable[[], int]
    messages: Iterable[Message]  # the front of the inbox
    complete_at: int  # every message accepted before this time is among those, or in the log
    has_cancel: bool  # further back in the inbox, perhaps
    outcomes: Iterable[AnyEvent]  # of attempts at steps, in the order that they ended
    cancel: events.CancelRequested | None = None  # one that goes ahead of everything else


class Output(Struct, gc=False):
    """Where the body stands, and after `News` also what it wants written."""

    created: events.RunCreated
    started_at: int
    applied: int  # events, the `facts` included
    is_finished: bool
    is_frozen: bool  # a cancel waits for the running steps, and no other may start
    open_steps: Mapping[int, StepCall]
    asked_about: Container[str]  # ids of hooks whose conflict the body expects
    # The rest is filled in after `News` only, as nothing is written until a log is fully checked.
    messages_taken: int = 0
    outcomes_taken: int = 0
    facts: list[AnyEvent] = []
    commands: list[Command] = []
    timers: list[AnyEvent] = []
    closing: Closing | None = None
    changed_steps: Sequence[StepCall] = ()  # that need an attempt, or that the body gave up
    conflicts: Sequence[events.HookConflict] = ()
    next_deadline: int | None = None
    buffered: int = 0
    buffered_bytes: int = 0
    choices: Choices = NO_CHOICES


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
        self._body = Body(
            workflow,
            run_id,
            created,
            stored=stored,
            applied=applied,
            choices=choices,
            make_token=make_token,
        )
        self._facts: list[AnyEvent] = []

    def advance(self, given: Iterable[AnyEvent] | News) -> Output:
        """Applies the log's next committed events, from its first on, or else news.

        Raises ReplayDivergenceError if the body does not do what the log records.
        """
        if isinstance(given, News):
            return self._take_in(given)
        for event in given:
            handlers.apply(self._body, event, False)
        return self._standing()

    def drop(self) -> None:
        """Unwinds the body, which records nothing. The machine is of no use after this."""
        self._body.drop()

    def _standing(self) -> Output:
        body = self._body
        journal = body.journal
        return Output(
            body.created,
            journal.started_at,
            journal.position,
            is_finished=journal.finished,
            is_frozen=journal.frozen,
            open_steps=body.steps.open,
            asked_about=body.hooks.tally.asked_about,
        )

    def _take_in(self, news: News) -> Output:
        body = self._body
        journal, tally = body.journal, body.hooks.tally
        if journal.format < events.FORMAT:
            # With the time of the latest event, so that the workflow's clock does not move.
            self._record(events.FormatChanged(0, journal.now, events.FORMAT))
        if not journal.has_started:
            self._record(events.RunStarted(0, news.clock()))
        if news.cancel is not None:
            self._admit(news.cancel)
        taken = self._merge(news)
        output = self._standing()
        output.messages_taken, output.outcomes_taken = taken
        output.facts, self._facts = self._facts, []
        output.commands = journal.take_owed()
        if journal.finished:
            output.commands = [each for each in output.commands if type(each) is not MakeCall]
            output.closing = self._closing()
        else:
            output.timers = body.timers.take_unwritten(news.clock)
        output.changed_steps = body.steps.take_changed()
        output.conflicts = body.hooks.take_conflicts()
        output.next_deadline = self._next_deadline()
        output.buffered, output.buffered_bytes = tally.buffered, tally.buffered_bytes
        output.choices = body.choices.made
        return output

    def _merge(self, news: News) -> tuple[int, int]:
        """Applies messages, outcomes and timers as they happened. Counts those taken."""
        journal, messages, outcomes = self._body.journal, iter(news.messages), iter(news.outcomes)
        message, outcome = next(messages, None), next(outcomes, None)
        messages_taken = outcomes_taken = 0
        while not journal.finished:
            deadline = self._next_deadline()
            if (
                message is not None
                and (outcome is None or message.accepted_at <= outcome.time)
                and not self._has_read_far_enough(news, deadline)
            ):
                if deadline is not None and deadline <= message.accepted_at:
                    self._fire(deadline)
                else:
                    self._admit(message.event)
                    message, messages_taken = next(messages, None), messages_taken + 1
            elif outcome is not None and (deadline is None or outcome.time < deadline):
                self._record(outcome)
                outcome, outcomes_taken = next(outcomes, None), outcomes_taken + 1
            # A timer fires only once it is certain that no message was accepted before it.
            elif deadline is not None and deadline <= (
                news.complete_at if message is None else message.accepted_at
            ):
                self._fire(deadline)
            else:
                break
        return messages_taken, outcomes_taken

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
        ending = body.ending
        assert ending is not None
        live = [hook for hook in body.hooks.live.values() if not hook.disposed]
        closing = Closing(
            ending,
            saw_cancel=body.journal.cancel is not None,
            hooks=[(hook.token, hook.hook_id) for hook in live],
        )
        if isinstance(ending, events.RunContinued):
            closing.created = body.created
            closing.carry = {
                hook.hook_id: [event for event, _ in hook.buffer]
                for hook in live
                if not hook.is_generated
            }
        return closing
