"""Deciding a batch with no lock held, so that its commit is one round trip.

The rules run on the process's own rows, and on any others as one unlocked look finds them. The
write then checks, under the rows' locks, that each row which a rule read is still that version.
"""

from collections import Counter, defaultdict
from collections.abc import Generator
from enum import Enum, auto
from typing import Any

from msgspec import Struct

from tarry.model import bounds
from tarry.store.rows import CharterRow, Row, Values
from tarry.store.tx import encrypting
from tarry.store.tx.bulk import Bulk
from tarry.store.tx.loaded import NOT_LOADED, Loaded, Lookup
from tarry.store.tx.operations import DUE, CheckedWrite, Load, Look, Seen, Version
from tarry.store.tx.own_rows import OwnRows
from tarry.store.tx.transaction import Outcome, Transaction, lacking_rows

Versions = dict[type[Row], dict[Any, Version | None]]


class Heavy(Struct):
    """Nothing was done, as the rows of these runs or tokens would be slow to fetch."""

    subjects: set[str]


class _Failure(Enum):
    GUESSED_WRONG = auto()
    OUTRUN = auto()  # another writer came between its look and its write
    NEEDS_LOCKS = auto()


def attempts(work: Transaction) -> Generator[Look | CheckedWrite, Any, Outcome | Heavy | None]:
    """Gives None if the batch has to be decided under locks."""
    if work.is_contended or not work.edition.is_settled:
        return None
    result = yield from _attempt(work, _Unlocked(work.own, may_guess=True))
    if result is _Failure.GUESSED_WRONG:
        result = yield from _attempt(work, _Unlocked(work.own, may_guess=False))
    work.was_outrun = result is _Failure.OUTRUN
    return None if isinstance(result, _Failure) else result


def _attempt(
    work: Transaction, rows: "_Unlocked"
) -> Generator[Look | CheckedWrite, Any, Outcome | Heavy | _Failure]:
    cipher = work.edition.cipher
    unready, bulk, looks, work.passes = work.requests, Bulk(cipher.secret), 0, 0
    broken: dict[int, Exception] = {}
    while True:
        unready = lacking_rows(unready, rows)
        if rows.wanted:
            if not all(map(_can_be_checked, rows.wanted)):
                return _Failure.NEEDS_LOCKS
            looks, look = looks + 1, rows.next_look(is_light=work.may_step_aside)
            seen = yield look
            if cipher.key is not None and (seen := encrypting.as_seen(cipher, look, seen)) is None:
                return _Failure.NEEDS_LOCKS
            if too_large := rows.see(look, seen):
                return Heavy(too_large) if work.may_step_aside else _Failure.NEEDS_LOCKS
        elif outcome := work.run_rules(rows, bulk, broken):
            break
    tx, version = outcome.tx, None
    if tx.erases or tx.good_until <= tx.now:
        return _Failure.NEEDS_LOCKS
    read = rows.versions_of(tx.rows)
    # What only reads is true of the moment of its look.
    if outcome.writes or looks > 1 or rows.has_guessed or tx.waits_for_writers:
        read.setdefault(CharterRow, {})[work.edition.number + 1] = None
        writes = (
            outcome.writes if cipher.key is None else encrypting.encrypted(cipher, outcome.writes)
        )
        version = yield CheckedWrite(read, tx.good_until, writes, not rows.has_searched)
        if version is None:
            for table, versions in read.items():
                work.own.forget(table, versions)
            return _Failure.GUESSED_WRONG if rows.has_guessed else _Failure.OUTRUN
    for write in outcome.writes:
        if write.table in work.own.tables:
            written = dict.fromkeys(map(write.table.key_of, write.rows), version)
            read[write.table] = read.get(write.table, {}) | written
    for table in work.own.tables:
        if table in read:
            work.own.keep(table, rows.rows[table], read[table])
    return outcome


