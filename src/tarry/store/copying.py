"""Moving a whole store to another database, row for row.

Each end's charter says how far the move has come, in this order: the target is arriving, the source
is leaving, the rows are copied and compared, the source is gone, and the target opens. So at most
one end can be used at any time, and a copy that is cut short goes on from where it stood.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tarry.errors import StoreError, UsageError
from tarry.model.charter import Charter, Move
from tarry.store import reading
from tarry.store.rows import TABLES, CharterRow, Row, RunRow, ScheduleRow, TokenRow
from tarry.store.rules.rewriting import Insert, Remove
from tarry.store.store import Store

COPIED = [table for table in TABLES if table is not CharterRow]
_ABSENCE_SECONDS = 1.1  # after which a PostgreSQL worker with no session is dead


class Progress(NamedTuple):
    doing: Literal["copying", "checking"]
    table: type[Row]
    rows: int  # of that table


async def copy(source: Store, target: Store) -> AsyncIterator[Progress]:
    """Both were opened by a mover. Nothing is decrypted, so it needs no key."""
    move = await _begin(source, target)
    if move.state == "leaving":
        for table in COPIED:
            async for count in _copy(source, target, table):
                yield Progress("copying", table, count)
        for table in COPIED:
            async for count in _compare(source, target, table):
                yield Progress("checking", table, count)
        await _check_outbox_is_empty(source)
        await source.amend(partial(_as_gone, move))
    charter = (await source.read_charter()).charter
    await target.amend(lambda own: replace(charter, move=None) if own.move else own)


async def abort(source: Store) -> bool:
    """Whether it was fenced."""

    def unfenced(charter: Charter) -> Charter:
        if charter.move is not None and charter.move.state != "leaving":
            raise StoreError(f"There is no copy to abort. {_why_not(source, charter)}")
        return replace(charter, move=None)

    was_fenced = source.warden.edition.charter.move is not None
    await source.amend(unfenced)
    return was_fenced


def _why_not(store: Store, charter: Charter) -> str:
    return charter.move.refusal(store.backend.name) if charter.move else ""


async def _begin(source: Store, target: Store) -> Move:
    ours, theirs = source.warden.edition.charter, target.warden.edition.charter
    if source.backend.name == target.backend.name:
        raise UsageError("The source and the target are the same store.")
    if ours.move and ours.move.state != "arriving":
        is_under_way = theirs.move and (theirs.move.id, theirs.move.state) == (
            ours.move.id,
            "arriving",
        )
        if is_under_way or (ours.move.state == "gone" and theirs.id == ours.id and not theirs.move):
            return ours.move
    if ours.move:
        raise StoreError(_why_not(source, ours))
    await _check_is_at_rest(source)
    await _check_is_empty(target, source.backend.name)
    await target.amend(_with(Move(source.id, "arriving", source.backend.name)))
    if (await source.read_charter()).charter.move is not None:  # one store, under two names
        await target.amend(_with(None))
        raise UsageError("The source and the target are the same store.")
    await _clear(target)
    await source.amend(_with(move := Move(source.id, "leaving", target.backend.name)))
    try:
        await _check_is_at_rest(source)  # one may have joined meanwhile
    except StoreError:
        await abort(source)
        raise
    return move


def _with(move: Move | None) -> Callable[[Charter], Charter]:
    return lambda charter: replace(charter, move=move)


def _as_gone(move: Move, charter: Charter) -> Charter:
    if charter.move is None or charter.move.id != move.id:
        raise StoreError("The copy has been aborted meanwhile.")
    return replace(charter, move=replace(move, state="gone"))


async def _check_is_at_rest(store: Store) -> None:
    await _check_has_no_worker(store)
    await _check_outbox_is_empty(store)


async def _check_has_no_worker(store: Store) -> None:
    doorbell, now = store.backend.doorbell, store.clock.now()
    leased = [row for row in await reading.workers(store) if row.lease_until > now]
    presences = {row.id: row.presence for row in leased}
    absent = await doorbell.absent(presences)
    if store.backend.is_distant and any(row.id in absent for row in leased):
        await asyncio.sleep(_ABSENCE_SECONDS)
        await doorbell.absent(presences)
    if live := [
        f"process {row.pid} on {row.host}" for row in leased if not doorbell.is_gone(row.id)
    ]:
        raise StoreError(f"{store.backend.name} has live workers: {', '.join(live)}. Stop them.")


async def _check_outbox_is_empty(store: Store) -> None:
    if store.backend.outbox is not None and await store.backend.outbox.has_entries():
        raise StoreError(
            f"The outbox in {store.backend.name} has entries. Let a worker deliver them, and see "
            "`tarry outbox refused` for any that stay."
        )


async def _check_is_empty(target: Store, source: str) -> None:
    move = target.warden.edition.charter.move
    if move and (move.state, move.other) == ("arriving", source):  # a copy that was given up
        return
    for table in (RunRow, TokenRow, ScheduleRow):
        if move or await target.read(f"last_of_{table.table}"):
            raise StoreError(f"{target.backend.name} is not empty, and was left as it is.")
    await _check_has_no_worker(target)


async def _clear(target: Store) -> None:
    for table in COPIED:
        async for page in reading.pages(target, table):
            await target.call(Remove(table, page))


async def _copy(source: Store, target: Store, table: type[Row]) -> AsyncIterator[int]:
    """Each page is read while the one before it is written."""
    last, count = await target.read(f"last_of_{table.table}"), 0
    pages = reading.pages(source, table, last[0][: table.key_width] if last else None)
    page = await anext(pages, None)
    while page:
        count += len(page)
        _, page = await asyncio.gather(target.call(Insert(table, page)), anext(pages, None))
        yield count


async def _compare(source: Store, target: Store, table: type[Row]) -> AsyncIterator[int]:
    count, ours, theirs = 0, reading.pages(source, table), reading.pages(target, table)
    while any(pages := await asyncio.gather(anext(ours, None), anext(theirs, None))):
        if pages[0] != pages[1]:
            raise StoreError(
                f"The table {table.table!r} in {target.backend.name} differs from its source. "
                "Run `tarry copy` with --abort, and then again."
            )
        yield (count := count + len(pages[0] or ()))
