"""A worker's hold on a run: what it gets when it takes one, and what it shows with each write."""

from operator import attrgetter

from msgspec import Struct
from msgspec.structs import astuple

from tarry.model.events import AnyEvent, CancelRequested
from tarry.model.inbox import InboxPage
from tarry.store.rows import RunRow

_fenced_columns = attrgetter("id", "owner", "epoch", "log", "length", "mail_taken")


class Stale(Struct):
    """Nothing was written, as the run is not as its actor last saw it."""

    went_back: bool = False  # the store has lost commits
    cancel: CancelRequested | None = None  # that the run's ending overlooks


class Fence(Struct, frozen=True, gc=False):
    """A run as its owner last saw it committed. A write goes through only if it is still so."""

    run_id: str
    owner: str | None
    epoch: int
    log: int
    length: int
    mail_taken: int

    @classmethod
    def of(cls, run: RunRow) -> "Fence":
        return cls(*_fenced_columns(run))

    def holds_for(self, run: RunRow) -> bool:
        return astuple(self) == _fenced_columns(run)

    def is_ahead_of(self, run: RunRow | None) -> bool:
        """Whether the store has lost commits. Otherwise these numbers only ever rise."""
        return run is not None and (
            run.epoch < self.epoch
            or (run.epoch == self.epoch and run.owner != self.owner)
            or (run.log, run.length) < (self.log, self.length)
            or run.mail_taken < self.mail_taken
        )


class Taken(Struct):
    """A run that a worker now owns."""

    run: RunRow
    inbox: InboxPage
    events: list[AnyEvent]  # the whole log if it is short, else none of it
    went_back: bool = False  # the store has less of the run than the worker had committed
