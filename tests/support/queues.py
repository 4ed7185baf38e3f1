"""Small pieces that tests of queues share."""

import asyncio
from collections import Counter

from tests.support.databases import query
from tests.support.waiting import until


class Turnstile:
    """Steps come in by a label, and leave when the test lets them."""

    def __init__(self):
        self.began, self.inside, self.peaks = [], Counter(), Counter()
        self._exits = asyncio.Semaphore(0)

    async def pass_through(self, label):
        self.began.append(label)
        self.inside[label] += 1
        self.peaks[label] = max(self.peaks[label], self.inside[label])
        try:
            await self._exits.acquire()
        finally:
            self.inside[label] -= 1

    async def reached(self, count=1):
        await until(lambda: len(self.began) >= count)

    def let_out(self, count=10_000):
        for _ in range(count):
            self._exits.release()

    async def next(self, count):
        """The labels of the next to begin, as one at a time is let out."""
        for _ in range(count):
            self.let_out(1)
            await self.reached(len(self.began) + 1)
        return self.began[-count:]


async def until_waiting(store, count):
    async def has_that_many():
        waiting = "SELECT count(*) FROM tarry.work WHERE line IS NOT NULL"
        return await query(store, waiting) == [(count,)]

    await until(has_that_many)


async def until_nothing_is_left(store):
    async def is_empty():
        return not await query(
            store, "SELECT line FROM tarry.work UNION SELECT line FROM tarry.limits"
        )

    await until(is_empty)
