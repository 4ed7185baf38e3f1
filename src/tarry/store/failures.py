"""The ways in which a database can fail."""

from tarry.errors import StoreError


class UnavailableError(StoreError):
    """A failure that may pass. If it was a commit that failed, it may still have happened."""


class DroppedError(UnavailableError):
    """A connection that used to work has gone silent. That says nothing of a new one."""


class RefusedError(StoreError):
    """The database would not take what a transaction wrote, and has rolled all of it back."""


class NoRoomError(RefusedError, UnavailableError):
    """A refusal that may pass."""
