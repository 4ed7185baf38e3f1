"""What the store needs from a database, and which database a URL names."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from tarry.clock import Clock
from tarry.errors import StoreError, UsageError
from tarry.store.snapshot import Values
from tarry.store.transaction import Outcome, Transaction

Location = str | os.PathLike[str]
Ring = tuple[str, str]  # a channel, and a detail
PATIENCE_SECONDS = 5.0  # for a lock or an answer, before the store counts as unavailable
_MISTYPED_URL = re.compile(
    r"(?i)(sqlite|postgres\w*)(\+\w+)?(:|//)|file:|[^/]*:[^/]*@|.*(://|\b(host|dbname|password)=)"
)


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


def backend_for(location: Location | None) -> Backend:
    if location is None:
        location = os.environ.get("TARRY_STORE") or "tarry.db"
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"The store must be a URL or a path, not {type(location).__name__}.")
    text = os.fspath(location).strip()
    found = re.match(r"([A-Za-z][\w+.-]*):(?=/)", text) if isinstance(location, str) else None
    scheme = found[1].lower().partition("+")[0] if found else None
    if scheme in ("postgres", "postgresql"):
        try:
            from tarry.store.postgres import Postgres
        except ModuleNotFoundError as error:
            raise StoreError(
                f"PostgreSQL needs {error.name}: install tarry with its extra 'postgres'."
            ) from None
        return Postgres(text)
    from tarry.store.sqlite import Sqlite

    return Sqlite(_sqlite_path(text, scheme))


def _sqlite_path(text: str, scheme: str | None) -> Path:
    forms = "Use sqlite:///relative.db, sqlite:////absolute.db, a plain path or postgresql://…"
    if scheme not in (None, "sqlite"):
        raise StoreError(f"tarry has no store for the URL scheme {scheme!r}. {forms}")
    if scheme is not None:
        rest = text.partition(":")[2]
        if not rest.startswith("///") or "?" in rest:
            raise StoreError(f"A SQLite URL has three slashes and then just a path. {forms}")
        text = rest[3:]
    # The text is not quoted: a mistyped URL may hold a password.
    elif _MISTYPED_URL.match(text):
        raise StoreError(f"The store looks like a mistyped URL. {forms}")
    if text in ("", ":memory:") or "\0" in text:
        raise StoreError(f"The store must be a file, so that it outlives the process. {forms}")
    return Path(os.path.realpath(os.path.expanduser(text)))
