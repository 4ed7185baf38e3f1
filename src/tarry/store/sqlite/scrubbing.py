"""Removing every byte of deleted rows from the files, without holding writers up for long.

`secure_delete` zeroes what a delete frees. But when SQLite rebuilds a page, it leaves old cells in
the page's unused middle, and about one deleted run in two hundred is still there. `VACUUM` would
remove them, and lock the store until it had copied all of it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tarry.model.events import FORMAT
from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.sqlite.file import SqliteFile

# By its first byte, the size of a b-tree page's header. See sqlite.org/fileformat.html.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MOST_PAGES = 2**25  # past this, the number that begins an overflow page can begin so too
_READER_MILLISECONDS = 20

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
    """It takes no lock, so `clean` looks at each again."""
    descriptor = _descriptor(path)
    size, found = _page_bytes(descriptor), []
    for first in range(0, os.fstat(descriptor).st_size, 256 * size):
        pages = os.pread(descriptor, 256 * size, first)
        places = range(0, len(pages), size)
        found += [first + at for at in places if _remains(pages[at : at + size])]
    return found


@contextmanager
def _alone(file: SqliteFile) -> Iterator[bool]:
    """Gives whether the write-ahead log is empty, which a reader can prevent."""
    connection = file.connection()
    with file.write_lock:
        connection.execute(f"PRAGMA busy_timeout = {_READER_MILLISECONDS}")
        try:
            is_busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            connection.execute(f"PRAGMA busy_timeout = {round(PATIENCE_SECONDS * 1000)}")
        yield not is_busy


def checkpoint(file: SqliteFile) -> bool:
    with _alone(file) as is_alone:
        return is_alone


def clean(offsets: list[int], file: SqliteFile) -> bool:
    connection = file.connection()
    pages, has_maps = connection.execute(
        "SELECT * FROM pragma_page_count, pragma_auto_vacuum"
    ).fetchone()
    if pages >= _MOST_PAGES or has_maps:  # a page's first byte does not tell its kind
        with file.write_lock:
            connection.execute("VACUUM")
        return checkpoint(file)
    with _alone(file) as is_alone:
        if not is_alone:
            return False
        connection.execute("BEGIN IMMEDIATE")
        try:
            # With this lock and an empty log, nothing can write to the file.
            if os.path.getsize(f"{file.path}-wal"):
                return False
            # A commit makes other connections drop their copies of the pages.
            connection.execute(f"PRAGMA user_version = {FORMAT}")
            _zero_remains(_descriptor(file.path), offsets)
            connection.execute("COMMIT")
        finally:
            connection.rollback()
        connection.execute("PRAGMA shrink_memory")
    return True


def _zero_remains(descriptor: int, offsets: list[int]) -> None:
    size = _page_bytes(descriptor)
    for offset in offsets:
        if (page := os.pread(descriptor, size, offset)) and (found := _remains(page)):
            os.pwrite(descriptor, bytes(found[1] - found[0]), offset + found[0])
    os.fsync(descriptor)
