"""Writing rows as they are, for a rotation of keys or a copy of the store."""

from msgspec.structs import astuple

from tarry.store.rows import Row, RunRow, TokenRow, Values
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Rewrite(Request[None]):
    """Writes these rows of one table again, as they are now, and so under today's key."""

    rows: list[Row]

    def _keys(self) -> list[tuple[type[Row], object]]:
        """With the runs and tokens whose locks cover them."""
        keys: list[tuple[type[Row], object]] = []
        for row in self.rows:
            keys += [(TokenRow, token)] if (token := getattr(row, "token", None)) else []
            keys += [(RunRow, run_id)] if (run_id := getattr(row, "run_id", None)) else []
        return keys

    def needs(self, rows: Loaded) -> None:
        for table, key in self._keys():
            rows.want(table, key)
        for row in self.rows:
            rows.want(type(row), row.key_of(astuple(row)))

    def apply(self, tx: Tx) -> None:
        for table, key in self._keys():
            tx.get(table, key)
        table = type(self.rows[0])
        if found := tx.get_all(table, [row.key_of(astuple(row)) for row in self.rows]):
            tx.write_again(table, found)


class Insert(Request[None]):
    table: type[Row]
    rows: list[Values]

    def apply(self, tx: Tx) -> None:
        if not (self.repeated and tx.get(self.table, self.table.key_of(self.rows[0]))):
            tx.insert(self.table, self.rows)


class Remove(Request[None]):
    table: type[Row]
    rows: list[Values]

    def apply(self, tx: Tx) -> None:
        for values in self.rows:
            tx.delete(self.table, self.table.key_of(values))
