"""A function's arguments, bound by name and stored as one value."""

import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from msgspec import Raw, msgpack
from typing_extensions import Format, get_annotations

from tarry.codec import annotations, comparing, decoding, format_1, wire
from tarry.codec.typed import Codec
from tarry.errors import ArgumentError, TarryError
from tarry.model.events import FORMAT

_Parameter = inspect.Parameter
_split = msgpack.Decoder(dict[str, Raw]).decode
VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
Args = tuple[Any, ...]


def layers(function: Any) -> Iterator[Any]:
    """The callable, and each that it wraps, down to the function that declares the parameters."""
    for _ in range(sys.getrecursionlimit()):
        yield function
        if isinstance(function, partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif not inspect.isroutine(function) and inspect.isfunction(type(function).__call__):
            function = type(function).__call__
        else:
            return


def _declared(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    options: dict[str, Any] = {"follow_wrapped": follow_wrapped}
    if sys.version_info >= (3, 14):
        options["annotation_format"] = Format.FORWARDREF
    try:
        return inspect.signature(function, **options)
    except ValueError:  # some built-in functions do not say
        return inspect.signature(lambda *args, **kwargs: None)


def _has_own_leading_parameter(wrapper: Any) -> bool:
    own = _declared(wrapper, follow_wrapped=False).parameters
    return any(
        each.kind < _Parameter.VAR_POSITIONAL and name != inner
        for (name, each), inner in zip(own.items(), _declared(wrapper).parameters, strict=False)
    )


def result_annotation(function: Any) -> Any:
    """None if it has none, or a decorator may return something else."""
    *outer, innermost = layers(function)
    if isinstance(innermost, type):
        return innermost
    if not inspect.isfunction(innermost) or any(hasattr(each, "__wrapped__") for each in outer):
        return None
    declared = get_annotations(innermost, format=Format.FORWARDREF).get("return")
    if declared is None or isinstance(declared, type):
        return declared
    return annotations.resolve(declared, innermost.__globals__, {})


class Signature:
    def __init__(
        self,
        declared: inspect.Signature,
        name: str,
        resolve: Callable[[Any], Any],
        *,
        is_wrapped: bool = False,
        hides_leading: bool = False,
    ) -> None:
        self._declared = declared
        self.name = name
        self._resolve = resolve
        self.is_wrapped = is_wrapped
        self.hides_leading = hides_leading  # a decorator has leading parameters of its own
        self.parameters = declared.parameters
        self._names = tuple(self.parameters)
        kinds = {parameter.kind for parameter in self.parameters.values()}
        self._takes_positions = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD}
        self._takes_names = kinds <= {_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY}

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, scope: Mapping[str, Any]) -> "Signature":
        declared = _declared(function)
        *outer, innermost = layers(function)
        module = getattr(innermost, "__globals__", {})
        if isinstance(innermost, type):
            declared = declared.replace(return_annotation=innermost)
            module = vars(sys.modules.get(innermost.__module__, typing))
        scope = {
            **scope,
            **{each.__name__: each for each in getattr(innermost, "__type_params__", ())},
        }

        def resolve(annotation: Any) -> Any:
            is_missing = annotation is _Parameter.empty
            return Any if is_missing else annotations.resolve(annotation, module, scope)

        wrappers = [each for each in outer if hasattr(each, "__wrapped__")]
        hides = any(map(_has_own_leading_parameter, filter(inspect.isfunction, wrappers)))
        return cls(declared, name, resolve, is_wrapped=bool(wrappers), hides_leading=hides)

    def with_parameters(self, parameters: Iterable[_Parameter]) -> "Signature":
        declared = self._declared.replace(parameters=[*parameters])
        return Signature(
            declared,
            self.name,
            self._resolve,
            is_wrapped=self.is_wrapped,
            hides_leading=self.hides_leading,
        )

    @cached_property
    def without_first(self) -> "Signature":
        """For when something other than the caller supplies the first argument."""
        first, *rest = self.parameters.values()
        return self if first.kind in VARIADIC else self.with_parameters(rest)

    # Resolved at first use, when the classes named further down the module exist.
    @cached_property
    def result(self) -> Codec:
        # A decorator may return something else than the function that it wraps.
        annotation = self._resolve(self._declared.return_annotation)
        return Codec(annotation, is_binding=not self.is_wrapped)

    @cached_property
    def _codecs(self) -> dict[str, tuple[Codec, str]]:
        codecs = {}
        for name, parameter in self.parameters.items():
            annotation = self._resolve(parameter.annotation)
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                annotation = tuple.__class_getitem__((annotation, ...))
            elif parameter.kind is _Parameter.VAR_KEYWORD:
                is_unpacked = typing.get_origin(annotation) is typing.Unpack
                items = dict.__class_getitem__((str, annotation))
                annotation = typing.get_args(annotation)[0] if is_unpacked else items
            elif parameter.default is None and annotation is not Any:
                annotation = typing.Optional[annotation]  # noqa: UP045
            codecs[name] = Codec(annotation), f"{self.name}() argument {name}"
        return codecs

    @cached_property
    def _scalars(self) -> tuple[type | None, ...]:
        """Arguments of exactly these types need no look."""
        return tuple(codec.scalar for codec, _ in self._codecs.values())

    def hints(self) -> dict[str, Any]:
        return {name: codec.annotation for name, (codec, _) in self._codecs.items()}

    def required(self) -> list[str]:
        return [
            name
            for name, parameter in self.parameters.items()
            if parameter.default is _Parameter.empty and parameter.kind not in VARIADIC
        ]

    def _bind(self, args: Args, kwargs: Mapping[str, Any], defaults: bool) -> dict[str, Any]:
        try:
            bound = self._declared.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}(): {error}") from None
        if defaults:
            bound.apply_defaults()
        return bound.arguments

    @cached_property
    def any_argument(self) -> Any:
        """An annotation that checks nothing, and names the classes of all the parameters."""
        hints = (codec.annotation for codec, _ in self._codecs.values())
        return typing.Union[(Any, *hints)]

    def can_store(self, name: str) -> bool:
        """False for a parameter of a class such as a database session."""
        return self._codecs[name][0].can_store

    def binds(self, args: Args, kwargs: Mapping[str, Any]) -> bool:
        with suppress(ArgumentError):
            self._bind(args, kwargs, False)
            return True
        return False

    def matches(self, args: Args, kwargs: Mapping[str, Any]) -> bool:
        """Whether the arguments need no conversion."""
        named = self._bind(args, kwargs, False)
        with suppress(RecursionError, AttributeError):  # encoding says what is wrong with them
            return all(self._codecs[name][0].converter.matches([named[name]]) for name in named)
        return False

    def encode(self, args: Args, kwargs: Mapping[str, Any], *, defaults: bool = False) -> bytes:
        if not self._takes_positions or kwargs or len(args) != len(self._names):
            return self._encode_named(self._bind(args, kwargs, defaults))
        named = dict(zip(self._names, args))  # noqa: B905
        if (*map(type, args),) == self._scalars:
            try:
                return wire.check_size(wire.pack(named))
            except (OverflowError, UnicodeError):
                pass  # a huge integer, or text that is not UTF-8
        return self._encode_named(named)

    def encode_veiled(self, args: Args, kwargs: Mapping[str, Any]) -> bytes:
        return self._encode_named(
            self._bind(args, kwargs, False),
            lambda codec, value, what: codec.veiled(codec.encode(value, what)),
        )

    def _encode_named(
        self, named: dict[str, Any], encode: Callable[[Codec, Any, str], bytes] = Codec.encode
    ) -> bytes:
        codecs, fields = self._codecs, {}
        for name, value in named.items():
            codec, what = codecs[name]
            fields[name] = Raw(encode(codec, value, what))
        return wire.check_size(wire.pack(fields))

    def encode_as_format_1(self, args: Args, kwargs: Mapping[str, Any]) -> bytes | None:
        """None if it refused them."""
        try:
            return self._encode_named(self._bind(args, kwargs, False), format_1.encode)
        except (TarryError, RecursionError, TypeError):
            return None

    def decode(self, data: bytes) -> tuple[Args, dict[str, Any]]:
        if self._takes_names and None not in self._scalars:
            named = decoding.decode(data)
            if (*named,) == self._names and (*map(type, named.values()),) == self._scalars:
                return (), named
        named = self.decode_named(data)
        return ((), named) if self._takes_names else self.arrange(named)

    def decode_named(self, data: bytes) -> dict[str, Any]:
        codecs, named, fields = self._codecs, {}, _split(data)
        if not fields.keys() <= codecs.keys():
            fields = self._with_others_gathered(fields)
        for name, field in fields.items():
            if name not in codecs:
                raise ArgumentError(f"{self.name}() has no parameter {name!r}.")
            codec, what = codecs[name]
            named[name] = codec.decode(field, what)
        return named

    def _with_others_gathered(self, fields: dict[str, Raw]) -> dict[str, Raw]:
        """A caller that lacks the signature cannot tell which arguments go to `**kwargs`."""
        for rest, parameter in self.parameters.items():
            if parameter.kind is _Parameter.VAR_KEYWORD and rest not in fields:
                others = {name: fields.pop(name) for name in [*fields] if name not in self._codecs}
                fields[rest] = Raw(wire.pack(others))
        return fields

    def arrange(self, named: dict[str, Any]) -> tuple[Args, dict[str, Any]]:
        """Arguments given by name, in the form that the function takes them."""
        bound = inspect.BoundArguments(self._declared, named)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def same_call(self, recorded: bytes, current: bytes, format: int = FORMAT) -> bool:
        """Whether two calls differ only in spelling, such as a default that one writes out."""
        one, other = self._with_defaults(recorded), self._with_defaults(current)
        same = comparing.same_as_unconverted if format == 1 else comparing.same
        return one.keys() == other.keys() and all(same(one[name], other[name]) for name in one)

    def _with_defaults(self, data: bytes) -> dict[str, bytes]:
        fields = {name: bytes(field) for name, field in _split(data).items()}
        for name, parameter in self.parameters.items():
            if name not in fields and parameter.default is not _Parameter.empty:
                with suppress(TarryError):  # a step's default need not be storable
                    fields[name] = self._codecs[name][0].encode(parameter.default)
        return fields


def same_values(one: bytes, other: bytes) -> bool:
    """Whether two calls' arguments are stored alike, whatever their names."""
    first, second = ([*map(bytes, _split(each).values())] for each in (one, other))
    return sorted(first) == sorted(second)


def describe_call(name: str, arguments: bytes, width: int = 200) -> str:
    named = decoding.decode_for_display(arguments)
    text = ", ".join(f"{key}={value!r:.{width}}" for key, value in named.items())
    return f"{name}({text if len(text) <= width else text[:width] + '…'})"
