"""Failures that tell of a mistake in a deploy, and not of the run's own affairs."""

import traceback

from tarry.codec import failures
from tarry.model.failure import Failure
from tarry.runtime import endings, sites

_KINDS = (NameError, AttributeError, TypeError, ImportError)
_UNREADABLE = "__tarry_unreadable__"


class Slip(Exception):
    """The body has ended so, and the log has nothing that follows from it."""

    def __init__(self, failure: Failure, outline: str, *, has_begun: bool) -> None:
        self.failure = failure
        self.outline = outline  # with no value in it
        self.has_begun = has_begun  # if not, the function cannot be called with the arguments


def mark_unreadable(error: BaseException) -> None:
    """The error is that today's classes refuse a value which the log holds."""
    vars(error)[_UNREADABLE] = True


def in_arguments(error: BaseException, site: str) -> Slip:
    outline = f"The workflow at {site} cannot be called with the run's arguments."
    return Slip(failures.capture(error), outline, has_begun=False)


def in_body(error: BaseException, position: int) -> Slip | None:
    """`position` is the number of events that the body has seen."""
    parts = [error]
    for part in parts:
        if isinstance(part, BaseExceptionGroup):
            parts += part.exceptions
        elif not (isinstance(part, _KINDS) or _UNREADABLE in vars(part)):
            return None
        if endings.came_before(part, position):
            return None
    first = next(part for part in parts if not isinstance(part, BaseExceptionGroup))
    site = sites.innermost(traceback.walk_tb(first.__traceback__))
    outline = f"The body raises {type(first).__name__} at {site}."
    return Slip(failures.capture(error), outline, has_begun=True)
