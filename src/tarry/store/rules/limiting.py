"""Limits on concurrency and rate, which all workers share."""

from collections.abc import Collection

from msgspec import msgpack
from msgspec.structs import replace

from tarry.errors import UsageError
from tarry.model import lines
from tarry.model.permits import Change, Claim, Share, Terms, Usage
from tarry.store.rows import Declared, LimitRow, TermsRow
from tarry.store.tx.loaded import Loaded
from tarry.store.tx.request import Request
from tarry.store.tx.view import Tx
from tarry.store.waking.notices import LimitReady

_UNUSED = msgpack.encode(Usage())


def want(rows: Loaded, name: str | None, line: str | None) -> None:
    if name is not None:
        rows.want(TermsRow, name)
        rows.want(LimitRow, line)


class Permits:
    """One value's use of a limit, as of now. A change to it ends with `save`."""

    def __init__(self, row: LimitRow, declared: Declared | None, now: int) -> None:
        self.row, self.usage, self._now = row, row.usage(), now
        self._general = Terms() if declared is None else declared.in_force
        self.usage.bring_up_to(now, self.terms.rate)

    @classmethod
    def at(cls, tx: Tx, name: str, line: str, per: str | None = None) -> "Permits":
        terms = tx.get(TermsRow, name)
        row = tx.get(LimitRow, line) or LimitRow(line, _UNUSED, name, per)
        return cls(row, None if terms is None else terms.declared(), tx.now)

    @classmethod
    def claimed(cls, tx: Tx, claim: Claim) -> "Permits":
        if tx.get(TermsRow, claim.name) is None:
            tx.add(claim.name, TermsRow(claim.name, msgpack.encode(Declared(claim.terms))))
        return cls.at(tx, claim.name, lines.limit_line(claim.name, claim.per), claim.per)

    @property
    def terms(self) -> Terms:
        change = self.usage.change
        return self._general if change is None else change.of(self._general)

    def share(self, key: str) -> Share:
        return self.usage.shares.setdefault(key, Share())

    def room_for(self, key: str) -> int:
        return self.usage.room_for(key, self.terms, self._now)

    def begin(self) -> bool:
        """False if the limit is reached."""
        if is_free := self.usage.free(self.terms) > 0:
            self.usage.begin(self.terms, self._now)
        return is_free

    def save(self, tx: Tx) -> None:
        row, usage = self.row, self.usage
        usage.shares = {key: s for key, s in usage.shares.items() if s.waiting or s.admitted}
        row.packed_usage = msgpack.encode(usage)
        if row.packed_usage == _UNUSED:
            return tx.delete(LimitRow, row.line)
        ready_at, earlier = usage.next_look(self.terms, tx.now), row.ready_at
        if ready_at is not None and (earlier is None or ready_at < earlier):
            tx.notify(LimitReady(at=ready_at))
        row.ready_at, row.checked_at = ready_at, None if ready_at is None else tx.now
        tx.add(row.line, row)


def _keep(tx: Tx, name: str, declared: Declared) -> None:
    row = tx.get(TermsRow, name)
    tx.add(name, TermsRow(name, msgpack.encode(declared)))
    if row is not None and row.declared().in_force != declared.in_force:
        for each in tx.find(LimitRow, "name", name):
            Permits(each, declared, tx.now).save(tx)


class SetLimit(Request[None]):
    """Changes a limit, or one value's. With no change, it goes back to what it was without any."""

    claim: Claim
    change: Change | None

    def needs(self, rows: Loaded) -> None:
        rows.want(TermsRow, self.claim.name)

    def apply(self, tx: Tx) -> None:
        claim, change = self.claim, self.change
        if claim.per is not None:
            permits = Permits.claimed(tx, claim)
            permits.usage.change = change and change.after(permits.usage.change)
            return permits.save(tx)
        row = tx.get(TermsRow, claim.name)
        declared = Declared(claim.terms) if row is None else row.declared()
        _keep(tx, claim.name, replace(declared, change=change and change.after(declared.change)))


class DeclareLimit(Request[None]):
    """Says what a worker's code has. That of the newest live worker stands."""

    name: str
    declared: Declared
    live: Collection[int]  # the workers' arrivals, as read just now
    last_arrival: int  # as read just before

    def needs(self, rows: Loaded) -> None:
        rows.want(TermsRow, self.name)

    def apply(self, tx: Tx) -> None:
        row, own = tx.get(TermsRow, self.name), self.declared
        other = own if row is None else row.declared()
        is_live = other.declared_by in self.live or other.declared_by > self.last_arrival
        if (own.workflows or other.workflows) and {*own.workflows}.isdisjoint(other.workflows):
            if own.terms == Terms():
                return  # it only has a step of the same name
            is_another = is_live and own.workflows and other.workflows
            if is_another and other.terms != Terms() and other.declared_by != own.declared_by:
                raise UsageError(
                    f"A live worker has another {self.name.replace('/', ' named ', 1)} with a "
                    f"limit, beside the workflow {other.workflows[0]}, and the two would share it. "
                    "Give one a name= or a namespace, or give a renamed workflow its old name in "
                    "aliases=."
                )
        if not (is_live and other.declared_by > own.declared_by):
            _keep(tx, self.name, replace(own, change=other.change))
