"""The doorbell between processes on one machine: a named pipe for each, beside the SQLite file.

A pipe has no limit on its path, and one that nobody reads shows at once that its process is dead.
A missing one shows nothing, as anyone may have deleted it, so a dead one is kept for a while.
"""

import asyncio
import errno
import os
import random
import select
import signal
import time
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from tarry.errors import StoreError
from tarry.store.sqlite import owner
from tarry.store.waking.notices import Notice, Topic, from_lines, to_messages

_ARRIVED = "arrived "  # and the id of the process
_GONE = ".gone-"  # and the same
_KEEP_GONE_SECONDS = 3600
_BROKEN_PIPE = (signal.SIGPIPE,)


class FifoDoorbell:
    poll_seconds = 1.0
    presence = 0  # its id is enough
    tunings = 0

    def __init__(self, database: Path) -> None:
        self._database = database
        self._folder = database.with_name(f"{database.name}-bells")
        self._own_id = ""
        self._own: int | None = None
        self._others: dict[str, int] = {}
        self._shuffle = random.Random().shuffle
        self._partial = b""

    async def open(self, own_id: str, on_notice: Callable[[Notice], None]) -> None:
        self._own_id, self._on_notice = own_id, on_notice
        try:
            self._make_pipe()
        except OSError as error:
            raise StoreError(f"Cannot make a pipe in {self._folder}: {error.strerror}.") from None

    def _make_pipe(self) -> None:
        with suppress(FileExistsError):
            self._folder.mkdir(0o700)
            owner.hand_over(self._folder, like=self._database)
        # It gets its real name only once it has a reader, or it would pass for a dead one's.
        unready = self._folder / f".{self._own_id}"
        unready.unlink(missing_ok=True)
        os.mkfifo(unready, 0o600)
        own = os.open(unready, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        owner.hand_over(own, like=self._database)
        self._let_go()
        self._own = own
        _OPEN.add(self)
        asyncio.get_running_loop().add_reader(own, self._receive)
        unready.rename(self._folder / self._own_id)
        for name in os.listdir(self._folder):
            if name.startswith(_GONE):
                _remove_if_old(self._folder / name)
            elif name != self._own_id and not name.startswith("."):
                self._connect(name)
        self._write([f"{_ARRIVED}{self._own_id}\n".encode()])

    def _connect(self, name: str) -> bool:
        """Anew. False if that process is gone."""
        earlier, pipe, grave = self._others.get(name), self._folder / name, f"{_GONE}{name}"
        try:
            self._others[name] = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                return not os.path.exists(self._folder / grave)
            with suppress(OSError):  # another process was first
                os.utime(pipe)
                pipe.rename(self._folder / grave)
            return False
        if earlier is not None:
            os.close(earlier)
        return True

    def _receive(self) -> None:
        if self._own is None:
            return
        with suppress(BlockingIOError):
            whole, _, self._partial = (self._partial + os.read(self._own, 2**16)).rpartition(b"\n")
            lines = whole.decode(errors="replace").splitlines()
            for line in lines:
                if line.startswith(_ARRIVED) and (name := line.removeprefix(_ARRIVED)).isalnum():
                    self._forget_departed()
                    self._connect(name)
            for notice in from_lines(lines):
                self._on_notice(notice)

    def _forget_departed(self) -> None:
        pipes = select.poll()
        for descriptor in self._others.values():
            pipes.register(descriptor, select.POLLOUT)
        unread = {
            each for each, state in pipes.poll(0) if state & (select.POLLERR | select.POLLHUP)
        }
        for name in [name for name, descriptor in self._others.items() if descriptor in unread]:
            os.close(self._others.pop(name))

    def hear(self, topic: Topic, since: int) -> None:
        """Every notice comes anyway."""

    def stop_hearing(self, topic: Topic) -> None:
        pass

    def send(self, notices: list[Notice]) -> None:
        self._receive()  # a process may have arrived since the loop last read the pipe
        if self._others:
            self._write(to_messages(notices, select.PIPE_BUF))

    def _write(self, messages: list[bytes]) -> None:
        names = list(self._others)
        self._shuffle(names)  # so that no worker always hears of new runs first
        # A script may have set SIGPIPE to end it, and a reader can leave at any moment.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _BROKEN_PIPE)
        try:
            for name in names:
                self._write_to(name, messages)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _write_to(self, name: str, messages: list[bytes]) -> None:
        try:
            for message in messages:
                os.write(self._others[name], message)
        except BlockingIOError:
            pass  # it is paused or busy, and will poll
        except BrokenPipeError:
            os.close(self._others.pop(name))
            if signal.SIGPIPE in signal.sigpending():
                signal.sigwait(_BROKEN_PIPE)

    async def absent(self, others: Mapping[str, int]) -> Container[str]:
        if not os.path.exists(self._folder / self._own_id):
            with suppress(OSError):  # the polls make up for it meanwhile
                self._make_pipe()
        return {*filter(self.is_gone, others)}

    def is_gone(self, other_id: str) -> bool:
        return not self._connect(other_id)

    async def close(self) -> None:
        if self._own is not None:
            (self._folder / self._own_id).unlink(missing_ok=True)
        self._let_go()

    def _let_go(self) -> None:
        if self._own is not None:
            asyncio.get_running_loop().remove_reader(self._own)
        self.forget()

    def forget(self) -> None:
        for descriptor in (self._own, *self._others.values()):
            if descriptor is not None:
                os.close(descriptor)
        self._own, self._others = None, {}


def _remove_if_old(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.stat().st_mtime < time.time() - _KEEP_GONE_SECONDS:
            path.unlink()


def _forget_all() -> None:
    """A child that kept its parent's pipe open would make a dead parent look alive."""
    for doorbell in list(_OPEN):
        doorbell.forget()


_OPEN: WeakSet[FifoDoorbell] = WeakSet()
os.register_at_fork(after_in_child=_forget_all)
