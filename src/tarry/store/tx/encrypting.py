"""Puts a cipher between a transaction and its database."""

from typing import Any, TypeVar

from tarry.errors import SerializationError, TarryError
from tarry.store.failures import RefusedError
from tarry.store.rows import SPOILT, PieceRow, Row, Values
from tarry.store.secrecy.cipher import Cipher, private_places
from tarry.store.tx.bulk import Exchange
from tarry.store.tx.operations import HOLDING, PAGE, Load, Look, Seen, Write, first_key

T = TypeVar("T")


def encrypted(cipher: Cipher, writes: list[Write]) -> list[Write]:
    stored = writes.copy()
    for place, write in enumerate(writes):
        table, columns = write.table, write.columns
        if table.private and (places := private_places(table, columns)):
            stored[place] = Write(
                write.verb, table, columns, cipher.encrypted(table, places, write.rows)
            )
    return stored


def as_seen(cipher: Cipher, look: Look, seen: Seen) -> Seen | None:
    """None if a value is refused, as that may be for want of a newer charter."""
    try:
        found = zip(look.loads, seen.rows, strict=True)
        return Seen(
            [cipher.decrypted(load.table, rows) for load, rows in found],
            {table: cipher.decrypted(table, rows) for table, rows in seen.beside.items()},
        )
    except TarryError:
        return None


def around(cipher: Cipher, exchange: Exchange[T]) -> Exchange[T]:
    answer: Any = None
    try:
        while True:
            asked = exchange.send(answer)
            if not isinstance(asked, Load):
                answer = yield encrypted(cipher, asked)
            elif asked.column == HOLDING:
                answer = yield from _holding(cipher, asked)
            else:
                answer = _loaded(cipher, asked.table, (yield asked))
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def _loaded(cipher: Cipher, table: type[Row], rows: list[Values]) -> list[Values]:
    """A spoilt value reads as a damaged one, and so fails no other run in the batch."""
    spoilt = table.if_spoilt or SPOILT
    try:  # but any bytes would pass for a piece
        return cipher.decrypted(table, rows, None if table is PieceRow else spoilt)
    except SerializationError as error:
        raise RefusedError(str(error)) from None


def _holding(cipher: Cipher, load: Load) -> Exchange[list[Values]]:
    """The database cannot search what it cannot read, so the rows come a page at a time."""
    table, found = load.table, []
    for owner, data in load.keys:
        after, own = (owner, *first_key(table)[1:]), list[Values]()
        while after[0] == owner and not own and (page := (yield Load(table, PAGE, [after]))):
            after = page[-1][: table.key_width]
            rows = _loaded(cipher, table, [row for row in page if row[0] == owner])
            own += [row for row in rows if data in row[-1]]
        found += own
    return found
