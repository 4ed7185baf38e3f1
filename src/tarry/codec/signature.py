"""A function's arguments, bound by name and stored as one value."""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from msgspec import Raw, msgpack

from tarry.codec import wire
from tarry.codec.typed import Codec
from tarry.errors import TarryError, TypeValidationError

_Parameter = inspect.Parameter
_split = msgpack.Decoder(dict[str, Raw]).decode


class Signature:
    def __init__(self, function: Callable[..., Any], name: str, scope: Mapping[str, Any]) -> None:
        self._function = function
        self._name = name
        self._scope = scope
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            self._signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        else:
            self._signature = inspect.signature(function)
        self.parameters = self._signature.parameters
        self._names = tuple(self.parameters)
        kinds = {parameter.kind for parameter in self.parameters.values()}
        self._takes_positions = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD}
        self._takes_names = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY}

    # Resolved at first use, when the classes named further down the module exist.
    @cached_property
    def result(self) -> Codec:
        return Codec(self._resolve(self._signature.return_annotation))

    @cached_property
    def _codecs(self) -> dict[str, tuple[Codec, str]]:
        codecs = {}
        for name, parameter in self.parameters.items():
            annotation = self._resolve(parameter.annotation)
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                annotation = tuple.__class_getitem__((annotation, ...))
            elif parameter.kind is _Parameter.VAR_KEYWORD:
                annotation = dict.__class_getitem__((str, annotation))
            elif parameter.default is None and annotation is not Any:
                annotation = typing.Optional[annotation]  # noqa: UP045
            codecs[name] = Codec(annotation), f"{self._name}() argument {name}"
        return codecs

    @cached_property
    def _scalars(self) -> tuple[type | None, ...]:
        """Arguments of exactly these types need no look."""
        return tuple(codec.scalar for codec, _ in self._codecs.values())

    def _resolve(self, annotation: Any) -> Any:
        if annotation is _Parameter.empty:
            return Any
        holder = SimpleNamespace(__annotations__={"it": annotation})
        module = getattr(inspect.unwrap(self._function), "__globals__", {})
        try:
            hint = typing.get_type_hints(holder, module, self._scope, include_extras=True)["it"]
        except (NameError, AttributeError, TypeError, SyntaxError):
            # It means something to type checkers only. A value that needs it is refused.
            return Any
        return Any if hint in (typing.NoReturn, typing.Never) else hint

    def required(self) -> list[str]:
        variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
        return [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is _Parameter.empty and parameter.kind not in variadic
        ]

    def encode(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, defaults: bool = False
    ) -> bytes:
        if self._takes_positions and not kwargs and len(args) == len(self._names):
            named = dict(zip(self._names, args))  # noqa: B905
            if (*map(type, args),) == self._scalars:
                try:
                    return wire.check_size(wire.pack(named))
                except (OverflowError, UnicodeError):
                    pass  # a huge integer, or text that is not UTF-8
            return self._encode_named(named.items())
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise _BadCall(f"{self._name}(): {error}") from None
        if defaults:
            bound.apply_defaults()
        return self._encode_named(bound.arguments.items())

    def _encode_named(self, named: typing.Iterable[tuple[str, Any]]) -> bytes:
        codecs, fields = self._codecs, {}
        for name, value in named:
            codec, what = codecs[name]
            fields[name] = Raw(codec.encode(value, what))
        return wire.check_size(wire.pack(fields))

    def decode(self, data: bytes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._takes_names and None not in self._scalars:
            named = wire.decode(data)
            if (*named,) == self._names and (*map(type, named.values()),) == self._scalars:
                return (), named
        codecs, named = self._codecs, {}
        for name, field in _split(data).items():
            if name not in codecs:
                raise _BadCall(f"{self._name}() has no parameter {name!r}.")
            codec, what = codecs[name]
            named[name] = codec.decode(field, what)
        return ((), named) if self._takes_names else self.arrange(named)

    def arrange(self, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments given by name, in the form that the function takes them."""
        bound = inspect.BoundArguments(self._signature, named)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def same_call(self, recorded: bytes, current: bytes) -> bool:
        """Whether two calls differ only in spelling, such as a default that one writes out."""
        return self._digests(recorded) == self._digests(current)

    def _digests(self, data: bytes) -> dict[str, bytes]:
        digests = {name: wire.digest(bytes(field)) for name, field in _split(data).items()}
        for name, parameter in self.parameters.items():
            if name not in digests and parameter.default is not _Parameter.empty:
                try:
                    digests[name] = wire.digest(self._codecs[name][0].encode(parameter.default))
                except TarryError:
                    continue  # a step's default need not be storable
        return digests


class _BadCall(TypeValidationError, TypeError):
    """Arguments that do not bind. It is a TypeError too, as for any function."""


def describe_call(name: str, arguments: bytes, width: int = 200) -> str:
    named = wire.decode_for_display(arguments)
    text = ", ".join(f"{key}={value!r:.{width}}" for key, value in named.items())
    return f"{name}({text if len(text) <= width else text[:width] + '…'})"
