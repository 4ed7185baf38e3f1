"""The arguments of a step that has a decorator, which may read them by place or supply some.

The function's signature then says only roughly what the caller passes. The step gets its arguments
just as the caller spelt them. One is converted only if it is plain which parameter it is for.
"""

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tarry.codec.signature import VARIADIC, Args, Signature, same_values
from tarry.errors import ArgumentError, SerializationError, TypeValidationError

_Parameter = inspect.Parameter
_MISFITS = (SerializationError, TypeValidationError)
_MOST_SUPPLIED = 3  # leading arguments
_SUPPLIED: Any = object()


class Spelling(NamedTuple):
    """How one call gave its arguments. It reads them as a `Signature` does."""

    signature: Signature
    by_place: int
    reading: int  # with `by_place`, what another process needs to read it too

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

    @cached_property
    def _wholes(self) -> list[Signature]:
        """Those in which a call has all its arguments, and maybe keywords for the decorator."""
        exact = [self._declared, self._visible]
        return exact + [each.with_parameters(_with_keywords(each.parameters)) for each in exact]

    def encode(self, args: Args, kwargs: Mapping[str, Any]) -> tuple[Spelling, bytes]:
        for number, whole in enumerate(self._wholes):
            if whole.binds(args, kwargs) and (data := self._if_plain(whole, args, kwargs)):
                return Spelling(whole, len(args), number), data
        for number, reading in enumerate(self._readings, len(self._wholes)):
            if reading.binds(args, kwargs):  # it only gives the arguments their names
                spelling = self.spelling(len(args), number)
                return spelling, spelling.signature.encode_veiled(args, kwargs)
        raise ArgumentError(f"{self._declared.name}(): an argument is given twice")

    def spelling(self, by_place: int, number: int) -> Spelling:
        if number < len(self._wholes):
            return Spelling(self._wholes[number], by_place, number)
        reading = self._readings[number - len(self._wholes)]
        if (key := (reading, by_place)) not in self._unchecked:
            self._unchecked[key] = self._with_unchecked(reading, by_place)
        return Spelling(self._unchecked[key], by_place, number)

    def _if_plain(self, whole: Signature, args: Args, kwargs: Mapping[str, Any]) -> bytes | None:
        """None if the arguments would be others, were the decorator to add or keep the first."""
        if not args:
            return whole.encode(args, kwargs)
        is_exact = whole.matches(args, kwargs)
        supplies_first = not whole.can_store(next(iter(whole.parameters)))
        if not is_exact and (whole.hides_leading or supplies_first):
            return None
        try:
            data = whole.encode(args, kwargs)
        except _MISFITS:
            if _encoded(whole.without_first, args, kwargs) is None:
                raise
            return None
        if is_exact or any(isinstance(each, Iterator) for each in args):  # it is spent now
            return data
        shifted = _encoded(whole.without_first, args, kwargs)
        return data if shifted is None or same_values(data, shifted) else None

    def _with_unchecked(self, reading: Signature, count: int) -> Signature:
        anything = self._declared.any_argument
        return reading.with_parameters(
            each.replace(annotation=anything)
            if each.kind is _Parameter.VAR_POSITIONAL
            or (place < count and each.kind < _Parameter.VAR_POSITIONAL)
            else each
            for place, each in enumerate(reading.parameters.values())
        )


def _encoded(signature: Signature, args: Args, kwargs: Mapping[str, Any]) -> bytes | None:
    try:
        return signature.encode(args, kwargs)
    except _MISFITS:
        return None


def _with_keywords(parameters: Mapping[str, _Parameter]) -> list[_Parameter]:
    return _with_variadic([*parameters.values()], "kwargs", _Parameter.VAR_KEYWORD)


def _loosened(parameters: Mapping[str, _Parameter]) -> list[_Parameter]:
    """All optional, and with room for arguments that the decorator keeps for itself."""
    loose = [
        each.replace(default=_SUPPLIED)
        if each.default is _Parameter.empty and each.kind not in VARIADIC
        else each
        for each in _with_keywords(parameters)
    ]
    return _with_variadic(loose, "args", _Parameter.VAR_POSITIONAL)


def _with_variadic(parameters: list[_Parameter], name: str, kind: Any) -> list[_Parameter]:
    if all(each.kind is not kind for each in parameters):
        is_taken = any(each.name == name for each in parameters)
        parameters = [*parameters, _Parameter(f"_{name}" if is_taken else name, kind)]
    return sorted(parameters, key=lambda each: each.kind)
