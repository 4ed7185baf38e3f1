"""What a commit tells those who wait.

A notice is only a hint: one may be lost, so whoever waits also looks at the store now and then.
Another process gets its `key`, and of the rest only what `sent_fields` counts. So no token, payload
or result ever leaves the process this way.
"""

from collections.abc import Iterable
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import astuple

from tarry.model.events import Ending
from tarry.model.ids import short_hash
from tarry.model.inbox import InboxPage
from tarry.store.custody import Taken

EVERYONE = "*"


class Notice(Struct, gc=False):
    sent_fields: ClassVar[int] = 1  # how many go to other processes; all of them are text

    key: str = EVERYONE  # listeners choose by the notice's class and this


Topic = tuple[type[Notice], str]  # a class of notice, and a key


class RunDue(Notice):
    """A run without an owner needs one now."""

    started_at: int | None = None  # if it is new


class RunDueLater(Notice):
    at: int | None = None


class RunAlert(Notice):
    """A run needs its owner to look at it. The key is that worker's id."""

    sent_fields = 2

    run_id: str = ""
    news: Taken | InboxPage | None = None
    log_end: tuple[int, int, int] | None = None  # the epoch, log and length that a page goes with


class RunLeft(Notice):
    """The run has ended, or has left the worker in this process. The key is its id."""

    ending: Ending | None = None


class TokenChanged(Notice):
    """The token was claimed or freed."""

    @staticmethod
    def key_for(token: str) -> str:
        return short_hash(token)


class Replied(Notice):
    """An `ask()` has its answer."""

    value: bytes | None = None

    @staticmethod
    def key_for(token: str, resume_id: str) -> str:
        return short_hash(token + resume_id)


class StreamWritten(Notice):
    """The key is the id of the stream's run."""


class WorkQueued(Notice):
    """A step waits only for a slot."""


class LimitReady(Notice):
    """A limit will have work to admit sooner than it said."""

    at: int | None = None


class WorkCalledOff(Notice):
    """A queued step that the worker runs is no longer wanted. The key is that worker's id."""


class ScheduleChanged(Notice):
    """One may tick sooner than it would have."""


class WorkersChanged(Notice):
    """One has joined, begun to stop, or left."""


class StoreInDoubt(Notice):
    """The store may not be as this process last saw it: it may be another server, say."""

    sent_fields = 0


class Closed(Notice):
    """This process has closed the store."""

    sent_fields = 0


_BY_NAME = {kind.__name__: kind for kind in Notice.__subclasses__()}


def to_messages(notices: Iterable[Notice], size: int) -> list[bytes]:
    """One line for each distinct notice, in messages of at most `size` bytes."""
    messages = [b""]
    for kind, fields in dict.fromkeys((type(n), astuple(n)[: n.sent_fields]) for n in notices):
        line = f"{kind.__name__} {' '.join(fields)}\n".encode()
        if len(messages[-1]) + len(line) > size:
            messages.append(b"")
        messages[-1] += line
    return messages


def from_lines(lines: Iterable[str]) -> list[Notice]:
    """Passes over lines that it does not know, which another release may send."""
    notices = []
    for name, *fields in (line.split(" ") for line in dict.fromkeys(lines)):
        if (kind := _BY_NAME.get(name)) and 0 < len(fields) == kind.sent_fields:
            notices.append(kind(*fields))
    return notices
