"""What a body has chosen that no event records, and that a replay must choose again."""

from collections.abc import Iterable

from msgspec import Struct


class Pin(Struct, array_like=True, frozen=True, gc=False):
    """The value that a setting has for a run, from one of its operations on."""

    name: str
    first_op: int
    value: str


class Choices(Struct, frozen=True):
    patches: tuple[str, ...] = ()  # those that are on
    pins: tuple[Pin, ...] = ()

    @classmethod
    def stored(cls, patches: Iterable[str], pins: Iterable[Pin]) -> "Choices":
        """Format 1 kept each pin among the patches, as its fields joined by NUL."""
        entries = [patch.split("\0") for patch in patches]
        older = [Pin(each[0], int(each[1]), each[-1]) for each in entries if len(each) > 1]
        choices = cls(tuple(each[0] for each in entries if len(each) == 1), (*older, *pins))
        return NO_CHOICES if choices == NO_CHOICES else choices


NO_CHOICES = Choices()
