"""What the store needs from a database."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.store.outbox.database import Outbox
from tarry.store.rows import Values
from tarry.store.tx.transaction import Outcome, Transaction
from tarry.store.tx.unlocked import Heavy
from tarry.store.waking.doorbell import Doorbell

Result = Outcome | Heavy | StoreError
PATIENCE_SECONDS = 5.0  # for a lock or an answer, before the store counts as unavailable


class LiveWorker(NamedTuple):
    id: str
    host: str
    pid: int


class Backend(Protocol):
    name: str  # safe to show
    location: str  # for another process to open it by
    is_distant: bool  # so it takes a transaction from each lane at once
    clock: Clock
    doorbell: Doorbell
    outbox: Outbox | None  # in its own database, if an application may write there
    format: int  # once it is open. An older one can be read and migrated, and not written

    def another(self) -> "Backend":
        """The same database, on connections of its own."""

    async def open(self, *, create: bool) -> list[Values]:
        """Gives the row of the charter, if it has one."""

    async def migrate(self, dead: Container[str]) -> list[LiveWorker]:
        """Migrates in one transaction, unless workers have a lease. If so, it returns them."""

    def transact(self, work: Transaction, done: Callable[[Result], None]) -> None:
        """Loads, locks and writes for `work`, then calls `done` from a plain loop callback."""

    async def read(self, query: str, each: list[dict[str, Any]]) -> list[list[Values]]:
        """The rows for each set of parameters."""

    async def outlast_commits(self) -> None:
        """Returns once every transaction that has looked at the charter is over."""

    async def scrub(self) -> None:
        """Leaves no byte of what was deleted in the database's files, if it can reach them."""

    async def close(self) -> None: ...
