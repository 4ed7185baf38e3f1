"""Schedules that are made and changed at run time."""

import os
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from tarry.client import connection
from tarry.client.connection import Client, on_client
from tarry.client.listing import moment
from tarry.client.runs import Run
from tarry.codec.typed import ANY, Codec
from tarry.errors import LimitError, ScheduleNotFoundError, UsageError
from tarry.model import bounds, ids, limits
from tarry.model import cron as crons
from tarry.model.clock import END_OF_TIME, MICROSECOND, to_datetime
from tarry.model.commands import ENTROPY_BYTES, RunTemplate
from tarry.model.cron import Timing
from tarry.model.durations import Duration
from tarry.runtime.definitions import BoundWorkflow, Workflow
from tarry.store import listing, reading
from tarry.store.rows import Plan, ScheduleRow
from tarry.store.rules.scheduling import ActOnSchedule, Backfill, SaveSchedule, Seed, Trigger
from tarry.store.tx.request import Request


@dataclass(frozen=True)
class ScheduleInfo:
    id: str
    workflow: str
    cron: str | None
    timezone: str | None
    every: timedelta | None
    overlap: Literal["allow", "skip"]
    paused: bool
    next_at: datetime | None
    last_run_id: str | None
    in_code: bool  # it comes from `cron=` on its workflow

    @classmethod
    def of(cls, row: ScheduleRow) -> "ScheduleInfo":
        plan, next_at = None if row.is_spoilt else row.plan(), row.next_at
        timing = plan.timing if plan else Timing(None, None)
        return cls(
            row.name,
            row.workflow,
            timing.cron,
            timing.timezone,
            None if timing.every is None else timing.every * MICROSECOND,
            "skip" if plan and plan.skips_overlap else "allow",
            next_at is None,
            None if next_at is None or next_at == END_OF_TIME else to_datetime(next_at),
            row.last_run_id,
            row.declared_by is not None,
        )


class Schedule:
    """A schedule's id, with the calls that can be made on it."""

    def __init__(self, id: str, codec: Codec = ANY) -> None:
        self.id = id
        self._codec = codec

    def __repr__(self) -> str:
        return f"Schedule({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def info(self) -> ScheduleInfo:
        return ScheduleInfo.of(await on_client(_row, self.id))

    async def pause(self) -> None:
        await on_client(_call, ActOnSchedule(self.id, "pause"))

    async def unpause(self) -> None:
        """Ticks that were missed in the pause are skipped."""
        await on_client(_call, ActOnSchedule(self.id, "unpause"))

    async def delete(self) -> None:
        """Its runs go on."""
        await on_client(_delete, self.id)

    async def trigger(self) -> Run[Any]:
        """Starts one run now, also while it is paused."""
        seed = _seed(connection.current().store.clock.now())
        await on_client(_call, Trigger(self.id, seed))
        return Run(seed.run_id, self._codec)

    async def backfill(
        self, since: datetime, until: datetime, force: bool = False
    ) -> list[Run[Any]]:
        """Starts a run for each past tick from `since` and before `until` that has had none."""
        first, end = moment("since", since), moment("until", until)
        if end < first:
            raise UsageError(f"until, {until}, is before since, {since}.")
        started = await on_client(_backfill, self.id, first, end, force)
        return [Run(run_id, self._codec) for run_id in started]


def _seed(now: int) -> Seed:
    return Seed(ids.new_id(now), os.urandom(ENTROPY_BYTES))


async def _call(client: Client, request: Request[None]) -> None:
    await client.store.call(request)


async def _row(client: Client, name: str) -> ScheduleRow:
    for row in await client.store.rows(ScheduleRow, "schedule", name=name):
        return row
    raise ScheduleNotFoundError(name)


async def _delete(client: Client, name: str) -> None:
    store, row = client.store, await _row(client, name)
    workers = [] if row.declared_by is None else await reading.workers(store)
    had = {
        n for each in workers if each.lease_until > store.clock.now() for n in each.workflow_names()
    }
    await store.call(ActOnSchedule(name, "delete", bool(had) and row.workflow not in had))


async def _backfill(client: Client, name: str, first: int, end: int, force: bool) -> list[str]:
    timing, now = (await _row(client, name)).plan().timing, client.store.clock.now()
    ticks, tick = list[int](), first - 1
    while (tick := timing.next_after(tick)) < end and tick <= now:
        ticks.append(tick)
        if len(ticks) > limits.BACKFILL_TICKS:
            raise LimitError(f"A backfill may have {limits.BACKFILL_TICKS:,} ticks. Split it up.")
    started = []
    for at in range(0, len(ticks), bounds.TICKS):
        seeds = {tick: _seed(now) for tick in ticks[at : at + bounds.TICKS]}
        started += await client.store.call(Backfill(name, seeds, force))
    return started


def _timing(cron: str | None, every: Duration | None, timezone: str | None) -> Timing:
    if cron is not None and every is None:
        return crons.by_cron(cron, timezone)
    if every is None or cron is not None:
        raise UsageError("A schedule takes either cron= or every=.")
    if timezone is not None:
        raise UsageError("A timezone goes with cron=. With every=, ticks are evenly spaced.")
    return crons.by_interval(every)


def _template(run: BoundWorkflow[Any], now: int) -> RunTemplate:
    if not isinstance(run, BoundWorkflow):
        raise UsageError(
            f"schedule() takes a workflow with its arguments, as in flow.bind(1), not {run!r:.80}."
        )
    options = run.workflow.options
    if options.key is not None:
        raise UsageError("A scheduled run takes no key: each tick has one of its own.")
    if any(span is not None and span.is_moment for span in (options.delay, options.timeout)):
        raise UsageError("A scheduled run's delay and timeout must be lengths of time.")
    return RunTemplate.of(run.workflow.new_run(run.args, run.kwargs, now))


async def schedule(
    id: str,
    run: BoundWorkflow[Any] | Workflow[[], Any],
    /,
    *,
    cron: str | None = None,
    every: Duration | None = None,
    timezone: str | None = None,
    overlap: Literal["allow", "skip"] = "allow",
) -> Schedule:
    """Creates or replaces a schedule. One that is replaced keeps its pause and its last tick."""
    name, now = get_schedule(id).id, connection.current().store.clock.now()
    if overlap not in ("allow", "skip"):
        raise UsageError(f"overlap takes 'allow' or 'skip', not {overlap!r:.80}.")
    bound = run.bind() if isinstance(run, Workflow) else run
    plan = Plan(_timing(cron, every, timezone), _template(bound, now), overlap == "skip")
    await on_client(_call, SaveSchedule(name, plan, bound.workflow.is_by_name))
    return Schedule(name, bound.workflow.signature.result)


def get_schedule(id: str) -> Schedule:
    """The schedule with that id. Whether there is one shows at the first call on it."""
    return Schedule(limits.check_name("schedule id", id))


async def list_schedules(prefix: str | None = None) -> AsyncGenerator[ScheduleInfo, None]:
    """In the order of their ids."""
    limits.text_size("prefix", "" if prefix is None else prefix)
    client, (first, last), after = connection.current(), listing.prefix_range(prefix or ""), ""

    async def next_page() -> list[ScheduleRow]:
        where = {"first": max(first, after), "after": after, "last": last}
        return await client.store.rows(
            ScheduleRow, "schedules_between", limit=bounds.LISTING_PAGE_ROWS, **where
        )

    while rows := await client.run(next_page()):
        for row in rows:
            yield ScheduleInfo.of(row)
        after = rows[-1].name
