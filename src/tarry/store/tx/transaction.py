"""A batch of requests as one transaction, with the I/O left to whoever drives it."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from msgspec import Struct

from tarry.errors import StoreError, TarryError
from tarry.model.commands import Request
from tarry.store.rows import UNLOCKED, Row
from tarry.store.rules import RULES
from tarry.store.rules.prefetch import prefetch
from tarry.store.tx.snapshot import Known, Loaded, Lookup, Missing, Tx, Values, Write


class Load(NamedTuple):
    table: type[Row]
    column: str | None
    keys: list[Any]
    in_order: bool  # if not, waiting for these locks could deadlock


class Outcome(Struct):
    answers: list[Any]  # an exception is the answer of a request that was refused
    writes: list[Write]
    tx: Tx


class Transaction:
    def __init__(
        self, requests: list[Request[Any]], now: Callable[[], int], last_created: int
    ) -> None:
        self._last_created = last_created
        self._requests = requests
        self._now = now
        self._locks: dict[Lookup, dict[Any, None]] = {}

    def attempt(self, known: Known) -> Generator[Load, list[Values], Outcome]:
        """Yields what to load, besides the rows `known` to be current, which it keeps so.

        Another attempt locks, in order, all that earlier ones needed.
        """
        loaded = Loaded(known)
        for lookup, wanted in self._locks.items():
            loaded.wanted[lookup].update(wanted)
        locked = -1
        unready = self._requests
        broken: dict[int, Exception] = {}
        while True:
            unready = [request for request in unready if not prefetch(loaded, request)]
            if not loaded.wanted and (outcome := self._decide(loaded, broken)):
                return outcome
            rank = min((table.lock_rank for table, _ in loaded.wanted), default=None)
            for lookup in [each for each in loaded.wanted if each[0].lock_rank == rank]:
                wanted = loaded.wanted.pop(lookup)
                table, column = lookup
                in_order = table.lock_rank > locked
                if table.lock_rank != UNLOCKED:
                    locked = max(locked, table.lock_rank)
                    if column is None:
                        self._locks.setdefault(lookup, {}).update(wanted)
                # Each search for due runs is a query of its own.
                for keys in [[key] for key in wanted] if column == "due" else [list(wanted)]:
                    loaded.add(lookup, keys, (yield Load(table, column, keys, in_order)))

    def _decide(self, loaded: Loaded, broken: dict[int, Exception]) -> Outcome | None:
        tx = Tx(loaded, self._now(), self._last_created)
        answers: list[Any] = []
        for place, request in enumerate(self._requests):
            try:
                answers.append(broken.get(place) or RULES[type(request)](tx, request))
            except Missing:
                continue
            except TarryError as refusal:  # a rule refuses before it changes anything
                answers.append(refusal.with_traceback(None))
            except Exception as error:
                if not loaded.wanted:  # it may have left changes half made: go again without it
                    broken[place] = StoreError(f"The store could not apply a request: {error!r}")
                    broken[place].__cause__ = error
                    return None
        return None if loaded.wanted else Outcome(answers, tx.writes(), tx)
