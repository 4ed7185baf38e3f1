"""A run's inbox as its worker sees it: messages, a page at a time."""

from msgspec import Struct

from tarry.model.events import AnyEvent


class Message(Struct, gc=False):
    """An event that the store has accepted for a run, and that its log does not have yet."""

    seq: int
    accepted_at: int
    size: int
    event: AnyEvent
    # Whether the commit that read it also moved the run's fence. If so, a store that still has
    # that fence still has this message.
    behind_fence: bool = False


class InboxPage(Struct, gc=False):
    """Every message from `first` up to `end`. A disposal may have left gaps between them."""

    first: int
    end: int
    messages: list[Message]
    complete_at: int | None  # if the inbox has nothing after `end`: when that was so
    has_cancel: bool = False  # anywhere in the inbox
