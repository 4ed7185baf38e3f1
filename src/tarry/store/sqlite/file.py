"""A connection to the SQLite file: opening, checking, creating, migrating and closing it."""

import sqlite3
from collections.abc import Container
from contextlib import closing, suppress
from pathlib import Path

from tarry.errors import StoreError
from tarry.model.events import FORMAT
from tarry.store import sql
from tarry.store.backend import PATIENCE_SECONDS, LiveWorker
from tarry.store.failures import UnavailableError
from tarry.store.sqlite import owner, statements
from tarry.store.sqlite.lock import WriteLock

APPLICATION_ID = int.from_bytes(b"tary")
_OLDEST_SQLITE = (3, 33)
_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA cache_size = -8000;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 1000;
    PRAGMA journal_size_limit = 33554432;
"""


class SqliteFile:
    """Its connection opens when it is used, and again after it has been closed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.write_lock = WriteLock(path)
        self._connection: sqlite3.Connection | None = None

    def connection(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._connect()
            self._connection.executescript(_SETTINGS)
        return self._connection

    def _connect(self, mode: str = "rw") -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=PATIENCE_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )

    def close(self) -> None:
        if self._connection is not None:
            # Closing checkpoints only as the last connection, so a stuck holder makes it safe too.
            with suppress(UnavailableError, OSError), self.write_lock:
                self._connection.close()
            self._connection.close()
            self._connection = None
        self.write_lock.close()

    def prepare(self, *, create: bool) -> int:
        """Opens the store, or creates it, and returns its format."""
        _check_library()
        path = self.path
        if not path.parent.is_dir():
            raise StoreError(f"The folder {path.parent}, for the store, does not exist.")
        if path.exists() and not path.is_file():
            raise StoreError(f"The store {path} is a folder or a device, not a file.")
        size = path.stat().st_size if path.exists() else 0
        if not size and not create:
            raise StoreError(f"There is no store at {path}.")
        if size and not self.write_lock.path.exists():  # leave nothing beside a stranger's file
            # A writer would fold their log into the file, and a reader leaves one where none was.
            mode = "ro" if path.with_name(f"{path.name}-wal").exists() else "rw"
            with closing(self._connect(mode)) as visitor:
                self._format(visitor, size)
        with self.write_lock:
            # Made here, once: closing any other descriptor of the file drops SQLite's locks.
            owner.create(path, like=path.parent)
            connection = self._connection = self._connect()
            format = self._format(connection, size)
            connection.executescript(_SETTINGS)
            if 0 < format < FORMAT:
                return format  # as it is, in case it is only to be read
            self._make_current(format)
            return FORMAT

    def migrate(self, dead: Container[str], now: int) -> list[LiveWorker]:
        connection = self.connection()
        with self.write_lock:  # an older worker needs it too, to join or to renew its lease
            if (format := self._format(connection, 0)) < FORMAT:
                leased = statements.read(connection, "leased_workers", {"now": now}, format)
                if live := [LiveWorker(*each) for each in leased if each[0] not in dead]:
                    return live
                if not _deletes_securely_by_default():  # so format 1 has left deleted rows behind
                    connection.executescript("PRAGMA temp_store = FILE; VACUUM;" + _SETTINGS)
            self._make_current(format)
        return []

    def _format(self, connection: sqlite3.Connection, size: int) -> int:
        stranger = StoreError(f"{self.path} is not a tarry store, and was left as it is.")
        try:
            application, version, pages, objects = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) "
                "FROM pragma_application_id, pragma_user_version, pragma_page_count"
            ).fetchone()
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            raise stranger from None
        if application == APPLICATION_ID:
            sql.check_not_newer(str(self.path), version)
            return int(version)
        if application or version or objects or (size and not pages):
            raise stranger
        return 0

    def _make_current(self, format: int) -> None:
        connection = self.connection()
        if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
            raise StoreError(f"{self.path} cannot use a write-ahead log here. Use PostgreSQL.")
        if format == FORMAT:
            return
        marks = [f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT}"]
        script = ";".join(sql.migration("sqlite", format) + marks)
        try:
            connection.executescript(f"BEGIN IMMEDIATE; {script}; COMMIT")
        except sqlite3.Error as error:
            connection.rollback()
            raise StoreError(f"{self.path} could not be migrated: {error}") from None


def _deletes_securely_by_default() -> bool:
    with closing(sqlite3.connect(":memory:")) as connection:
        return bool(connection.execute("PRAGMA secure_delete").fetchone() == (1,))


def _check_library() -> None:
    problem = StoreError(
        f"tarry needs SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, with its JSON "
        f"functions, and this Python has {sqlite3.sqlite_version}. Use a newer one, or PostgreSQL."
    )
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise problem
    with closing(sqlite3.connect(":memory:")) as connection:
        try:
            connection.execute("SELECT * FROM json_each('[]')")
        except sqlite3.OperationalError:
            raise problem from None
