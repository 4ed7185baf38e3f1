"""What a page is given, and what it gives back. Neither knows about HTTP's plumbing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import ImmutableMultiDict

from tarry.errors import TarryError, UsageError
from tarry.store.locations import Location
from tarry.store.store import Store

ROWS = 50  # of a list


class NotFoundError(TarryError):
    """There is no such page, event or token."""


class RefusedFormError(TarryError):
    def __init__(
        self, message: str, by_field: dict[str, str], renewed: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.by_field = by_field
        self.renewed = renewed or {}  # hidden fields, for sending it again


@dataclass(frozen=True)
class Visit:
    store: Store
    outboxes: Sequence[Location]
    path: dict[str, str]
    given: ImmutableMultiDict[str, str]  # the form if the page takes one, or else the query

    def text(self, name: str) -> str:
        return self.given.get(name, "")


class Page:
    def __init__(self, template: str, **shown: Any) -> None:
        self.template, self.shown = template, shown


@dataclass(frozen=True)
class Redirect:
    path: str


def whole_number(whose: str, text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise UsageError(f"{whose} number is a whole number from 0, not {text!r:.40}.")
    return int(text)
