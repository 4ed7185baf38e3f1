"""What root makes for a store belongs to the store's user, who could not open it otherwise."""

import os
from contextlib import suppress
from pathlib import Path


def hand_over(made: int | Path, like: Path) -> None:
    """SQLite does the same for its own `-wal` and `-shm`."""
    if os.geteuid() == 0:
        with suppress(OSError):  # a container's or a network disk's root may not
            owner = like.stat()
            os.chown(made, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(made, int))


def create(path: Path, like: Path) -> None:
    """Makes a private file, unless there is one."""
    with suppress(FileExistsError):
        made = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        hand_over(made, like)
        os.close(made)
