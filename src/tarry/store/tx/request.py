"""The base of everything that the store can be asked to do."""

from collections.abc import Collection
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct

from tarry.store.tx.loaded import Loaded
from tarry.store.tx.view import Tx

Answer = TypeVar("Answer", covariant=True)


class Request(Struct, Generic[Answer], kw_only=True):
    """A request's fields, the rows that it needs and its rule, in one class."""

    locks_a_lease: ClassVar[bool] = False  # so it must not share a commit that is slow to upload
    searches: ClassVar[bool] = False  # for work, which is slow and in no order with the rest

    # Set once an attempt may have committed: ids that were new must then be looked up.
    repeated: bool = False

    @property
    def size(self) -> int:
        """Roughly the bytes that it adds to a commit."""
        return 0

    def subjects(self) -> Collection[str]:
        """The runs and tokens on which it keeps its place among requests, also beside slow ones."""
        return ()

    def needs(self, rows: Loaded) -> None:
        """Names the rows that the rule will probably read, so that a batch locks them in order.

        It is called again as they arrive, so it may follow one row to the next. It is only a guess:
        a rule that reads more gets them, at the cost of another pass.
        """

    def apply(self, tx: Tx) -> Answer:
        """The rule. It does no I/O, and may run several times for one commit.

        To refuse, it raises a TarryError before it changes anything.
        """
        raise NotImplementedError