def _can_be_checked(lookup: Lookup) -> bool:
    """A search must find all that there are, which no version shows. Any due runs will do."""
    table, column = lookup
    return column in (None, DUE) or bool(table.follows and column == table.__struct_fields__[0])


class _Unlocked(Loaded):
    """Rows, each with the version that it had. One that is known is never replaced."""

    def __init__(self, own: OwnRows, *, may_guess: bool) -> None:
        super().__init__({})
        self._own, self._may_guess = own, may_guess
        self._versions: Versions = defaultdict(dict)
        self._anchors: list[tuple[type[Row], Any]] = []  # rows that others follow
        self._expected: list[tuple[type[Row], Any]] = []
        self.has_guessed = self.has_searched = False

    def want(self, table: type[Row], key: Any) -> Values | None:
        rows = self.rows[table]
        values: Values | None = rows.get(key, NOT_LOADED)
        if values is not NOT_LOADED:
            return values
        if self._may_guess and (kept := self._own.rows[table].get(key)):
            rows[key], self._versions[table][key] = kept
            self.has_guessed = True
            return kept[0]
        return super().want(table, key)

    def expect_new(self, table: type[Row], key: Any) -> None:
        if not self._may_guess or key in self.rows[table] or key in self._own.rows[table]:
            self.want(table, key)
        else:
            self.rows[table][key] = self._versions[table][key] = None
            self._expected.append((table, key))
            self.has_guessed = True

    def next_look(self, *, is_light: bool) -> Look:
        for table, key in self._expected:  # it costs no round trip more to be sure
            del self.rows[table][key]
            super().want(table, key)
        self._expected.clear()
        for (table, column), keys in [*self.wanted.items()]:
            for owner in {key if column else key[0] for key in keys} if table.follows else ():
                self._anchors.append((table.follows or table, owner))
                self.want(*self._anchors[-1])
        loads = []
        for (table, column), keys in self.wanted.items():
            if column == DUE:  # each is a query of its own
                loads += [Load(table, column, [search]) for search in keys]
                self.has_searched = True
            elif table.holds_events and column is None:
                share = bounds.LOADED_EVENT_BYTES // len(keys)
                if is_light:
                    most = max(Counter(key[0] for key in keys).values())
                    share = min(share, bounds.LIGHT_BATCH_BYTES // most)
                loads.append(Load(table, None, [*keys], at_most_bytes=share))
            else:
                loads.append(Load(table, column, [*keys]))
        self.wanted.clear()
        return Look(loads, self._own.worker)

    def see(self, look: Look, seen: Seen) -> set[str]:
        """Gives the runs and tokens whose rows were too large to come."""
        too_large: set[str] = set()
        for load, found in zip(look.loads, seen.rows, strict=True):
            if load.at_most_bytes is not None:
                too_large.update(row[0] for row in found if row[-2] is None)
            self._add_new((load.table, load.column), load.keys, found)
        for table, found in seen.beside.items():
            self._add_new((table, None), [], found)
        return too_large

    def _add_new(self, lookup: Lookup, asked: list[Any], found: list[Values]) -> None:
        table, column = lookup
        known = self.rows[table]
        versions: dict[Any, Version | None] = {} if column else dict.fromkeys(asked)
        versions.update((table.key_of(row), row[-1]) for row in found)
        earlier = {key: known[key] for key in versions.keys() & known.keys()}
        self.add(lookup, asked, [row[:-1] for row in found])
        known.update(earlier)
        if not (table.follows or table.is_constant):
            for key in earlier:
                del versions[key]
            self._versions[table].update(versions)

    def versions_of(self, touched: dict[type[Row], dict[Any, Any]]) -> Versions:
        """Of the rows that the rules have read, and of those that vouch for others."""
        read: Versions = {}
        for table, versions in self._versions.items():
            rows = touched.get(table, ())
            if some := {key: each for key, each in versions.items() if key in rows}:
                read[table] = some
        for table, key in self._anchors:
            read.setdefault(table, {})[key] = self._versions[table][key]
        return read
