"""Queues and limits."""

from urllib.parse import quote, unquote, urlencode

from tarry.operating import health, queues, workers
from tarry.web.ui.visit import ROWS, Page, Redirect, Visit


async def overview(visit: Visit) -> Page:
    store, live = visit.store, (await workers.roll(visit.store)).live
    return Page(
        "queues.html",
        queues=await queues.queues(store, live, health.COUNT_LIMIT),
        count_limit=health.COUNT_LIMIT,
        limits=await queues.limits(store),
    )


async def limit(visit: Visit) -> Page:
    terms = await queues.find_limit(visit.store, visit.text("name"))
    whole, values = await queues.in_detail(visit.store, terms)
    return Page(
        "limit.html",
        whole=whole,
        values=[each for each in values if each.per is not None][:ROWS],
        count=len(values),
        name=quote(terms.name),
        done=visit.text("done"),
    )


async def change(visit: Visit) -> Redirect:
    name, per = unquote(visit.text("name")), visit.text("per") or None
    if per is not None and per != per.strip():  # the spaces count only if some value has them
        _, values = await queues.in_detail(visit.store, await queues.find_limit(visit.store, name))
        per = per if any(each.per == per for each in values) else per.strip() or None
    typed = [visit.text(each).strip() or None for each in ("concurrency", "rate")]
    is_reset = visit.path["verb"] == "reset"
    await queues.set_limit(
        visit.store, name, per, None if is_reset else queues.typed_change(*typed)
    )
    return Redirect(f"/limit?{urlencode({'name': name, 'done': 'reset' if is_reset else 'set'})}")
