"""The runs that a worker has in memory, and which of them go when there are too many."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping

from tarry.actors.run.actor import RunActor
from tarry.actors.run.ports import Resident
from tarry.model import bounds
from tarry.runtime.specs import WorkflowSpec
from tarry.store.custody import Taken
from tarry.store.waking.notices import RunAlert
from tarry.worker.lease import Lease
from tarry.worker.progress import Progress
from tarry.worker.settings import Settings

# A body that waits for many steps is large, and goes once its replay would cost 1% of its rest.
_MANY_STEPS = 8
_LEAST_REST_SECONDS, _REST_SECONDS_A_STEP = 3.0, 0.01


class Residents:
    """Makes the run actors, routes notices to them, and evicts those that rest longest."""

    def __init__(
        self,
        workflows: Mapping[str, WorkflowSpec],
        settings: Settings,
        lease: Lease,
        progress: Progress,
        make_actor: Callable[[str], RunActor],
    ) -> None:
        self.by_id: dict[str, RunActor] = {}
        self.keeps_bodies = settings.max_resident > 0
        self._workflows = workflows
        self._lease = lease
        self._progress = progress
        self._make_actor = make_actor
        self._most_idle = settings.max_resident
        self._most_busy = 2 * settings.max_steps + 8
        self._idle: OrderedDict[Resident, None] = OrderedDict()
        # Those whose bodies a queued step needs crowd out neither idle runs nor busy ones.
        self._queued: OrderedDict[Resident, None] = OrderedDict()
        self._large: dict[Resident, asyncio.TimerHandle] = {}

    @property
    def is_draining(self) -> bool:
        return self._lease.is_draining

    @property
    def busy(self) -> int:
        return len(self.by_id) - len(self._idle) - len(self._queued)

    @property
    def room(self) -> int:
        """How many more runs the worker can work on."""
        return 0 if self._lease.is_draining else self._most_busy - self.busy

    @property
    def spare_room(self) -> int:
        """For work that can wait."""
        return self.room - self._most_busy // 2

    def on_alert(self, alert: RunAlert) -> None:
        if isinstance(alert.news, Taken):
            self.take_in(alert.news)
        else:
            (self.by_id.get(alert.run_id) or self._add(alert.run_id)).alert(
                alert.news, alert.log_end
            )

    def take_in(self, taken: Taken) -> None:
        if earlier := self.by_id.get(taken.run.id):  # the run went away and came back
            earlier.dismiss()
        self._add(taken.run.id).begin(taken)

    def _add(self, run_id: str) -> RunActor:
        actor = self.by_id[run_id] = self._make_actor(run_id)
        return actor

    # For the actors.

    def workflow_for(self, name: str, *, is_arriving: bool) -> WorkflowSpec | None:
        if is_arriving and (self._lease.is_draining or self.room < 0):
            return None
        workflow = self._workflows.get(name)
        while workflow is not None and workflow.replaced_by is not None:
            workflow = workflow.replaced_by
        return workflow

    def working(self, actor: Resident) -> None:
        self._idle.pop(actor, None)
        self._queued.pop(actor, None)
        if self._large and (timer := self._large.pop(actor, None)):
            timer.cancel()

    def resting(self, actor: Resident, open_steps: int, *, is_needed: bool) -> None:
        if open_steps >= _MANY_STEPS and not is_needed:
            seconds = max(_LEAST_REST_SECONDS, open_steps * _REST_SECONDS_A_STEP)
            self._large[actor] = asyncio.get_running_loop().call_later(seconds, actor.evict)
        resting = self._queued if is_needed else self._idle
        resting[actor] = None
        if len(resting) > (bounds.QUEUED_RUNS if is_needed else self._most_idle):
            resting.popitem(last=False)[0].evict()
        self._progress.made()

    def left(self, actor: Resident) -> None:
        self.working(actor)
        del self.by_id[actor.run_id]
        self._progress.made()
