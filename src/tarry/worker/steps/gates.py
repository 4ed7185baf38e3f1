"""What a step needs before it may start: a slot of its worker, and any permit of its limits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tarry.model.clock import Alarm
from tarry.runtime.specs import StepSpec
from tarry.store.rules.permits import Grant, SetPermits
from tarry.store.store import Store
from tarry.store.waking.notices import PermitFreed

Waiter = Callable[[], None]  # wakes whoever waits


class Gate:
    """Hands out places in turn, so that a run with many steps cannot shut out the others."""

    def __init__(self, places: int) -> None:
        self._free = places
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

    def take_if_free(self) -> bool:
        is_free = self._free > 0
        self._free -= is_free
        return is_free

    def is_open_to(self, waiter: Waiter) -> bool:
        return waiter not in self._waiting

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

    def is_open_to(self, waiter: Waiter) -> bool:
        return self._threads.is_open_to(waiter) and self._slots.is_open_to(
            _ForAThread(self, waiter)
        )

    def give_back(self, places: int = 1) -> None:
        self._slots.give_back(places)
        self.lend(places)

    def lend(self, threads: int = 1) -> None:
        repaid = min(threads, self._overdrawn)
        self._overdrawn -= repaid
        self._threads.give_back(threads - repaid)

    def take_back(self) -> None:
        """At once, as the thread is already going on."""
        self._overdrawn += not self._threads.take_if_free()


class LimitedGate(Gate):
    """A gate whose places are permits from the store, each with a slot that goes with it."""

    def __init__(self, store: Store, slots: Gate, step: StepSpec) -> None:
        super().__init__(0)
        self._store = store
        self._slots = slots
        self._step = step
        self._using = 0
        self._asking = False
        self._ask_again = False
        self._refused = False  # the store had no more, and sends a notice when it may have
        self._timers: list[Alarm | asyncio.TimerHandle] = []
        key = PermitFreed.key_for(store.id, step.full_name)
        store.switchboard.listen(PermitFreed, key, lambda _: self._ask_soon())

    def take(self, waiter: Waiter, wanted: int) -> int:
        taken = super().take(waiter, wanted)
        if (taken < wanted and not self._refused) or (self._refused and not self._waiting):
            self._ask_soon()
        return taken

    def give_back(self, places: int = 1) -> None:
        self._using -= places
        self._slots.give_back(places)
        if self._step.concurrency is not None:
            self._ask_soon()

    def _ask_soon(self) -> None:
        self._ask_again = True
        if not self._asking and not self._store.closed:
            self._asking = True
            self._store.loop.call_soon(self._ask)

    def _ask(self) -> None:
        self._ask_again = False
        for timer in self._timers:
            timer.cancel()
        step = self._step
        most = min(step.concurrency or 1000, step.rate.starts if step.rate else 1000)
        wanted = 0
        for more in self._waiting.values():
            if (wanted := min(wanted + more, most)) == most:
                break
        # Slots first, and only for the moment: a permit that waited for one would upset the rate.
        slots = self._slots.take(self._ask_soon, wanted)
        request = SetPermits(
            self._store.id, step.full_name, step.concurrency, step.rate, self._using, slots
        )
        self._store.submit(request, partial(self._answered, slots))

    def _answered(self, slots: int, answer: Grant | Exception) -> None:
        grant = Grant(0, None) if isinstance(answer, Exception) else answer
        self._asking = False
        self._refused = grant.permits < slots or isinstance(answer, Exception)
        self._using += grant.permits
        if self._refused:
            self._slots.take(self._ask_soon, 0)
            self._slots.give_back(slots - grant.permits)
            store = self._store
            self._timers = [store.loop.call_later(store.switchboard.poll_seconds, self._ask_soon)]
            if grant.retry_at is not None:
                self._timers.append(store.clock.call_at(grant.retry_at, self._ask_soon))
        if unwanted := self._share(grant.permits):
            self.give_back(unwanted)
        # After a refusal a notice or a timer asks again; for want of a slot, the slots' gate does.
        will_be_woken = self._refused or not self._slots.is_open_to(self._ask_soon)
        if self._ask_again or (self._waiting and not will_be_woken):
            self._ask_soon()


class Gates:
    """A worker's slots, threads and processes, and one more gate for each step with a limit."""

    def __init__(self, store: Store, slots: int, threads: int, processes: int) -> None:
        self._store = store
        self.slots = Gate(slots)
        self.threads = ThreadGate(self.slots, threads)
        self.processes = ThreadGate(self.slots, processes)
        self.unlimited = self.slots, self.threads, self.processes
        self._limited: dict[str, LimitedGate] = {}

    def of(self, step: StepSpec) -> Gate:
        own = self.processes if step.address else self.slots if step.is_async else self.threads
        if not step.is_limited:
            return own
        if step.full_name not in self._limited:
            self._limited[step.full_name] = LimitedGate(self._store, own, step)
        return self._limited[step.full_name]
