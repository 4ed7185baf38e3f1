"""The schedules."""

from urllib.parse import unquote, urlencode

from tarry.client.schedules import ScheduleInfo, get_schedule
from tarry.errors import UsageError
from tarry.model import ids, limits
from tarry.model.clock import to_datetime
from tarry.operating import moments, starting
from tarry.store import listing
from tarry.store.rows import ScheduleRow
from tarry.web.ui.visit import ROWS, Page, Redirect, Visit


async def schedule_list(visit: Visit) -> Page:
    prefix, after = visit.text("prefix").strip(), visit.text("after")
    limits.text_size("schedule id", prefix + after)
    first, last = listing.prefix_range(prefix)
    where = {"first": max(first, after), "after": after, "last": last}
    rows = await visit.store.rows(ScheduleRow, "schedules_between", limit=ROWS + 1, **where)
    return Page(
        "schedules.html",
        schedules=[*map(ScheduleInfo.of, rows[:ROWS])],
        has_more=len(rows) > ROWS,
        prefix=prefix,
        after=after,
        done=visit.text("done"),
    )


async def one(visit: Visit) -> Page:
    info = await get_schedule(visit.text("id")).info()
    return Page(
        "schedule.html",
        schedule=info,
        done=visit.text("done"),
        started=visit.text("started"),
        new_run_id=ids.new_id(visit.store.clock.now()),  # so that a trigger sent twice counts once
    )


async def act(visit: Visit) -> Redirect:
    schedule, verb = get_schedule(unquote(visit.text("id"))), visit.path["verb"]
    news = {"id": schedule.id, "done": f"schedule {verb}"}
    match verb:
        case "pause":
            await schedule.pause()
        case "unpause":
            await schedule.unpause()
        case "delete":
            await schedule.delete()
            return Redirect("/schedules?done=schedule+delete")
        case "trigger":
            await starting.trigger(visit.store, schedule.id, run_id := visit.text("run_id"))
            return Redirect(f"/runs/{run_id}?done=started")
        case "backfill":
            since, until = (moments.parse(visit.text(n) or "0s") for n in ("since", "until"))
            force = visit.text("force") == "on"
            runs = await schedule.backfill(to_datetime(since), to_datetime(until), force)
            news = {"id": schedule.id, "started": str(len(runs))}
        case _:
            raise UsageError(f"A schedule has no action {verb!r:.40}.")
    return Redirect(f"/schedule?{urlencode(news)}")
