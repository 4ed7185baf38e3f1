"""Creating, checking, migrating and locking the SQLite file."""

import fcntl
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from tarry.errors import StoreError
from tarry.store import sql
from tarry.store.backend import PATIENCE_SECONDS, UnavailableError

APPLICATION_ID = int.from_bytes(b"tary")
_SETTINGS = """
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA cache_size = -8000;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 4000;
    PRAGMA journal_size_limit = 33554432;
"""


class WriteLock:
    """Held around every write, checkpoint and close.

    Before SQLite 3.51.3, a commit that races another connection's checkpoint can be lost.
    """

    def __init__(self, database: Path) -> None:
        self.path = database.with_name(f"{database.name}-lock")
        self._descriptor: int | None = None

    def __enter__(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        waited = 0.0
        while True:
            try:
                return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # flock has no time limit, and the holder may be paused
                if waited > PATIENCE_SECONDS:
                    raise UnavailableError(
                        f"The store is locked: another process has held {self.path} "
                        f"for {PATIENCE_SECONDS:g} s."
                    ) from None
            began = time.monotonic()
            time.sleep(min(0.00002 + waited / 20, 0.002))
            waited += time.monotonic() - began

    def __exit__(self, *error: object) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class SqliteFile:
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

    def prepare(self, *, create: bool) -> None:
        path = self.path
        if not path.parent.is_dir():
            raise StoreError(f"The folder {path.parent}, for the store, does not exist.")
        if path.exists() and not path.is_file():
            raise StoreError(f"The store {path} is a folder or a device, not a file.")
        size = path.stat().st_size if path.exists() else 0
        if not size and not create:
            raise StoreError(f"There is no store at {path}.")
        steps = sql.migrations("sqlite")
        if size and not self.write_lock.path.exists():  # leave nothing beside a stranger's file
            # A writer would fold their log into the file, and a reader leaves one where none was.
            mode = "ro" if path.with_name(f"{path.name}-wal").exists() else "rw"
            with closing(self._connect(mode)) as connection:
                self._version(connection, len(steps), size)
        with self.write_lock:
            # Made here, once: closing any other descriptor of the file drops SQLite's locks.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            self._connection = self._connect()
            version = self._version(self._connection, len(steps), size)
            self._connection.executescript(_SETTINGS)
            if self._connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise StoreError(f"{path} cannot use a write-ahead log here. Use PostgreSQL.")
            if version < len(steps):
                self._migrate(self._connection, steps, version)

    def _version(self, connection: sqlite3.Connection, known: int, size: int) -> int:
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
            sql.check_version(str(self.path), version, known)
            return int(version)
        if application or version or objects or (size and not pages):
            raise stranger
        return 0

    @staticmethod
    def _migrate(connection: sqlite3.Connection, steps: list[list[str]], version: int) -> None:
        statements = [statement for step in steps[version:] for statement in step]
        statements += [
            f"PRAGMA application_id = {APPLICATION_ID}",
            f"PRAGMA user_version = {len(steps)}",
        ]
        connection.executescript(f"BEGIN IMMEDIATE; {';'.join(statements)}; COMMIT")
