"""The front of a run's inbox, in its actor's memory."""

from collections import deque

from tarry.model import bounds
from tarry.model.inbox import InboxPage, Message


class Inbox:
    """A copy of the store's inbox from the first message not yet taken, up to one cursor.

    All that it learns comes through `add`, as pages. A page is the truth about its range, so it
    replaces whatever is held from its start on. That is how payloads that a disposal has removed
    are forgotten.
    """

    __slots__ = ("_bytes", "_cursor", "complete_at", "has_cancel", "is_behind", "messages")

    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self._bytes = 0
        self._cursor = 0
        self.complete_at = 0  # every message accepted before this is here, or taken
        self.has_cancel = False
        self.is_behind = False  # the store has more, or may have, and has not been asked since

    @property
    def first(self) -> int:
        """Where the store's inbox begins, once what was taken is in the log."""
        return self.messages[0].seq if self.messages else self._cursor

    def start_over(self, page: InboxPage) -> None:
        self._cursor, self._bytes, self.has_cancel = page.first, 0, False
        self.messages.clear()
        self.add(page)

    def append(self, page: InboxPage | None) -> None:
        """From a notice, which may have been overtaken. None is only word that there is more."""
        if page is None or page.first != self._cursor:
            self.is_behind = True
        else:
            self.add(page)

    def add(self, page: InboxPage) -> None:
        if page.first > self._cursor:
            self.is_behind = True
            return
        self.is_behind |= page.end < self._cursor  # a notice has overtaken it
        messages = self.messages
        if page.end == self._cursor == page.first and page.complete_at:  # nothing new
            self.complete_at = page.complete_at
            return
        while messages and messages[-1].seq >= page.first:
            self._bytes -= messages.pop().size
        if messages and (
            len(messages) >= bounds.INBOX_MESSAGES or self._bytes >= bounds.INBOX_BYTES
        ):
            page = InboxPage(page.first, page.first, [], None, page.has_cancel)
        for message in page.messages:
            messages.append(message)
            self._bytes += message.size
        self._cursor = page.end
        self.has_cancel |= page.has_cancel
        self.complete_at = page.complete_at or 0
        self.is_behind |= page.complete_at is None

    def take(self, count: int) -> list[Message]:
        taken = []
        for _ in range(count):
            taken.append(message := self.messages.popleft())
            self._bytes -= message.size
        return taken

    def asking_the_store(self) -> None:
        self.is_behind = False
