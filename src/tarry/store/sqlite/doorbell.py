"""The doorbell between processes on one machine: a named pipe for each, beside the SQLite file.

A pipe has no limit on its path, and one that nobody reads shows at once that its process is dead.
"""

import asyncio
import errno
import os
import random
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from tarry.errors import StoreError
from tarry.store.waking.notices import Notice, from_lines, to_messages

_ARRIVED = "arrived "  # and the id of the process


class FifoDoorbell:
    poll_seconds = 1.0

    def __init__(self, database: Path) -> None:
        self._folder = database.with_name(f"{database.name}-bells")
        self._own_id = ""
        self._own: int | None = None
        self._others: dict[str, int] = {}
        self._shuffle = random.Random().shuffle
        self._partial = b""

    async def open(self, own_id: str, on_notice: Callable[[Notice], None]) -> None:
        self._own_id, self._on_notice = own_id, on_notice
        try:
            self._folder.mkdir(0o700, exist_ok=True)
            # It gets its real name only once it has a reader, or it would pass for a dead one's.
            unready = self._folder / f".{own_id}"
            os.mkfifo(unready, 0o600)
            self._own = os.open(unready, os.O_RDWR | os.O_NONBLOCK)
            unready.rename(self._folder / own_id)
        except OSError as error:
            raise StoreError(f"Cannot make a pipe in {self._folder}: {error.strerror}.") from None
        _OPEN.add(self)
        asyncio.get_running_loop().add_reader(self._own, self._receive)
        for name in os.listdir(self._folder):
            if name != own_id and not name.startswith("."):
                self._connect(name)
        self._write([f"{_ARRIVED}{own_id}\n".encode()])

    def _connect(self, name: str) -> bool:
        """False if that process is gone."""
        if name not in self._others:
            try:
                self._others[name] = os.open(self._folder / name, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    (self._folder / name).unlink(missing_ok=True)
                # With its own pipe missing too, the folder was cleared and proves nothing.
                gone = error.errno in (errno.ENXIO, errno.ENOENT)
                return not (gone and (self._folder / self._own_id).exists())
        return True

    def _receive(self) -> None:
        if self._own is None:
            return
        with suppress(BlockingIOError):
            whole, _, self._partial = (self._partial + os.read(self._own, 2**16)).rpartition(b"\n")
            lines = whole.decode(errors="replace").splitlines()
            for line in lines:
                if line.startswith(_ARRIVED) and (name := line.removeprefix(_ARRIVED)).isalnum():
                    self._connect(name)
            for notice in from_lines(lines):
                self._on_notice(notice)

    def send(self, notices: list[Notice]) -> None:
        self._receive()  # a process may have arrived since the loop last read the pipe
        if self._others:
            self._write(to_messages(notices, select.PIPE_BUF))

    def _write(self, messages: list[bytes]) -> None:
        names = list(self._others)
        self._shuffle(names)  # so that no worker always hears of new runs first
        for name in names:
            try:
                for message in messages:
                    os.write(self._others[name], message)
            except BlockingIOError:
                continue  # it is paused or busy, and will poll
            except BrokenPipeError:
                os.close(self._others.pop(name))

    def is_gone(self, other_id: str) -> bool:
        if other_id in self._others:
            os.close(self._others.pop(other_id))
        return not self._connect(other_id)

    async def close(self) -> None:
        if self._own is not None:
            asyncio.get_running_loop().remove_reader(self._own)
            (self._folder / self._own_id).unlink(missing_ok=True)
        self.forget()

    def forget(self) -> None:
        for descriptor in (self._own, *self._others.values()):
            if descriptor is not None:
                os.close(descriptor)
        self._own, self._others = None, {}


def _forget_all() -> None:
    """A child that kept its parent's pipe open would make a dead parent look alive."""
    for doorbell in list(_OPEN):
        doorbell.forget()


_OPEN: WeakSet[FifoDoorbell] = WeakSet()
os.register_at_fork(after_in_child=_forget_all)
