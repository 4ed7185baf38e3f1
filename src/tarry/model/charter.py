"""What holds for a whole store. The names of the fields are the stored format."""

from typing import Literal

from msgspec import Struct


class Move(Struct, frozen=True):
    """A copy to another database, as one of its two ends has it."""

    id: str
    state: Literal["leaving", "gone", "arriving"]
    other: str  # the name of the other end

    def refusal(self, name: str) -> str:
        return {
            "leaving": f"{name} is being copied to {self.other}. Run `tarry copy` again to finish "
            "that, or with --abort to use this store.",
            "gone": f"{name} has moved to {self.other}. Use that store.",
            "arriving": f"{name} is an unfinished copy of {self.other}. "
            "Run `tarry copy` again to finish it.",
        }[self.state]


class Charter(Struct, frozen=True, omit_defaults=True):
    id: str = ""  # given by the first write, and kept by a copy
    has_clear: bool = True  # values that no key has encrypted may be there
    # The store's secret, wrapped by each key that may have encrypted something, by the key's id.
    secrets: dict[str, bytes] = {}
    retired: list[str] = []  # keys that a rotation has replaced, and that encrypt nothing more
    move: Move | None = None
