"""Where a definition was made, to tell one that is made again from a namesake."""

import inspect
from types import FrameType
from typing import Any, NamedTuple


class Origin(NamedTuple):
    function: Any
    frame: FrameType  # the one that has the decorator
    top: FrameType | None  # the module or notebook cell that was running

    @classmethod
    def of(cls, function: Any, frame: FrameType) -> "Origin":
        top: FrameType | None = frame
        while top is not None and not _is_top_level(top):
            top = top.f_back
        return cls(function, frame, top)

    def repeats(self, earlier: "Origin") -> bool:
        """Whether the same statement has run again, or its module or cell has."""
        if _name(self.function) != _name(earlier.function):
            return False
        if self.frame is earlier.frame:
            functions = [inspect.unwrap(each.function) for each in (self, earlier)]
            one, other = functions
            are_functions = all(map(inspect.isfunction, functions))
            # A factory's functions share their code too, but it is not this frame's own `def`.
            return (
                are_functions
                and one is not other
                and one.__code__ is other.__code__
                and any(one.__code__ is each for each in self.frame.f_code.co_consts)
            )
        if self.top is None or earlier.top is None or self.top is earlier.top:
            return False
        return self.top.f_globals.get("__name__") == earlier.top.f_globals.get("__name__")


def _is_top_level(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name.startswith("<") and not code.co_flags & inspect.CO_OPTIMIZED


def _name(function: Any) -> tuple[str, str]:
    named = function if hasattr(function, "__qualname__") else type(function)
    return named.__module__, named.__qualname__
