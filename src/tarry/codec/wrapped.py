"""The arguments of a step that has a decorator, which may read them by place or supply some.

The function's signature then says only roughly what the caller passes. The step gets its arguments
just as the caller spelt them, each under the annotation of the parameter that it seems meant for.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tarry.codec.signature import Args, Signature
from tarry.errors import ArgumentError, SerializationError, TarryError, TypeValidationError

_Parameter = inspect.Parameter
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
        self._signature = signature

    @cached_property
    def _readings(self) -> list[Signature]:
        """With none of the leading parameters supplied, then more. Then with any left out."""
        strict = [self._signature]
        while strict[-1].parameters and len(strict) <= _MOST_SUPPLIED:
            strict.append(strict[-1].without_first)
        return strict + [each.with_parameters(_loosened(each.parameters)) for each in strict]

    def encode(self, args: Args, kwargs: Mapping[str, Any]) -> tuple[Spelling, bytes]:
        refusal: TarryError | None = None
        for reading in self._likely_readings(args, kwargs):
            try:
                return Spelling(reading, len(args)), reading.encode(args, kwargs)
            except (SerializationError, TypeValidationError) as error:
                refusal = refusal or error
        raise refusal or ArgumentError(f"{self._signature.name}(): an argument is given twice")

    def _likely_readings(self, args: Args, kwargs: Mapping[str, Any]) -> Iterator[Signature]:
        declared = self._signature
        is_complete = declared.binds(args, kwargs)
        if is_complete and declared.annotates_first:
            yield declared
        possible = [each for each in self._readings if each.binds(args, kwargs)]
        if is_complete:  # any other reading must then be plainly better
            others = [each for each in possible[1:] if each.annotates_first]
            yield from (each for each in [declared, *others] if each.matches(args, kwargs))
            yield declared
        else:
            yield from sorted(
                possible,
                key=lambda each: (not each.annotates_first, not each.matches(args, kwargs)),
            )


def _loosened(parameters: Mapping[str, _Parameter]) -> list[_Parameter]:
    """All optional, and with room for arguments that the decorator keeps for itself."""
    loose = [
        each.replace(default=_SUPPLIED) if each.default is _Parameter.empty else each
        for each in parameters.values()
        if each.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
    ]
    for name, kind in (("args", _Parameter.VAR_POSITIONAL), ("kwargs", _Parameter.VAR_KEYWORD)):
        own = [each for each in parameters.values() if each.kind is kind]
        loose += own or [_Parameter(f"_{name}" if name in parameters else name, kind)]
    return sorted(loose, key=lambda each: each.kind)
