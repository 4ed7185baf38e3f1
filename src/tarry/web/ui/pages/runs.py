"""The list of runs, and acting on all of it."""

from collections import Counter
from typing import Any
from urllib.parse import urlencode

from tarry.errors import RunNotFoundError, UsageError
from tarry.operating import acting, finding, moments, outboxes
from tarry.operating.acting import Order, Verb
from tarry.operating.finding import Filters
from tarry.store import deleting, listing
from tarry.web.ui import throughput
from tarry.web.ui.visit import ROWS, Page, Redirect, Visit, whole_number

MOST_AT_ONCE = 5_000
_TYPED = ("status", "workflow", "key", "attr", "value", "parent", "since", "until")


def _typed(visit: Visit) -> dict[str, str]:
    typed = {name: visit.text(name) if visit.text(name).strip() else "" for name in _TYPED}
    if "=" in visit.text("id"):
        if typed["attr"]:
            raise UsageError("Give one attribute: in its own fields, or in place of the run id.")
        typed["attr"] = visit.text("id")
    return typed


async def _filters(visit: Visit, typed: dict[str, str]) -> Filters:
    attributes = {typed["attr"]: typed["value"]} if typed["attr"] else {}
    if typed["value"] and not typed["attr"]:
        if "=" not in typed["value"]:
            raise UsageError("To filter by an attribute's value, also name the attribute.")
        attributes = {typed["value"]: ""}
    given: dict[str, Any] = {name: typed[name] for name in ("status", "workflow", "key", "parent")}
    given |= {name: typed[name] and moments.parse(typed[name]) for name in ("since", "until")}
    filters = Filters(attributes=attributes, **{k: v for k, v in given.items() if v != ""})
    return await finding.as_meant(visit.store, filters)


def _query(typed: dict[str, str]) -> str:
    return urlencode({name: value for name, value in typed.items() if value})


async def run_list(visit: Visit) -> Page | Redirect:
    prefix = visit.text("id")
    if prefix.strip() and "=" not in prefix:
        return await with_id(visit, prefix)
    filters = await _filters(visit, typed := _typed(visit))
    found = await finding.listed(visit.store, filters, ROWS + 1, visit.text("after") or None)
    verbs = [verb for verb, fits in acting.FITS.items() if filters.status in (None, *fits)]
    return await _list(
        visit,
        found,
        typed,
        by_failure=filters.goes_by_failure,
        verbs=verbs if found and filters != Filters() else [],
    )


async def with_id(visit: Visit, prefix: str) -> Page | Redirect:
    """The run whose id starts so, or a list of them."""
    found = await finding.starting_with(visit.store, prefix, ROWS + 1)
    if len(found) == 1:
        return Redirect(f"/runs/{found[0].id}")
    if not found:
        raise RunNotFoundError(prefix.strip())
    views = await finding.views(visit.store, found)
    return await _list(visit, views, dict.fromkeys(_TYPED, ""), prefix=prefix.strip())


async def _list(
    visit: Visit, found: list[finding.RunView], typed: dict[str, str], **shown: Any
) -> Page:
    return Page(
        "runs.html",
        runs=found[:ROWS],
        has_more=len(found) > ROWS,
        is_first="after" not in visit.given,
        filters=typed,
        query=_query(typed),
        statuses=listing.STATUSES,
        workflows=await throughput.workflows(visit.store),
        **{"prefix": "", "by_failure": False, "verbs": [], "done": visit.text("done")} | shown,
    )


def _verb(text: str) -> Verb:
    if text not in acting.FITS:
        raise UsageError(f"The action is one of {', '.join(acting.FITS)}.")
    return text


async def count(visit: Visit) -> Page:
    """Its form names the runs, so that none is touched that was not counted."""
    verb, filters = _verb(visit.text("verb")), await _filters(visit, typed := _typed(visit))
    if filters == Filters():
        raise UsageError(f"Give a filter for the runs to {verb}.")
    logs = await acting.chosen(visit.store, verb, filters, MOST_AT_ONCE + 1)
    ids = [f"{run_id}:{log}" for run_id, log in logs.items()]
    return Page(
        "counted.html",
        verb=verb,
        ids=ids[:MOST_AT_ONCE],
        has_more=len(ids) > MOST_AT_ONCE,
        filters=filters,
        query=_query(typed),
    )


async def act_on_all(visit: Visit) -> Page:
    verb, ids = _verb(visit.text("verb")), visit.text("ids").split()
    if len(ids) > MOST_AT_ONCE:
        raise UsageError(f"The page acts on {MOST_AT_ONCE:,} runs at once.")
    pairs = (each.partition(":") for each in ids)
    logs = {run_id: whole_number("A log's", log) for run_id, _, log in pairs}
    outcomes = await carry_out(visit, verb, logs)
    return Page(
        "acted.html",
        verb=verb,
        done=Counter(each.outcome for each in outcomes if each.ok),
        refused=[each for each in outcomes if not each.ok],
        query=visit.text("query"),
    )


async def carry_out(visit: Visit, verb: Verb, logs: dict[str, int]) -> list[acting.Outcome]:
    ids = [*logs]
    order = Order(verb, visit.text("reason") or None, visit.text("force") == "on", logs=logs)
    order.only = next((each for each in listing.STATUSES if each == visit.text("only")), None)
    if verb != "delete":
        return [each async for each in acting.on_each(visit.store, order, ids)]
    async with outboxes.opened(visit.store, visit.outboxes) as order.outboxes:
        outcomes = [each async for each in acting.on_each(visit.store, order, ids)]
    await deleting.scrub(visit.store)
    return outcomes
