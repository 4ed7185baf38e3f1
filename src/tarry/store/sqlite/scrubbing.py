"""Removing every byte of deleted rows from the files, without holding writers up for long.

`secure_delete` zeroes what a delete frees. But when SQLite rebuilds a page, it leaves old cells in
the page's unused middle, and about one deleted run in two hundred is still there. `VACUUM` would
remove them, and lock the store until it had copied all of it.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tarry.errors import StoreError
from tarry.model.events import FORMAT
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.sqlite.file import SqliteFile
from tarry.store.sqlite.lock import WriteLock

# By its first byte, the size of a b-tree page's header. See sqlite.org/fileformat.html.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES = 2**25  # past this, the number that begins an overflow page can begin so too
_READER_MILLISECONDS = 20
_SECONDS_BETWEEN_TRIES = 0.1
_OPEN_A_READ = "BEGIN; SELECT count(*) FROM sqlite_master"

# Closing a descriptor of the file would drop this process's locks on it, so each is kept.
_descriptors: dict[tuple[int, int], int] = {}
_opening = threading.Lock()


def _descriptor(path: Path) -> int:
    with _opening:
        for key in [key for key, each in _descriptors.items() if not os.fstat(each).st_nlink]:
            os.close(_descriptors.pop(key))
        found = path.stat()
        if (key := (found.st_dev, found.st_ino)) not in _descriptors:
            _descriptors[key] = os.open(path, os.O_RDWR)
        return _descriptors[key]


def _page_bytes(descriptor: int) -> int:
    size = int.from_bytes(os.pread(descriptor, 2, 16))
    return 2**16 if size == 1 else size


def _remains(page: bytes) -> tuple[int, int] | None:
    """Where its unused middle begins and ends, if anything is there."""
    if (header := _HEADER_BYTES.get(page[0])) is None:
        return None
    start, end = header + 2 * int.from_bytes(page[3:5]), int.from_bytes(page[5:7]) or 2**16
    if end > len(page):  # a free page can hold anything, and its neighbour must not be touched
        return None
    return (start, end) if page.count(0, start, end) < end - start else None


def pages_with_remains(path: Path) -> list[int]:
    """It takes no lock, so `_clean` looks at each again."""
    descriptor = _descriptor(path)
    size, found = _page_bytes(descriptor), []
    for first in range(0, os.fstat(descriptor).st_size, 256 * size):
        pages = os.pread(descriptor, 256 * size, first)
        places = range(0, len(pages), size)
        found += [first + at for at in places if _remains(pages[at : at + size])]
    return found


def _pages_in_the_log(path: Path) -> Iterator[int]:
    with open(f"{path}-wal", "rb", buffering=0) as log:
        header = log.read(32)
        size, salts = int.from_bytes(header[8:12]), header[16:24]
        while (frame := log.read(24)) and frame[8:16] == salts:
            yield (int.from_bytes(frame[:4]) - 1) * size
            log.seek(size, os.SEEK_CUR)


def scrub(file: SqliteFile) -> None:
    """Others commit during the search, and can move a page, remains and all, past it.

    So a read is kept open, which keeps all that they write in the log, to be looked at too.
    """
    path = file.path
    # One at a time, as each one's read would keep the other from emptying the log.
    with closing(WriteLock(path, "scrub")) as turn, turn, closing(SqliteFile(path)) as witness:
        witness.connection().executescript(_OPEN_A_READ)
        offsets = {*pages_with_remains(path)}
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < give_up_at:
            with file.write_lock:
                offsets.update(_pages_in_the_log(path))
                witness.connection().rollback()
                if _clean(file, offsets):
                    return
                witness.connection().executescript(_OPEN_A_READ)
            time.sleep(_SECONDS_BETWEEN_TRIES)
    raise StoreError(
        f"Another program is reading {path}, so what was removed is still in its files. "
        "Repeat this once that has ended."
    )


def _empty_the_log(connection: sqlite3.Connection) -> bool:
    """A reader can prevent that."""
    connection.execute(f"PRAGMA busy_timeout = {_READER_MILLISECONDS}")
    is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    connection.execute(f"PRAGMA busy_timeout = {round(PATIENCE_SECONDS * 1000)}")
    return not is_busy


def _clean(file: SqliteFile, offsets: set[int]) -> bool:
    connection = file.connection()
    if not _empty_the_log(connection):
        return False
    pages, has_maps = connection.execute(
        "SELECT * FROM pragma_page_count, pragma_auto_vacuum"
    ).fetchone()
    if pages >= _MOST_PAGES or has_maps:  # a page's first byte does not tell its kind
        connection.execute("VACUUM")
        return _empty_the_log(connection)
    connection.execute("BEGIN IMMEDIATE")
    try:
        # With this lock and an empty log, nothing can write to the file.
        if os.path.getsize(f"{file.path}-wal"):
            return False
        # A commit makes other connections drop their copies of the pages.
        connection.execute(f"PRAGMA user_version = {FORMAT}")
        _zero_remains(_descriptor(file.path), sorted(offsets))
        connection.execute("COMMIT")
    finally:
        connection.rollback()
    return True


def _zero_remains(descriptor: int, offsets: list[int]) -> None:
    size = _page_bytes(descriptor)
    for offset in offsets:
        if (page := os.pread(descriptor, size, offset)) and (found := _remains(page)):
            os.pwrite(descriptor, bytes(found[1] - found[0]), offset + found[0])
    os.fsync(descriptor)
