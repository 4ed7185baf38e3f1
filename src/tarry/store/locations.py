"""Which database a URL or a path names."""

import os
import re
from pathlib import Path

from tarry.errors import StoreError, UsageError, missing_extra
from tarry.store.backend import Backend

Location = str | os.PathLike[str]
_MISTYPED_URL = re.compile(
    r"(?i)(sqlite|postgres\w*)(\+\w+)?(:|//)|file:|[^/]*:[^/]*@|.*(://|\b(host|dbname|password)=)"
)


def backend_for(location: Location | None) -> Backend:
    if location is None:
        location = os.environ.get("TARRY_STORE", "tarry.db")
        if not location.strip():
            raise StoreError("TARRY_STORE is set, but empty. Give it a path or a URL, or unset it.")
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"The store must be a URL or a path, not {type(location).__name__}.")
    text = os.fspath(location).strip()
    found = re.match(r"([A-Za-z][\w+.-]*):(?=/)", text) if isinstance(location, str) else None
    scheme = found[1].lower().partition("+")[0] if found else None
    if scheme in ("postgres", "postgresql"):
        try:
            from tarry.store.postgres.backend import Postgres
        except ModuleNotFoundError as error:
            raise StoreError(missing_extra("PostgreSQL", error.name, "postgres")) from None
        return Postgres(text)
    from tarry.store.sqlite.backend import Sqlite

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
