"""The lock on a file beside the database."""

import fcntl
import os
import time
from pathlib import Path

from tarry.store.backend import PATIENCE_SECONDS
from tarry.store.failures import UnavailableError
from tarry.store.sqlite import owner


class WriteLock:
    """Held around every write, checkpoint and close.

    Before SQLite 3.51.3, a commit that races another connection's checkpoint can be lost.
    """

    def __init__(self, database: Path, name: str = "lock") -> None:
        self.path = database.with_name(f"{database.name}-{name}")
        self._database = database
        self._descriptor: int | None = None

    def __enter__(self) -> None:
        if self._descriptor is None:
            owner.create(self.path, self._database if self._database.exists() else self.path.parent)
            self._descriptor = os.open(self.path, os.O_RDWR)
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
