"""The tokens in use, and one token."""

from tarry.operating import arrivals, hooks
from tarry.web.ui.pages import resuming
from tarry.web.ui.visit import ROWS, NotFoundError, Page, Visit, whole_number


def _readings(text: str) -> list[str]:
    """As typed, and then without the spaces around it."""
    return [*dict.fromkeys([text, text.strip() or text])]


async def hook_list(visit: Visit) -> Page:
    for prefix in _readings(visit.text("prefix")):
        after = visit.given.get("after")
        if found := await hooks.in_use(visit.store, prefix, after=after, limit=ROWS + 1):
            break
    return Page(
        "hooks.html",
        hooks=found[:ROWS],
        has_more=len(found) > ROWS,
        is_first=after is None,
        prefix=prefix,
    )


async def token(visit: Visit) -> Page:
    if "token" not in visit.given:
        return Page("token.html", view=None)
    if "held" in visit.given:
        return await _held(visit)
    first = _place(visit.text("from")) if "from" in visit.given else None
    for name in _readings(visit.text("token")):
        if view := await hooks.token(visit.store, name, limit=ROWS, held_from=first):
            break
    else:
        raise NotFoundError(f"No hook has claimed the token {name!r}, and nothing is held for it.")
    arrival, resume_id = None, visit.text("id")
    for resume_id in filter(None, _readings(visit.text("id"))):
        if (arrival := await arrivals.of(visit.store, name, resume_id)).accepted:
            break
    return Page(
        "token.html",
        view=view,
        form=await resuming.form_for(visit.store, name),
        limit=ROWS,
        is_first=first is None,
        resume_id=resume_id,
        arrival=arrival,
    )


async def _held(visit: Visit) -> Page:
    held = await hooks.held_payload(visit.store, visit.text("token"), _place(visit.text("held")))
    if held is None:
        raise NotFoundError("That payload is no longer held.")
    return Page("value.html", title=held.resume_id, value=held.payload)


def _place(text: str) -> int:
    """Payloads that have come back go before the first."""
    return whole_number("A payload's", text.removeprefix("-")) * (-1 if text[:1] == "-" else 1)
