"""The arguments of a step that has a decorator, which may read them by place or supply some.

The function's signature then says only roughly what the caller passes. The step gets its arguments
just as the caller spelt them. One is converted only if it is plain which parameter it is for.
"""

import inspect
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tarry.codec.signature import Args, Signature
from tarry.errors import ArgumentError

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_MOST_SUPPLIED = 3  # leading arguments
_SUPPLIED: Any = object()


class Spelling(NamedTuple):
    """How one call gave its arguments. It reads them as a `Signature` does."""

    signature: Signature
    by_place: int

    def same_call(self, recorded: bytes, current: bytes) -> bool:
        return self.signature.same_call(recorded, current)

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]:
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, value in self.signature.decode_named(data).items():
            kind = self.signature.parameters[name].kind
            if kind is _Parameter.VAR_POSITIONAL:
                args += value
            elif kind is _Parameter.VAR_KEYWORD:
                kwargs |= value
            elif len(args) < self.by_place:
                args.append(value)
            else:
                kwargs[name] = value
        return tuple(args), kwargs


class Wrapped:
    def __init__(self, signature: Signature) -> None:
        self._declared = signature
        self._unchecked: dict[tuple[Signature, int], Signature] = {}

    @cached_property
    def _visible(self) -> Signature:
        """Without the parameters that only the decorator can fill, such as a session."""
        declared = self._declared
        return declared.with_parameters(
            each for name, each in declared.parameters.items() if declared.can_store(name)
        )

    @cached_property
    def _readings(self) -> list[Signature]:
        """With none of the leading parameters supplied, then more. Then with any left out."""
        strict = [self._visible]
        while strict[-1].parameters and len(strict) <= _MOST_SUPPLIED:
            strict.append(strict[-1].without_first)
        return strict + [each.with_parameters(_loosened(each.parameters)) for each in strict]

    def encode(self, args: Args, kwargs: Mapping[str, Any]) -> tuple[Spelling, bytes]:
        reading = self._reading(args, kwargs)
        return Spelling(reading, len(args)), reading.encode(args, kwargs)

    def _reading(self, args: Args, kwargs: Mapping[str, Any]) -> Signature:
        for whole in (self._declared, self._visible):
            if whole.binds(args, kwargs) and not self._may_be_shifted(whole, args, kwargs):
                return whole
        for reading in self._readings:
            if reading.binds(args, kwargs):  # it only gives the arguments their names
                if (key := (reading, len(args))) not in self._unchecked:
                    self._unchecked[key] = self._with_unchecked(reading, len(args))
                return self._unchecked[key]
        raise ArgumentError(f"{self._declared.name}(): an argument is given twice")

    def _may_be_shifted(self, whole: Signature, args: Args, kwargs: Mapping[str, Any]) -> bool:
        """Whether the arguments fit as well if the decorator adds or keeps the first."""
        if not args or whole.matches(args, kwargs):
            return False
        if self._declared.hides_leading:
            return True
        if whole is self._declared and not whole.can_store(next(iter(whole.parameters))):
            return True
        shifted = whole.without_first
        return (
            not whole.annotates_first
            and shifted.binds(args, kwargs)
            and shifted.matches(args, kwargs)
        )

    def _with_unchecked(self, reading: Signature, count: int) -> Signature:
        anything = self._declared.any_argument
        return reading.with_parameters(
            each.replace(annotation=anything)
            if each.kind is _Parameter.VAR_POSITIONAL
            or (place < count and each.kind < _Parameter.VAR_POSITIONAL)
            else each
            for place, each in enumerate(reading.parameters.values())
        )


def _loosened(parameters: Mapping[str, _Parameter]) -> Iterable[_Parameter]:
    """All optional, and with room for arguments that the decorator keeps for itself."""
    loose = [
        each.replace(default=_SUPPLIED) if each.default is _Parameter.empty else each
        for each in parameters.values()
        if each.kind not in _VARIADIC
    ]
    for name, kind in zip(("args", "kwargs"), _VARIADIC, strict=True):
        own = [each for each in parameters.values() if each.kind is kind]
        loose += own or [_Parameter(f"_{name}" if name in parameters else name, kind)]
    return sorted(loose, key=lambda each: each.kind)
