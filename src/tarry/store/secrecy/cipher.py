"""Encrypts the private columns of rows as they are written, and decrypts them as they are read.

Each value is bound to its table, column and row, so one that is moved is refused.
"""

from functools import cache

from msgspec import msgpack

from tarry.errors import SerializationError
from tarry.model.charter import Charter
from tarry.store.rows import Row, Values
from tarry.store.secrecy.keys import Key, Keys, MissingKeyError, NotAuthenticError, key_id_in

_pack = msgpack.Encoder().encode


@cache
def private_places(table: type[Row], columns: tuple[str, ...]) -> list[tuple[int, str]]:
    return [(columns.index(name), name) for name in table.private if name in columns]


class Cipher:
    """One process's keys, under one edition of the charter. With no keys, it only refuses."""

    def __init__(self, keys: Keys, charter: Charter, key: Key | None, secret: bytes) -> None:
        self._keys, self.charter = keys, charter
        self.key = key  # that encrypts
        self.secret = secret  # for digests

    def encrypted(
        self, table: type[Row], places: list[tuple[int, str]], rows: list[Values]
    ) -> list[Values]:
        assert self.key is not None
        name, width, rows = table.table, table.key_width, rows.copy()
        for number, row in enumerate(rows):
            for place, column in places:
                if (value := row[place]) is not None and table.is_private(value):
                    stored = self.key.encrypt(value, _pack((name, column, row[:width])))
                    rows[number] = row = (*row[:place], stored, *row[place + 1 :])
        return rows

    def decrypted(
        self, table: type[Row], rows: list[Values], spoilt: bytes | None = None
    ) -> list[Values]:
        """A value that is not authentic is refused, or else gives way to `spoilt`."""
        for place, column in private_places(table, table.__struct_fields__):
            rows = [
                row
                if row[place] is None
                else (
                    *row[:place],
                    self._value(table, column, row, place, spoilt),
                    *row[place + 1 :],
                )
                for row in rows
            ]
        return rows

    def _value(
        self, table: type[Row], column: str, row: Values, place: int, spoilt: bytes | None
    ) -> bytes:
        stored: bytes = row[place]
        if (key := self._keys.key_of(stored)) is not None:
            try:
                return key.decrypt(stored, _pack((table.table, column, row[: table.key_width])))
            except NotAuthenticError:
                pass
        elif (key_id := key_id_in(stored)) in self.charter.secrets:
            raise MissingKeyError.of("The store", key_id or "")
        elif self.charter.has_clear or not table.is_private(stored):
            return stored
        if spoilt is None:
            first = table.__struct_fields__[0]
            whose = "a token" if first in ("token", "key") else f"{first} {row[0]}"
            raise SerializationError(
                f"A value of {whose} in the store's table {table.table!r} has been altered, or "
                "moved there from another row, and is refused."
            )
        return spoilt
