"""What a step needs of its worker before it may start: a slot, and any thread or process."""

from collections.abc import Callable
from dataclasses import dataclass

from tarry.model.lines import Slot

Waiter = Callable[[], None]  # wakes whoever waits


class Gate:
    """Hands out places in turn, so that a run with many steps cannot shut out the others."""

    turnover = 0  # attempts that have ended
    is_congested = False  # so steps wait for it in the store

    def __init__(self, places: int) -> None:
        self.places = self._free = places
        self._waiting: dict[Waiter, int] = {}  # and how many more each wants
        self._kept: dict[Waiter, int] = {}

    def take(self, waiter: Waiter, wanted: int) -> int:
        """Takes up to `wanted` places. A waiter that gets fewer is woken when there is another."""
        if wanted <= self._free and not (self._kept or self._waiting):
            self._free -= wanted
            return wanted
        kept = self._kept.pop(waiter, 0)
        free = min(self._free, max(wanted - kept, 0))
        self._free -= free
        if kept + free < wanted:
            self._waiting[waiter] = wanted - kept - free
        elif self._waiting:
            self._waiting.pop(waiter, None)
        if kept > wanted:
            self.give_back(kept - wanted)
        return min(kept + free, wanted)

    @property
    def lacks_only_slots(self) -> bool:
        return True

    @property
    def is_full(self) -> bool:
        return not self._free

    def take_if_free(self) -> bool:
        is_free = self._free > 0
        self._free -= is_free
        return is_free

    def give_back(self, places: int = 1) -> None:
        self._free += self._share(places) if self._waiting else places

    def _share(self, places: int) -> int:
        """Keeps places for the longest waiting, and returns how many are left."""
        each = max(1, places // max(1, len(self._waiting)))
        while places and self._waiting:
            waiter = next(iter(self._waiting))
            share = min(each, places, self._waiting.pop(waiter))
            self._kept[waiter] = self._kept.get(waiter, 0) + share
            places -= share
            waiter()
        return places


@dataclass(frozen=True)
class _ForAThread:
    """Keeps a run's turn at the slots for its plain steps apart from that for its async ones."""

    gate: Gate
    wake: Waiter

    def __call__(self) -> None:
        self.wake()


class ThreadGate(Gate):
    """A gate whose places are threads or processes, each with a slot that goes with it."""

    def __init__(self, slots: Gate, threads: int) -> None:
        self.places = min(threads, slots.places)
        self._slots = slots
        self._threads = Gate(threads)
        self._overdrawn = 0

    def take(self, waiter: Waiter, wanted: int) -> int:
        threads = self._threads.take(waiter, wanted)
        taken = self._slots.take(_ForAThread(self, waiter), threads)
        if taken < threads:  # it now waits for a slot, and holds no thread meanwhile
            self._threads.take(waiter, 0)
            self._threads.give_back(threads - taken)
        return taken

    def give_back(self, places: int = 1) -> None:
        self._slots.give_back(places)
        self.lend(places)

    @property
    def lacks_only_slots(self) -> bool:
        return self._threads._free > 0 or bool(self._threads._kept)

    @property
    def is_full(self) -> bool:
        return self._threads.is_full or self._slots.is_full

    def lend(self, threads: int = 1) -> None:
        repaid = min(threads, self._overdrawn)
        self._overdrawn -= repaid
        self._threads.give_back(threads - repaid)

    def take_back(self) -> None:
        """At once, as the thread is already going on."""
        self._overdrawn += not self._threads.take_if_free()


class Gates:
    """A worker's slots, threads and processes."""

    def __init__(self, slots: int, threads: int, processes: int) -> None:
        self.slots = Gate(slots)
        self.threads = ThreadGate(self.slots, threads)
        self.processes = ThreadGate(self.slots, processes)
        self.of: dict[str, Gate] = {
            Slot.LOOP: self.slots,
            Slot.THREAD: self.threads,
            Slot.PROCESS: self.processes,
        }
