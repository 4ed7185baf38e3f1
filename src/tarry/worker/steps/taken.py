"""The steps that a worker has taken from the store, until the store has their outcomes."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from tarry.errors import StoreError, TarryError
from tarry.model import events, lines
from tarry.model.deaths import NO_DEATHS
from tarry.model.lines import DEFAULT_QUEUE, Route
from tarry.model.queued import QueuedCall
from tarry.runtime.specs import StepSpec
from tarry.runtime.steps import Call
from tarry.store import envelope, reading
from tarry.store.rows import Called, WorkRow
from tarry.store.rules.dispatch import FinishStep, Key
from tarry.store.store import pause_after
from tarry.worker.catalog import Catalog
from tarry.worker.residents import Residents
from tarry.worker.steps.attempt import Attempt
from tarry.worker.steps.dock import Seat
from tarry.worker.steps.gates import Gate
from tarry.worker.steps.outcomes import Stop
from tarry.worker.steps.runner import Runner
from tarry.worker.trouble import StoreTrouble

News = Sequence[events.AnyEvent]


class _Taken:
    """It stands for the attempt's place at its gate, so as to learn when that is free."""

    turnover = 0

    def __init__(
        self, row: WorkRow, gate: Gate | None, on_change: Callable[["_Taken"], None]
    ) -> None:
        self.row, self.gate, self._on_change = row, gate, on_change
        self.attempt: Attempt | None = None
        self.seat: Seat | None = None
        self.kept: Gate | None = None  # at which it still has its place, until its permit is free
        self.news: News | None = None
        self.is_reporting = self.is_reported = False
        self.failures = 0

    def give_back(self) -> None:
        if self.gate is not None:
            self.gate.turnover += 1
            # The next under its limit may be more urgent than all that wait for this place now.
            if self.gate.is_full and self.row.limit_line is not None:
                self.kept = self.gate
            else:
                self.gate.give_back()
            self.gate = None
            self._on_change(self)

    def end(self, news: News) -> None:
        if self.news is None:
            self.news = news
            self._on_change(self)


