"""A batch of requests as one transaction, with the I/O left to whoever drives it."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tarry.errors import StoreError, TarryError
from tarry.store.rows import UNLOCKED, CharterRow
from tarry.store.tx import encrypting
from tarry.store.tx.bulk import Bulk, Exchange
from tarry.store.tx.loaded import Known, Loaded, Lookup
from tarry.store.tx.operations import DUE, LATEST, Load, Write
from tarry.store.tx.own_rows import OwnRows
from tarry.store.tx.request import Request
from tarry.store.tx.view import OnFailure, Tx
from tarry.store.tx.warden import Amend, Warden


class Outcome(Struct):
    answers: list[Any]  # an exception is the answer of a request that was refused
    notices_upto: list[int]  # for each answer, how many of the notices came before it
    writes: list[Write]
    tx: Tx


class Transaction:
    """Loads what its requests need, runs their rules until none misses a row, and writes."""

    # For a store that first tries with no locks. See unlocked.py.
    may_step_aside = False  # for others, if its rows would be slow to fetch
    is_contended = False  # so that would be a waste
    was_outrun = False

    def __init__(
        self,
        requests: list[Request[Any]],
        now: Callable[[], int],
        last_created: int,
        own: OwnRows,
        lane: str,
        warden: Warden,
        on_failure: OnFailure | None,
    ) -> None:
        self.requests, self.own, self.lane = requests, own, lane
        self._warden, self.edition, self._on_failure = warden, warden.edition, on_failure
        self.passes = 0
        self._last_created = last_created
        self.now = now
        self._locks: dict[Lookup, dict[Any, None]] = {}

    def attempt(self, known: Known) -> Exchange[Outcome]:
        """Yields what to load and to write. The rows `known` are current, and it keeps them so.

        Another attempt locks, in order, all that earlier ones needed.
        """
        edition = self.edition
        if edition.is_settled and known.get(CharterRow, {}).get(edition.number + 1, ()) is None:
            return self._under_its_charter(known)
        return self._after_reading_the_charter(known)

    def _after_reading_the_charter(self, known: Known) -> Exchange[Outcome]:
        self.edition, amendments = self._warden.admit((yield Load(CharterRow, LATEST, [None])))
        if not amendments:
            known.setdefault(CharterRow, {})[self.edition.number + 1] = None
        outcome = yield from self._under_its_charter(known)
        if amendments and (outcome.writes or any(type(each) is Amend for each in self.requests)):
            yield amendments
        return outcome

    def _under_its_charter(self, known: Known) -> Exchange[Outcome]:
        cipher, attempt = self.edition.cipher, self._attempt(known)
        return attempt if cipher.key is None else encrypting.around(cipher, attempt)

    def _attempt(self, known: Known) -> Exchange[Outcome]:
        loaded, bulk = Loaded(known), Bulk(self.edition.cipher.secret)
        for lookup, wanted in self._locks.items():
            loaded.wanted[lookup].update(wanted)
        locked_rank, self.passes = -1, 0
        unready = self.requests
        broken: dict[int, Exception] = {}
        while True:
            unready = lacking_rows(unready, loaded)
            if loaded.wanted:
                locked_rank = yield from self._load_next(loaded, bulk, locked_rank)
            elif outcome := self.run_rules(loaded, bulk, broken):
                if bulk.has_stand_ins:
                    yield from bulk.write(outcome.writes)
                elif outcome.writes:
                    yield outcome.writes
                return outcome

    def _load_next(self, loaded: Loaded, bulk: Bulk, locked_rank: int) -> Exchange[int]:
        """Loads the wanted rows that come first in the order of locks. Gives the highest held."""
        rank = min(table.lock_rank for table, _ in loaded.wanted)
        for lookup in [each for each in loaded.wanted if each[0].lock_rank == rank]:
            (table, column), keys = lookup, list(loaded.wanted.pop(lookup))
            in_order = rank > locked_rank
            if rank != UNLOCKED:
                locked_rank = max(locked_rank, rank)
                if column is None:
                    self._locks.setdefault(lookup, {}).update(dict.fromkeys(keys))
            if column == DUE:
                for search in keys:  # each is a query of its own
                    loaded.add(lookup, [search], (yield Load(table, column, [search], in_order)))
            elif table.holds_events and column is None:
                loaded.add(lookup, keys, (yield from bulk.load(table, keys)))
            else:
                loaded.add(lookup, keys, (yield Load(table, column, keys, in_order)))
        return locked_rank

    def run_rules(self, loaded: Loaded, bulk: Bulk, broken: dict[int, Exception]) -> Outcome | None:
        """None if the pass does not count, as it missed rows or met a broken rule."""
        self.passes += 1
        tx = Tx(loaded, bulk, self.now(), self._last_created)
        tx.edition, tx.on_failure = self.edition.number, self._on_failure
        answers: list[Any] = []
        notices_upto = []
        for place, request in enumerate(self.requests):
            try:
                answers.append(broken[place] if place in broken else request.apply(tx))
            except TarryError as refusal:
                answers.append(refusal.with_traceback(None))
            except Exception as error:
                if not loaded.wanted:  # it may have left changes half made: go again without it
                    broken[place] = StoreError(f"The store could not apply a request: {error!r}")
                    broken[place].__cause__ = error
                    return None
            notices_upto.append(len(tx.notices))
        return None if loaded.wanted else Outcome(answers, notices_upto, tx.writes(), tx)


def lacking_rows(requests: list[Request[Any]], loaded: Loaded) -> list[Request[Any]]:
    lacking = []
    for request in requests:
        misses = loaded.misses
        request.needs(loaded)
        if loaded.misses != misses:
            lacking.append(request)
    return lacking
