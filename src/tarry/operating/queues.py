"""The queues that have work, and the limits with their use."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping

from msgspec import Struct

from tarry.errors import UsageError
from tarry.model import bounds, lines
from tarry.model.clock import SECOND
from tarry.model.durations import Rate
from tarry.model.lines import Route
from tarry.model.permits import Terms
from tarry.store import reading
from tarry.store.rows import LimitRow, TermsRow, WorkerRow
from tarry.store.rules.limiting import Permits
from tarry.store.store import Store

_PERIODS = {"d": 86400 * SECOND, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}


class QueueView(Struct):
    queue: str
    waiting: int  # steps that need only a slot
    workers: int  # live ones that list it
    unserved: list[str]  # its waiting steps that none of them has


async def queues(store: Store, live: list[WorkerRow], count_limit: int) -> list[QueueView]:
    waiting: Counter[str] = Counter()
    steps: dict[str, set[str]] = {}
    for line, count in await store.read("routes_with_work", limit=count_limit):
        route = None if line == lines.BOUND else Route.of(line)
        if route is None or route.queue in (lines.BOUND, lines.DEFAULT_QUEUE):
            waiting[lines.DEFAULT_QUEUE] += count
        else:
            waiting[route.queue] += count
            steps.setdefault(route.queue, set()).add(route.target)
    served = [served_by(row) for row in live]
    return [
        QueueView(
            queue,
            min(count, count_limit),
            sum(queue in each for each in served),
            sorted(steps.get(queue, set()).difference(*(each.get(queue, ()) for each in served))),
        )
        for queue, count in sorted(waiting.items())
    ]


def served_by(worker: WorkerRow) -> Mapping[str, list[str]]:
    return ({lines.DEFAULT_QUEUE: []} if worker.workflow_names() else {}) | worker.duties().queues


class LimitView(Struct):
    name: str
    per: str | None  # None for the limit as a whole
    concurrency: int | None
    rate: str | None
    is_changed: bool  # at run time
    running: int
    waiting: int


def _view(name: str, per: str | None, terms: Terms, is_changed: bool) -> LimitView:
    rate = None if terms.rate is None else _as_text(terms.rate)
    return LimitView(name, per, terms.concurrency, rate, is_changed, 0, 0)


def _as_text(rate: Rate) -> str:
    for unit, length in _PERIODS.items():
        if rate.period % length == 0:
            return f"{rate.starts}/{'' if rate.period == length else rate.period // length}{unit}"
    return f"{rate.starts}/{rate.period / 1000:g}ms"


async def limits(store: Store) -> list[LimitView]:
    found = []
    async for row in reading.terms(store):
        declared = row.declared()
        whole = _view(row.name, None, declared.in_force, declared.change is not None)
        has_changes = whole.is_changed
        async for each in uses(store, row):
            whole.running, whole.waiting = (
                whole.running + each.running,
                whole.waiting + each.waiting,
            )
            has_changes |= each.is_changed
        if declared.terms != Terms() or has_changes or whole.running or whole.waiting:
            found.append(whole)
    return found


async def find_limit(store: Store, name: str) -> TermsRow:
    """A step's or a workflow's may also go by its name alone."""
    known = {row.name: row async for row in reading.terms(store)}
    matches = [name] if name in known else [each for each in known if each.endswith(f"/{name}")]
    if len(matches) == 1:
        return known[matches[0]]
    hint = f"Did you mean {' or '.join(matches)}?" if matches else "`tarry limits` lists them."
    raise UsageError(f"There is no limit {name!r:.80} in this store. {hint}")


async def uses(store: Store, terms: TermsRow) -> AsyncIterator[LimitView]:
    """Of each value that has work, recent starts or terms of its own."""
    after, declared, most = "", terms.declared(), bounds.LISTING_PAGE_ROWS
    while rows := await store.read("uses_of_limit", name=terms.name, after=after, limit=most):
        for values in rows:
            permits = Permits(LimitRow(*values), declared, store.clock.now())
            usage = permits.usage
            view = _view(terms.name, permits.row.per, permits.terms, usage.change is not None)
            view.running = usage.running
            view.waiting = sum(each.waiting + each.admitted for each in usage.shares.values())
            yield view
        after = rows[-1][0]
