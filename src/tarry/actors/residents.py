"""The runs that a worker has in memory, and which of them go when there are too many."""

from collections import OrderedDict
from collections.abc import Callable

from tarry.actors.run import RunActor
from tarry.model import bounds


class Residents:
    def __init__(self, most_idle: int, on_room: Callable[[], None]) -> None:
        self.by_id: dict[str, RunActor] = {}
        self._most_idle = most_idle
        self._on_room = on_room
        self._idle: OrderedDict[RunActor, None] = OrderedDict()
        self._queued: OrderedDict[RunActor, None] = OrderedDict()

    @property
    def active(self) -> int:
        return len(self.by_id) - len(self._idle) - len(self._queued)

    def add(self, actor: RunActor) -> RunActor:
        if earlier := self.by_id.get(actor.run_id):  # the run went away and came back
            earlier.leave()
        self.by_id[actor.run_id] = actor
        return actor

    def working(self, actor: RunActor) -> None:
        self._idle.pop(actor, None)
        self._queued.pop(actor, None)

    def resting(self, actor: RunActor, *, queued: bool) -> None:
        resting, most = (
            (self._queued, bounds.QUEUED_RUNS) if queued else (self._idle, self._most_idle)
        )
        resting[actor] = None
        if len(resting) > most:
            resting.popitem(last=queued)[0].release()
        self._on_room()

    def remove(self, actor: RunActor) -> None:
        self.working(actor)
        del self.by_id[actor.run_id]
        self._on_room()
