"""What a page is given, and what it gives back. Neither knows about HTTP's plumbing."""

from dataclasses import dataclass
from typing import Any

from starlette.datastructures import ImmutableMultiDict

from tarry.errors import TarryError, UsageError
from tarry.store.store import Store


class NotFoundError(TarryError):
    """There is no such page, event or token."""


@dataclass(frozen=True)
class Visit:
    store: Store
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


def event_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise UsageError(f"An event's number is a whole number from 0, not {text!r:.40}.")
    return int(text)
