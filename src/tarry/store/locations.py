"""Which database a URL or a path names."""

import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from tarry.errors import StoreError, UsageError, missing_extra
from tarry.store.backend import Backend
from tarry.store.outbox.database import Outbox

Location = str | os.PathLike[str]
_MISTYPED_URL = re.compile(
    r"(?i)(sqlite|postgres\w*)(\+\w+)?(:|//)|file:|[^/]*:[^/]*@|.*(://|\b(host|dbname|password)=)"
)


def backend_for(location: Location | None) -> Backend:
    if location is None:
        location = os.environ.get("TARRY_STORE", "tarry.db")
        if not location.strip():
            raise StoreError("TARRY_STORE is set, but empty. Give it a path or a URL, or unset it.")
    if isinstance(place := _url_or_path("store", location), Path):
        from tarry.store.sqlite.backend import Sqlite

        return Sqlite(place)
    from tarry.store.postgres.backend import Postgres

    return Postgres(place)


@asynccontextmanager
async def other_outboxes(
    backend: Backend | None, locations: Iterable[Location], *, create: bool = False
) -> AsyncIterator[list[Outbox]]:
    """Each once, and without the one in the store's own database."""
    found: dict[str, Outbox] = {}
    own = backend.outbox.name if backend and backend.outbox else None
    async with AsyncExitStack() as stack:
        for location in locations:
            stack.push_async_callback((outbox := _outbox_for(location, create=create)).close)
            found.setdefault(outbox.name, outbox)
        yield [outbox for name, outbox in found.items() if name != own]


def _outbox_for(location: Location, *, create: bool) -> Outbox:
    if isinstance(place := _url_or_path("outbox", location), Path):
        from tarry.store.sqlite.outbox import SqliteOutbox

        return SqliteOutbox(place, create=create)
    from tarry.store.postgres import link, outbox, url

    return outbox.PostgresOutbox(link.Link(url.parse(place), presence=0))


def _url_or_path(what: str, location: Location) -> str | Path:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"The {what} must be a URL or a path, not {type(location).__name__}.")
    text = os.fspath(location).strip()
    found = re.match(r"([A-Za-z][\w+.-]*):(?=/)", text) if isinstance(location, str) else None
    scheme = found[1].lower().partition("+")[0] if found else None
    if scheme not in ("postgres", "postgresql"):
        return _sqlite_path(what, text, scheme)
    try:
        import asyncpg  # noqa: F401
    except ModuleNotFoundError as error:
        raise StoreError(missing_extra("PostgreSQL", error.name, "postgres")) from None
    return text


def _sqlite_path(what: str, text: str, scheme: str | None) -> Path:
    forms = "Use sqlite:///relative.db, sqlite:////absolute.db, a plain path or postgresql://…"
    if scheme not in (None, "sqlite"):
        raise StoreError(f"tarry has no {what} for the URL scheme {scheme!r}. {forms}")
    if scheme is not None:
        rest = text.partition(":")[2]
        if not rest.startswith("///") or "?" in rest:
            raise StoreError(f"A SQLite URL has three slashes and then just a path. {forms}")
        text = rest[3:]
    # The text is not quoted: a mistyped URL may hold a password.
    elif _MISTYPED_URL.match(text):
        raise StoreError(f"The {what} looks like a mistyped URL. {forms}")
    if text in ("", ":memory:") or "\0" in text:
        raise StoreError(f"The {what} must be a file, so that it outlives the process. {forms}")
    return Path(os.path.realpath(os.path.expanduser(text)))


def one_or_several(given: Location | Iterable[Location]) -> list[Location]:
    return [given] if isinstance(given, str | os.PathLike) else [*given]
