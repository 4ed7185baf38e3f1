"""The entries that outboxes have refused."""

from tarry.errors import UsageError
from tarry.operating import outboxes
from tarry.web.ui.visit import ROWS, Page, Redirect, Visit, whole_number


async def refused(visit: Visit) -> Page:
    keys = visit.store.warden.keys
    async with outboxes.opened(visit.store, visit.outboxes) as opened:
        found = {each.name: await outboxes.refused(each, keys, ROWS + 1) for each in opened}
    return Page("outbox.html", outboxes=found, most=ROWS, done=visit.text("done"))


async def act(visit: Visit) -> Redirect:
    verb, ids = visit.path["verb"], [whole_number("An entry's", visit.text("id"))]
    if verb not in ("retry", "drop"):
        raise UsageError(f"An entry has no action {verb!r:.40}.")
    async with outboxes.opened(visit.store, visit.outboxes) as opened:
        named = [each for each in opened if each.name == visit.text("outbox")]
        for outbox, names in (await outboxes.chosen(named, ids)).items():
            await (outbox.retry(names) if verb == "retry" else outbox.settle(dict.fromkeys(names)))
    return Redirect(f"/outbox?done=entry+{verb}")
