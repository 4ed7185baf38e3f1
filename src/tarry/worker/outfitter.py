"""Adds to a request what only the worker knows."""

from collections.abc import Container

from tarry.codec import shapes
from tarry.model.commands import CreateHook, MakeCall
from tarry.store.rules.flush import Flush
from tarry.store.rules.sending import SaveShape, Send
from tarry.store.rules.starting import Start
from tarry.store.store import Store
from tarry.store.waking.notices import EVERYONE, StoreInDoubt
from tarry.worker.peers import Peers
from tarry.worker.residents import Residents


class Outfitter:
    def __init__(
        self, store: Store, workflows: Container[str], residents: Residents, peers: Peers
    ) -> None:
        self._store = store
        self._workflows = workflows
        self._residents = residents
        self._peers = peers
        self._saved_shapes: set[str] = set()
        store.switchboard.listen(StoreInDoubt, EVERYONE, lambda _: self._saved_shapes.clear())

    def place(self, start: Start, on_their_way: int = 0) -> None:
        start.owner = self.owner_for(start.run.workflow, on_their_way)

    def owner_for(self, workflow: str, on_their_way: int) -> str | None:
        """A new run comes straight to this worker, if it has room and it is its turn."""
        is_able = workflow in self._workflows and self._residents.room > on_their_way
        return self._store.id if is_able and self._peers.is_our_turn(workflow) else None

    def outfit(self, flush: Flush, trace: str | None) -> None:
        telemetry, run_id = self._store.telemetry, flush.fence.run_id
        placed = 0
        for command in flush.commands:
            if type(command) is CreateHook and command.shape not in self._saved_shapes:
                self._save_shape(command.shape)
            elif type(command) is MakeCall and isinstance(call := command.call, Start):
                self.place(call, placed)
                placed += call.owner is not None
                if telemetry is not None:
                    with telemetry.starting(call.run, telemetry.of_run(run_id, trace)):
                        pass
            elif type(command) is MakeCall and isinstance(call, Send) and telemetry is not None:
                with telemetry.sending(call.token, telemetry.of_run(run_id, trace)) as span:
                    call.join_trace(span)

    def _save_shape(self, shape: str) -> None:
        def saved(answer: object) -> None:
            if isinstance(answer, Exception):
                self._saved_shapes.discard(shape)

        self._saved_shapes.add(shape)
        self._store.submit(SaveShape(shape, shapes.SCHEMAS[shape]), saved)
