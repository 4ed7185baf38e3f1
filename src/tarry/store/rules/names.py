"""The names of the workflows that workers have had, for starters that lack the code."""

import difflib
from collections.abc import Iterable

from tarry.errors import UsageError
from tarry.store.rows import SignatureRow, WorkflowRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx


class Describe(Request[None]):
    schemas: dict[str, str]

    def needs(self, rows: Loaded) -> None:
        for name in self.schemas:
            rows.want(SignatureRow, name)

    def apply(self, tx: Tx) -> None:
        for name, schema in self.schemas.items():
            (tx.get(SignatureRow, name) or tx.add(name, SignatureRow(name))).json_schema = schema


def note(tx: Tx, names: Iterable[str]) -> None:
    for name in names:
        if tx.get(WorkflowRow, name) is None:
            tx.add(name, WorkflowRow(name))


def check(tx: Tx, name: str) -> None:
    if tx.get(WorkflowRow, name) is not None:
        return
    known = [] if tx.will_run_again else [row.name for row in tx.find(WorkflowRow, "is_known", 1)]
    bare = name.rpartition("/")[2]
    nearest = [each for each in known if each.rpartition("/")[2] == bare]
    nearest = nearest or difflib.get_close_matches(name, known, cutoff=0.4)
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "Start one that has it."
    raise UsageError(f"No worker of this store has ever had a workflow named {name!r}. {hint}")
