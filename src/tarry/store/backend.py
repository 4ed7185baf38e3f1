"""What the store needs from a database."""

from collections.abc import Callable
from typing import Any, Protocol

from tarry.errors import StoreError
from tarry.model.clock import Clock
from tarry.store.tx.snapshot import Values
from tarry.store.tx.transaction import Outcome, Transaction

Ring = tuple[str, str]  # a channel, and a detail
PATIENCE_SECONDS = 5.0  # for a lock or an answer, before the store counts as unavailable


class UnavailableError(StoreError):
    """A failure that may pass. If it was a commit that failed, it may still have happened."""


class Doorbell(Protocol):
    """Wakes other processes. A ring may be lost, so every listener also polls, slowly."""

    poll_seconds: float

    async def open(self, own_id: str, heard: Callable[[str, str], None]) -> None: ...
    def ring(self, rings: list[Ring]) -> None: ...
    def is_gone(self, other_id: str) -> bool:
        """Whether that process is known to be dead, ahead of its lease."""

    async def close(self) -> None: ...


def to_messages(rings: list[Ring], size: int) -> list[bytes]:
    messages = [b""]
    for channel, detail in rings:
        line = f"{channel} {detail}\n".encode()
        if len(messages[-1]) + len(line) > size:
            messages.append(b"")
        messages[-1] += line
    return messages


def from_message(text: str) -> list[Ring]:
    return [line.partition(" ")[::2] for line in dict.fromkeys(text.splitlines())]


class Backend(Protocol):
    name: str  # safe to show
    clock: Clock
    doorbell: Doorbell

    def another(self) -> "Backend":
        """The same database, for another thread's loop."""

    async def open(self, *, create: bool) -> None: ...
    def transact(self, work: Transaction, done: Callable[[Outcome | StoreError], None]) -> None:
        """Loads, locks and writes for `work`, then calls `done` from a plain loop callback."""

    async def read(self, query: str, parameters: dict[str, Any]) -> list[Values]: ...
    async def close(self) -> None: ...
