"""Removing a run and its descendants for good."""

from tarry.errors import RunNotFoundError
from tarry.model import bounds
from tarry.store import listing, reading
from tarry.store.outbox.database import Outbox
from tarry.store.rows import RunRow
from tarry.store.rules import counters
from tarry.store.rules.prune import Delete, NoteScrubbed, check_has_ended
from tarry.store.store import Store


async def delete(store: Store, run_id: str, outboxes: list[Outbox]) -> None:
    try:
        await delete_rows(store, await reading.run(store, run_id), outboxes)
    except RunNotFoundError:
        if not await scrub(store):  # or else this repeats a call that a reader held up
            raise
    else:
        await scrub(store)


async def delete_rows(store: Store, root: RunRow, outboxes: list[Outbox]) -> None:
    """The root goes last, so a call that was cut short can be repeated."""
    check_has_ended(root, root)
    for parent in await store.rows(RunRow, "run", run_id=root.parent) if root.parent else ():
        check_has_ended(root, parent)
    family, parents = [root.id], [root.id] if root.extras().has_children else []
    while parents:
        async for child in listing.runs(store, parent=parents.pop()):
            if not (extras := child.extras()).detached:
                check_has_ended(root, child)
                family.append(child.id)
                parents += [child.id] if extras.has_children else []
    while batch := family[-bounds.DELETED_RUNS :]:
        await store.call(Delete(root.id, batch))
        for outbox in outboxes:
            await outbox.forget(batch)
        del family[-len(batch) :]


async def scrub(store: Store) -> bool:
    """Whether any delete had yet to be cleared from the files."""
    scrubbed = await reading.counter(store, counters.SCRUBBED)
    deletes = await reading.counter(store, counters.DELETES)
    if scrubbed < deletes:
        await store.backend.scrub()
        await store.call(NoteScrubbed(deletes))
    return scrubbed < deletes
