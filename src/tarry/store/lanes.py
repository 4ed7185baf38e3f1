"""Queues of requests, and how their batches are formed. No I/O.

Each lane has one batch in the store at a time. A distant store has three, so that neither a search
for work nor a large value holds up the other commits.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection
from itertools import groupby
from typing import Any

from tarry.model import bounds
from tarry.store.tx.request import Request

# Gets the answer, or the exception that stands for it.
Callback = Callable[[Any], None]
Batch = list[tuple[Request[Any], Callback]]
MAIN, SEARCHING, HEAVY = "main", "searching", "heavy"
_MOST_LOCKED_BATCHES = 32


class Lane:
    def __init__(self, name: str) -> None:
        self.name = name
        self.queue: deque[tuple[Request[Any], Callback]] = deque()
        self.halves: list[Batch] = []  # of a batch that was refused; the last goes first
        self.is_busy = self.begins_a_burst = False
        self.locked_batches = 0  # that are yet to be decided under locks, without a try
        self._penalty = 0

    def next_batch(self) -> tuple[Batch, int]:
        """With its size."""
        queue, most = self.queue, bounds.BATCH_REQUESTS
        # Other processes then begin on the first half, and are not all idle together from then on.
        if self.begins_a_burst and len(queue) >= bounds.HALVED_REQUESTS:
            most = min(most, len(queue) // 2)
        self.begins_a_burst = False
        batch: Batch = [queue.popleft()]
        size = batch[0][0].size
        while queue and len(batch) < most and size < bounds.BATCH_BYTES:
            batch.append(entry := queue.popleft())
            size += entry[0].size
        return batch, size

    def keep_leases_light(self, batch: Batch) -> None:
        """Cuts the batch short, so that no lease is locked while much is uploaded."""
        if sum(request.size for request, _ in batch) > bounds.LIGHT_BATCH_BYTES:
            _, alike = next(groupby(batch, lambda each: each[0].locks_a_lease))
            count = len([*alike])
            self.put_back(batch[count:])
            del batch[count:]

    def put_back(self, batch: Batch) -> None:
        self.queue.extendleft(reversed(batch))

    def split(self, batch: Batch) -> None:
        self.halves += batch[len(batch) // 2 :], batch[: len(batch) // 2]

    def take_halves(self) -> Batch:
        halves, self.halves = self.halves, []
        return [entry for half in reversed(halves) for entry in half]

    def note_try(self, *, was_outrun: bool) -> None:
        """While other writers keep coming between a look and a write, it tries less often."""
        if was_outrun:
            self.locked_batches = self._penalty
            self._penalty = min(2 * self._penalty + 1, _MOST_LOCKED_BATCHES)
        else:
            self._penalty //= 2


class HeavyLane(Lane):
    """For what is slow to send or fetch, and for all that must stay behind it."""

    def __init__(self) -> None:
        super().__init__(HEAVY)
        self.subjects: Counter[str] = Counter()  # of the requests here, until they are answered

    def take_from(self, main: Lane, batch: Batch, slow: Collection[str] = ()) -> Batch:
        """Gives what is left. A request that must also stay behind one of those is put back."""
        left: Batch = []
        later: Batch = []
        ahead: set[str] = set()
        behind: set[str] = set()
        for entry in batch:
            subjects = {*entry[0].subjects()}
            is_heavy = entry[0].size > bounds.LIGHT_BATCH_BYTES or not subjects.isdisjoint(slow)
            is_heavy = is_heavy or any(map(self.subjects.__contains__, subjects))
            if not behind.isdisjoint(subjects) or (is_heavy and not ahead.isdisjoint(subjects)):
                later.append(entry)
                behind |= subjects
            elif is_heavy:
                self.queue.append(entry)
                self.subjects.update(subjects)
            else:
                left.append(entry)
                ahead |= subjects
        main.put_back(later)
        return left

    def release(self, batch: Batch) -> None:
        for request, _ in batch:
            for subject in {*request.subjects()}:
                self.subjects[subject] -= 1
                if not self.subjects[subject]:
                    del self.subjects[subject]

    def followers_in(self, main: Lane) -> Batch:
        """Takes those out of its queue that would overtake the requests here."""
        found: Batch = []
        behind, queued = {*self.subjects}, [*main.queue]
        main.queue.clear()
        for entry in queued:
            if behind.isdisjoint(subjects := entry[0].subjects()):
                main.queue.append(entry)
            else:
                found.append(entry)
                behind.update(subjects)
        return found
