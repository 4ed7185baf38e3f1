"""The other workers, as this one last read them."""

from collections import Counter

from tarry.store.rows import WorkerRow


class Peers:
    def __init__(self) -> None:
        self.rows: list[WorkerRow] = []
        self._sharing: Counter[str] = Counter()
        self._turns: dict[str, int] = {}

    def update(self, rows: list[WorkerRow]) -> None:
        self.rows = rows
        taking_work = (row for row in rows if not row.draining)
        self._sharing = Counter(name for row in taking_work for name in row.workflow_names())

    def is_our_turn(self, workflow: str) -> bool:
        """For a new run. Each worker that has the workflow gets one in turn."""
        turn = (self._turns.get(workflow, 0) + 1) % (self._sharing.get(workflow, 0) + 1)
        self._turns[workflow] = turn
        return turn == 0
