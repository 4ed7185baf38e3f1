"""The queues that have work, and the limits with their use."""

from collections import Counter
from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from types import EllipsisType

from msgspec import Struct

from tarry.client.limiting import change_to
from tarry.errors import UsageError
from tarry.model import bounds, lines
from tarry.model.clock import SECOND, to_datetime
from tarry.model.durations import Rate
from tarry.model.limits import text_size
from tarry.model.lines import Route
from tarry.model.permits import Change, Claim, Terms
from tarry.store import reading
from tarry.store.rows import LimitRow, TermsRow, WorkerRow
from tarry.store.rules.limiting import Permits, SetLimit
from tarry.store.store import Store

_PERIODS = {"d": 86400 * SECOND, "h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND}


class QueueView(Struct):
    queue: str
    waiting: int  # steps that need only a slot
    next_since: datetime  # how long the step whose turn is next has waited
    workers: int  # live ones that list it
    unserved: list[str]  # its waiting steps that none of them has


async def queues(store: Store, live: list[WorkerRow], count_limit: int) -> list[QueueView]:
    waiting: Counter[str] = Counter()
    steps: dict[str, set[str]] = {}
    firsts: dict[str, int] = {}
    for line, count, since in await store.read("routes_with_work", limit=count_limit):
        queue = lines.DEFAULT_QUEUE if line == lines.BOUND else Route.of(line).shown_queue
        waiting[queue] += count
        firsts[queue] = min(firsts.setdefault(queue, since), since)
        if queue != lines.DEFAULT_QUEUE:
            steps.setdefault(queue, set()).add(Route.of(line).target)
    served = [served_by(row) for row in live]
    return [
        QueueView(
            queue,
            min(count, count_limit),
            to_datetime(firsts[queue]),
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
        whole, values = await in_detail(store, row)
        is_set = whole.is_changed or any(each.is_changed for each in values)
        if row.declared().terms != Terms() or is_set or whole.running or whole.waiting:
            found.append(whole)
    return found


async def in_detail(store: Store, row: TermsRow) -> tuple[LimitView, list[LimitView]]:
    """The limit as a whole, and its values, with the most waiting first."""
    declared, values = row.declared(), [each async for each in uses(store, row)]
    whole = _view(row.name, None, declared.in_force, declared.change is not None)
    whole.running = sum(each.running for each in values)
    whole.waiting = sum(each.waiting for each in values)
    return whole, sorted(values, key=lambda each: (-each.waiting, -each.running, each.per or ""))


def typed_change(concurrency: str | None, rate: str | None) -> Change:
    """None leaves that part as it is, and the word "none" lifts it."""
    count: int | EllipsisType | None = ...
    if concurrency is not None and not _is_none(concurrency):
        if not (concurrency.strip().isdecimal() and len(concurrency) < 20):
            raise UsageError(
                f"{concurrency!r:.80} is no concurrency. Give a whole number, or 'none'."
            )
        count = int(concurrency)
    elif concurrency is not None:
        count = None
    return change_to(count, ... if rate is None else None if _is_none(rate) else rate)


def _is_none(text: str) -> bool:
    return text.strip().lower() == "none"


async def set_limit(store: Store, name: str, per: str | None, change: Change | None) -> str:
    """Gives its full name. With no change, it is reset."""
    text_size("value", per or "")
    row = await find_limit(store, name)
    await store.call(SetLimit(Claim(row.name, per, row.declared().terms), change))
    return row.name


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
