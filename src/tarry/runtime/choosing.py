"""A body's patches, and the settings that are pinned for its run."""

from tarry.model import limits
from tarry.model.choices import Choices, Pin
from tarry.runtime.journal import Journal


class Chooser:
    __slots__ = ("_first_values", "_journal", "_patches", "made")

    def __init__(self, journal: Journal, made: Choices) -> None:
        self._journal = journal
        self.made = made
        self._first_values: dict[str, str] | None = None
        self._patches = dict.fromkeys(made.patches, True)

    def patched(self, name: str) -> bool:
        name = limits.check_name("patch name", name)
        if name not in self._patches:
            self._patches[name] = not self._journal.replaying
            if self._patches[name]:
                self.made = Choices((*self.made.patches, name), self.made.pins)
        return self._patches[name]

    def once(self, name: str, today: str) -> str:
        """A value as it was when the run first asked for it."""
        if self._first_values is None:
            self._first_values = {pin.name: pin.value for pin in self.made.pins}
        if name not in self._first_values:
            self._first_values[name] = today
            self.made = Choices(self.made.patches, (*self.made.pins, Pin(name, 0, today)))
        return self._first_values[name]

    def pinned(self, name: str, today: str) -> str:
        """A setting as it was when the run first came this way."""
        issued = self._journal.issued
        pins = [pin for pin in self.made.pins if pin.name == name and pin.first_op <= issued]
        earlier = sorted(pins, key=lambda pin: pin.first_op)[-1].value if pins else None
        if earlier is not None and (self._journal.replaying or earlier == today):
            return earlier
        if today or earlier is not None:  # also in a replay that finds none, for what follows
            self.made = Choices(self.made.patches, (*self.made.pins, Pin(name, issued, today)))
        return today
