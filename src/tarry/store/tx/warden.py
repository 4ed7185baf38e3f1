"""Holds each of a process's transactions to the store's charter.

Editions of the charter are only ever added. So a transaction that finds no row for the next one
knows that the edition it has is in force, and takes no lock to know it.
"""

from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import astuple, replace

from tarry.errors import StoreError
from tarry.model.charter import Charter
from tarry.store.rows import CharterRow, Values
from tarry.store.secrecy import keyring
from tarry.store.secrecy.cipher import Cipher
from tarry.store.secrecy.keys import Keys
from tarry.store.tx.operations import Write
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Edition(NamedTuple):
    number: int
    charter: Charter
    cipher: Cipher
    is_settled: bool  # this process may write under it as it is


class Warden:
    def __init__(self, name: str, keys: Keys, spare_id: str, *, is_mover: bool = False) -> None:
        self._name, self.keys = name, keys
        self._spare_id = spare_id  # for a store that has none yet
        self.is_mover = is_mover  # it copies rows as they are stored, and heeds no charter
        self.adopt([])

    def adopt(self, found: list[Values]) -> Edition:
        """Takes the latest row, if there is one."""
        row = CharterRow(*found[0]) if found else CharterRow(0, None)
        charter = row.charter()
        is_settled = self.is_mover or not (
            self._refusal(charter) or self._for_writing(row.edition, charter) != charter
        )
        self.edition = edition = self._edition(row.edition, charter, is_settled=is_settled)
        return edition

    def _edition(self, number: int, charter: Charter, *, is_settled: bool) -> Edition:
        return Edition(number, charter, keyring.cipher_for(self.keys, charter), is_settled)

    def check_may_open(self) -> None:
        if (move := self.edition.charter.move) is not None and not self.is_mover:
            raise StoreError(move.refusal(self._name))

    def _refusal(self, charter: Charter) -> StoreError | None:
        if charter.move is not None:
            return StoreError(charter.move.refusal(self._name))
        return keyring.refusal(self.keys, charter, self._name)

    def _for_writing(self, number: int, charter: Charter) -> Charter:
        has_clear = charter.has_clear and (number > 0 or not self.keys)
        charter = replace(charter, id=charter.id or self._spare_id, has_clear=has_clear)
        return keyring.enrolled(self.keys, charter)

    def admit(self, found: list[Values]) -> tuple[Edition, list[Write]]:
        """The edition to write under, and the writes that bring it into force."""
        if (edition := self.adopt(found)).is_settled:
            return edition, []
        if refusal := self._refusal(edition.charter):
            raise refusal
        charter = self._for_writing(edition.number, edition.charter)
        row = CharterRow(edition.number + 1, msgpack.encode(charter))
        writes = [
            Write("insert", CharterRow, CharterRow.__struct_fields__, [astuple(row)]),
            Write("update", CharterRow, CharterRow.__struct_fields__, [(edition.number, None)]),
        ]
        return self._edition(row.edition, charter, is_settled=True), writes


class Amend(Request[None]):
    """Adds the edition after this one, unless another writer has."""

    after: int
    charter: Charter

    def apply(self, tx: Tx) -> None:
        number = self.after + 1
        if tx.edition == self.after and tx.get(CharterRow, number) is None:
            tx.add(number, CharterRow(number, msgpack.encode(self.charter)))
            if earlier := tx.get(CharterRow, self.after):
                earlier.packed = None  # or a retired key could still unwrap the secret
