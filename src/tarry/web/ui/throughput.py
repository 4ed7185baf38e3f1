"""How many runs started lately, counted from the index with a bound on the work."""

import json
from collections import Counter
from dataclasses import dataclass

from tarry.model.clock import SECOND
from tarry.store import listing
from tarry.store.store import Store

BUCKETS = 60
PERIODS = {"1h": 3600 * SECOND, "24h": 86400 * SECOND, "7d": 7 * 86400 * SECOND}
MOST_COUNTED = 60_000


@dataclass(frozen=True)
class Throughput:
    start: int
    bucket_length: int
    counted_from: int  # later than `start` if there were too many runs to count them all
    buckets: list[Counter[str]]  # by the runs' present status

    def total(self, status: str | None = None) -> int:
        return sum(each[status] if status else each.total() for each in self.buckets)

    def ceiling(self) -> int:
        """A round, even number for the top of the chart."""
        peak = max(2, *(bucket.total() for bucket in self.buckets))
        unit: int = 2 * 10 ** max(len(str(peak)) - 2, 0)
        return -(-peak // unit) * unit


async def workflows(store: Store) -> list[str]:
    """The name of every workflow that has a run."""
    found = [await listing.workflows_with(store, status) for status in listing.STATUSES]
    return sorted({name for names in found for name in names})


async def read(store: Store, period: int) -> Throughput:
    length = period // BUCKETS
    start = (store.clock.now() // length + 1) * length - period
    names = await workflows(store)
    ranges = {"statuses": json.dumps(listing.STATUSES), "workflows": json.dumps(names)}

    async def surpluses(share: int) -> list[int]:
        rows = await store.read("ui_busy_ranges", since=start, share=share, **ranges)
        return [time for (time,) in rows if time is not None]

    # Quiet ranges take a quarter of the budget at most, and the busy ones share the rest.
    busy = await surpluses(MOST_COUNTED // 4 // (len(listing.STATUSES) * len(names) or 1))
    left_out = await surpluses(MOST_COUNTED * 3 // 4 // len(busy)) if busy else []
    since = max(left_out) + 1 if left_out else start
    buckets: list[Counter[str]] = [Counter() for _ in range(BUCKETS)]
    for status, bucket, count in await store.read(
        "ui_runs_started", since=since, start=start, length=length, **ranges
    ):
        buckets[min(bucket, BUCKETS - 1)][status] += count
    return Throughput(start, length, since, buckets)
