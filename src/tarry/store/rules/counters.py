"""Numbers that hold for a whole store, and only ever grow."""

from tarry.store.rows import CounterRow
from tarry.store.tx.view import Tx

ARRIVALS = "workers"
DELETES, SCRUBBED = "deletes", "scrubbed"  # the files may still hold those in between


def named(tx: Tx, name: str) -> CounterRow:
    return tx.get(CounterRow, name) or tx.add(name, CounterRow(name))