class TakenSteps:
    def __init__(
        self,
        runner: Runner,
        catalog: Catalog,
        residents: Residents,
        trouble: StoreTrouble,
        on_done: Callable[[], None],
        once_admitted: Callable[[Callable[[], None]], None],
    ) -> None:
        self._runner, self._store, self._catalog = runner, runner.store, catalog
        self._residents, self._trouble, self._on_done = residents, trouble, on_done
        self._once_admitted = once_admitted
        self.by_key: dict[Key, _Taken] = {}
        self._fetches: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def are_reported(self) -> bool:
        return all(each.is_reported for each in self.by_key.values())

    def begin(self, row: WorkRow, gate: Gate, seat: Seat | None, term: int) -> None:
        """It has one place at the gate, and was taken under that term of the lease."""
        if (earlier := self.by_key.get((row.run_id, row.name))) is not None:
            self.call_off(earlier, Called.OFF)  # the store has gone back
        taken, call = self._add(row, gate), row.call()
        taken.seat = seat
        if not call.arguments.startswith(envelope.MARK):
            return self._launch(taken, call, term)
        self._fetches.add(task := self._store.loop.create_task(self._fetch(taken, call, term)))
        task.add_done_callback(self._fetches.discard)

    def _add(self, row: WorkRow, gate: Gate | None) -> _Taken:
        taken = self.by_key[row.run_id, row.name] = _Taken(row, gate, self._report)
        return taken

    async def _fetch(self, taken: _Taken, call: QueuedCall, term: int) -> None:
        holder = events.StepStarted(0, 0, call.op, call.name, 0, call.arguments)
        try:
            (opened,) = await reading.opened(self._store, taken.row.run_id, [holder])
        except (TarryError, *envelope.DAMAGE):
            return self._give_back(taken, needs_body=True)
        call.arguments = getattr(opened, "arguments")  # noqa: B009
        self._launch(taken, call, term)

    def _launch(self, taken: _Taken, queued: QueuedCall, term: int) -> None:
        row, runner = taken.row, self._runner
        if runner.lease.is_draining or row.called or not runner.lease.is_held_since(term):
            return self._give_back(taken)
        if (call := self._resolve(row, queued)) is None:
            return self._give_back(taken, needs_body=True)
        call.starts, call.forgiven, call.cut_offs = queued.starts, queued.forgiven, queued.cut_offs
        call.started_at, call.tried_since = queued.started_at, queued.tried_since
        call.start(queued.attempt + 1, row.since)
        ended = partial(_on_outcome, taken)
        attempt = taken.attempt = Attempt(runner, call, taken, ended, row.since, queued.is_last)
        if taken.seat is not None:
            runner.dock.begin(taken.seat, row.since)
            attempt.seat = taken.seat
        attempt.launch(call, row.run_id, queued.run, f"{self._store.id} {row.name}")

    def _resolve(self, row: WorkRow, queued: QueuedCall) -> Call | None:
        route = Route.of(row.route)
        if route.queue == lines.BOUND:
            actor = self._residents.by_id.get(row.run_id)
            if actor is None or (own := actor.bound_step(queued.op)) is None:
                return None
            return Call(queued.op, queued.log, own.step, own.form, own.arguments)
        if (step := self._catalog.step_for(route, queued.step)) is None:
            return None
        # What another build queued, this one's code may not do: a replay will tell.
        is_in_doubt = route.queue == DEFAULT_QUEUE and queued.build != self._runner.lease.build
        if is_in_doubt and not _fits(step, queued):
            return None
        form = step.form_spelt(queued.spelling)
        return Call(queued.op, queued.log, step, form, queued.arguments)

    def _give_back(self, taken: _Taken, *, needs_body: bool = False) -> None:
        """Its start is committed, and it has not begun. That costs it no attempt."""
        call, now = taken.row.call(), self._store.clock.now()
        if taken.seat is not None:
            self._runner.dock.leave(taken.seat)
        taken.give_back()
        taken.end([events.StepRetrying(0, now, call.op, call.name, None, now, None, needs_body)])

    def disclaim(self, row: WorkRow, *, may_have_run: bool) -> None:
        """The store has it running here, and it is not."""
        taken, call, now = self._add(row, None), row.call(), self._store.clock.now()
        if not may_have_run:
            return self._give_back(taken)
        cut_offs = call.cut_offs.one_more(row.since, NO_DEATHS, now)
        taken.end([events.StepUnqueued(0, now, call.op, call.name, cut_offs=cut_offs)])

    @staticmethod
    def call_off(taken: _Taken, how: int) -> None:
        is_news, taken.row.called = how > taken.row.called, max(how, taken.row.called)
        if is_news and (attempt := taken.attempt) is not None:
            if how == Called.OFF:
                attempt.disown()
            if attempt.step.cancellable:
                attempt.stop(Stop.CANCELLED)

    def _report(self, taken: _Taken) -> None:
        goes_on = taken.gate is not None
        if taken.news is None or taken.is_reporting or (goes_on and taken.is_reported):
            return
        if not (self._is_closed or self._store.closed):
            taken.is_reporting = True
            request = FinishStep(self._store.id, taken.row, taken.news, goes_on)
            self._store.submit(request, partial(self._reported, taken, goes_on))

    def _reported(self, taken: _Taken, went_on: bool, answer: StoreError | None) -> None:
        taken.is_reporting = False
        if taken.kept is not None and not went_on:
            gate, taken.kept = taken.kept, None
            self._once_admitted(gate.give_back)
        if answer is not None:
            self._trouble.store_failed(answer)
            taken.failures += 1
            self._store.loop.call_later(pause_after(taken.failures), self._report, taken)
            return
        taken.is_reported, taken.news, taken.attempt = True, (), None
        if went_on:
            self._report(taken)
        elif self.by_key.get(key := (taken.row.run_id, taken.row.name)) is taken:
            del self.by_key[key]
        self._on_done()

    def close(self) -> None:
        """It writes nothing more."""
        self._is_closed = True
        for task in self._fetches:
            task.cancel()


def _on_outcome(taken: _Taken, attempt: Attempt) -> None:
    assert attempt.outcome is not None
    taken.end([attempt.outcome])


def _fits(step: StepSpec, queued: QueuedCall) -> bool:
    if step.is_in_class or step.signature.is_wrapped != (queued.spelling is not None):
        return False
    try:
        args, kwargs = step.form_spelt(queued.spelling).decode(queued.arguments)
    except Exception:
        return False
    return step.signature.is_wrapped or step.signature.binds(args, kwargs)
