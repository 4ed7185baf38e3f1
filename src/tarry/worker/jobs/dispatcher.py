"""The job that takes queued steps, as many as the worker can begin now."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from tarry.model import bounds, lines
from tarry.model.lines import Route
from tarry.store.rows import Called, WorkRow
from tarry.store.rules.dispatch import Key, TakeSteps
from tarry.store.waking.notices import EVERYONE, StoreInDoubt, WorkCalledOff, WorkQueued
from tarry.worker.catalog import Catalog
from tarry.worker.jobs.turns import Ends, Lines, Turns
from tarry.worker.jobs.wakeup import Wakeup
from tarry.worker.progress import Progress
from tarry.worker.steps.dock import Seat
from tarry.worker.steps.gates import Gate, Gates
from tarry.worker.steps.runner import Runner
from tarry.worker.steps.taken import TakenSteps

_RETRY_SECONDS = 0.005


class Dispatcher:
    """It waits at each gate as a run does, and chooses only once it has places there."""

    def __init__(
        self,
        runner: Runner,
        gates: Gates,
        catalog: Catalog,
        taken: TakenSteps,
        wakeup: Wakeup,
        progress: Progress,
    ) -> None:
        self._runner, self._gates, self._catalog, self._taken = runner, gates, catalog, taken
        self._store = store = runner.store
        self.wakeup, self._progress = wakeup, progress
        self._wake = partial(wakeup.now)
        self._turns = Turns(store, "work")
        self._routes: dict[str, Route] = {}
        self._edition = 0
        self._seats: dict[Key, tuple[Seat, Gate]] = {}  # of suspects that have yet to begin
        self._unanswered: set[Key] = set()  # it may have taken these, and has not begun them
        self._is_in_doubt = False
        self._checked_at = store.loop.time()
        store.switchboard.listen(WorkQueued, EVERYONE, lambda _: wakeup.now())
        store.switchboard.listen(WorkCalledOff, store.id, self._on_doubt)
        store.switchboard.listen(StoreInDoubt, EVERYONE, self._on_doubt)

    @property
    def is_taking(self) -> bool:
        return bool(self._unanswered)

    def _on_doubt(self, notice: object) -> None:
        self._is_in_doubt = True
        self.wakeup.now()

    async def serve(self) -> None:
        store = self._store
        while True:
            pause = store.backend.doorbell.poll_seconds
            is_time = self._taken.by_key and store.loop.time() >= self._checked_at + pause
            if self._is_in_doubt or self._unanswered or is_time:
                await self._check()
            chose, took = await self._take_some()
            took = took or bool(self._unanswered)
            if not took:
                self._progress.made()
                await self.wakeup.wait(_RETRY_SECONDS if chose else pause)

    async def _check(self) -> None:
        """Compares what it runs with what the store has it running."""
        store, taken = self._store, self._taken
        self._is_in_doubt, self._checked_at = False, store.loop.time()
        before = dict(taken.by_key)
        try:
            found = await store.rows(WorkRow, "work_of_worker", worker=store.id)
        except BaseException:
            self._is_in_doubt = True
            raise
        for row in found:
            if (own := before.pop(key := (row.run_id, row.name), None)) is None:
                taken.disclaim(row, may_have_run=key not in self._unanswered)
            else:
                taken.call_off(own, row.called)
        for own in before.values():
            taken.call_off(own, Called.OFF)
        self._unanswered.clear()

    async def _take_some(self) -> tuple[bool, bool]:
        """Whether it chose any, and whether it got any."""
        if self._edition != self._catalog.edition:
            self._routes = {route.line: route for route in self._catalog.routes(self._store.id)}
            self._edition = self._catalog.edition
        is_draining = self._runner.lease.is_draining
        waiting: dict[tuple[Gate, bool], dict[str, Ends]] = defaultdict(dict)
        for line, ends in ({} if is_draining else await self._turns.ends(self._routes)).items():
            route = self._routes[line]
            waiting[self._gates.of[route.slot], route.is_suspect][line] = ends
        await self._seat({gate: each for (gate, is_suspect), each in waiting.items() if is_suspect})
        chose = took = False
        priorities = {gate: _priority(waiting[gate, False]) for gate in self._gates.of.values()}
        # They share the slots, so one with less urgent work stands back.
        top = min(each for gate, each in priorities.items() if gate.lacks_only_slots)
        for gate in sorted(priorities, key=priorities.__getitem__, reverse=True):
            if top < priorities[gate] < lines.PAST:
                gate.take(self._wake, 0)
                continue
            chosen, taken = await self._fill(gate, waiting[gate, False])
            chose, took = chose or bool(chosen), took or bool(taken)
        return chose, took

    async def _fill(self, gate: Gate, waiting: Lines) -> tuple[int, int]:
        dock = self._runner.dock
        keys = [key for key, (seat, at) in self._seats.items() if seat.is_given and at is gate]
        if dock.is_barring:
            dock.when_open(self._wake)
            waiting = {}
        wanted = bounds.TAKE_STEPS if waiting else len(keys) or int(gate.is_congested)
        if not (places := gate.take(self._wake, wanted)):
            return 0, 0
        gate.take(self._wake, 0)
        rows: list[WorkRow] = []
        try:
            keys = keys[:places]
            if waiting and len(keys) < places:
                chosen = await self._turns.next(gate, waiting, places - len(keys))
                keys += map(lines.key_in, chosen)
            elif not waiting:
                gate.is_congested = False
            rows = (
                await self._take(gate, keys) if keys and not self._runner.lease.is_draining else []
            )
        finally:
            gate.give_back(places - len(rows))
        return len(keys) or len(waiting), len(rows)

    async def _take(self, gate: Gate, keys: list[Key]) -> list[WorkRow]:
        request, term = (
            TakeSteps(self._store.id, keys, self._catalog.is_outdated),
            self._runner.lease.term,
        )
        self._unanswered.update(keys)
        rows = await self._store.call(request)
        if not request.repeated:
            self._unanswered.difference_update(keys)
        for row in rows:
            seat, _ = self._seats.pop((row.run_id, row.name), (None, None))
            self._taken.begin(row, gate, seat, term)
        self._leave_seats(keys)
        return rows

    async def _seat(self, suspects: dict[Gate, dict[str, Ends]]) -> None:
        """Asks the dock for the first of them, which is as many as it seats at once."""
        found: dict[Key, Gate] = {}
        for gate, waiting in suspects.items():
            places = await Turns(self._store, "work").next(gate, waiting, bounds.TAKE_STEPS)
            found |= dict.fromkeys(map(lines.key_in, places), gate)
        self._leave_seats([k for k, (s, _) in self._seats.items() if s.is_left or k not in found])
        new = [key for key in found if key not in self._seats]
        reads = [
            self._store.rows(WorkRow, "work", run_id=run_id, name=name) for run_id, name in new
        ]
        for key, rows in zip(new, await asyncio.gather(*reads) if reads else (), strict=True):
            for row in rows:
                seat = Seat(key[0], row.call().cut_offs, self._wake)
                self._seats[key] = seat, found[key]
                self._runner.dock.ask(seat)

    def _leave_seats(self, keys: Iterable[Key]) -> None:
        for key in keys if self._seats else ():
            if key in self._seats:
                self._runner.dock.leave(self._seats.pop(key)[0])


def _priority(waiting: Lines) -> str:
    return min((ends.first[: lines.PRIORITY_END] for ends in waiting.values()), default=lines.PAST)
