"""Values under an annotation: converted to it when they are sent, and restored by it."""

from functools import cached_property, lru_cache, partial
from typing import Any, Union, get_args, get_origin

from tarry.codec import adapting, annotations, custom, decoding, encoding, keeping, texts, wire
from tarry.codec.converting import Converter
from tarry.codec.decoding import Restorer
from tarry.codec.encoding import Encoder, UnstorableError
from tarry.codec.forms import form_of
from tarry.codec.roster import Roster
from tarry.errors import SerializationError, TypeValidationError
from tarry.model import limits

_SCALARS = (type(None), bool, int, float, str, bytes)
_HOMES_OF_VALUES = ("builtins", "collections", "typing", "numbers", "decimal", "os", "pathlib")


class Codec:
    """Stores the values of one annotation, so that each comes back exactly, or refuses it."""

    def __init__(self, annotation: Any, *, is_binding: bool = True) -> None:
        """If the annotation is not binding, a value that does not fit it passes as it is."""
        self.annotation = type(None) if annotation is None else annotation
        self.scalar = self.annotation if self.annotation in _SCALARS else None
        items = get_args(annotation) if get_origin(annotation) is list else ()
        self._items = frozenset(each for each in items if each in _SCALARS)  # of a list of scalars
        self.converter = Converter(self.annotation)
        self._is_binding = is_binding

    @cached_property
    def roster(self) -> Roster:
        survey = self.converter.survey
        classes = [*filter(form_of, survey.classes)]
        return Roster(classes, survey.unions) if classes else encoding.NO_CLASSES

    @cached_property
    def can_store(self) -> bool:
        """False if it asks for a class of which tarry can store no instance."""
        origin, args, _ = annotations.parts(self.annotation)
        options = [annotations.parts(each).origin for each in args] if origin is Union else [origin]
        return any(map(_is_storable, {*options} - {type(None)} or [type(None)]))

    def encode(self, value: Any, what: str = "value") -> bytes:
        if type(value) is self.scalar or (
            self._items and type(value) is list and self._items.issuperset(map(type, value))
        ):
            try:
                data = wire.pack(value)
                return data if len(data) <= limits.VALUE_BYTES else wire.check_size(data)
            except (OverflowError, UnicodeError):
                pass  # a huge integer, or text that is not UTF-8
        encoder = Encoder(self.roster)
        try:
            data = encoder.encode(value)
        except UnstorableError as error:
            return self._encode_converted(value, None, what, error)
        if not self.converter.matches([value]):
            return self._encode_converted(value, data, what, None)
        if encoder.strangers or encoder.has_custom:
            self._check_return(value, data, encoder, what)
        return data

    def _encode_converted(
        self, given: Any, as_given: bytes | None, what: str, obstacle: UnstorableError | None
    ) -> bytes:
        try:
            value = self._convert(given, what)
        except TypeValidationError:
            if obstacle is None or hasattr(obstacle.part, "__iter__"):
                raise
            raise obstacle.refusal(given, what) from None
        data, encoder = self.store(value, what)
        if type(value) is self.scalar:
            return data
        try:
            self._check_return(value, data, encoder, what)
        except (SerializationError, TypeValidationError):
            # A validator that cannot run twice gets its input again, if it gives the same.
            if as_given is None or not self._gives(as_given, data):
                raise
            return self.veiled(as_given)
        return data if self._is_binding or self.converter.matches([value]) else self.veiled(data)

    def veiled(self, data: bytes) -> bytes:
        """For a value that was not converted, in which a secret may be plain text."""
        return wire.wrap(wire.VEILED, data) if self.roster.has_secret else data

    def store(self, value: Any, what: str, *, may_drain: bool = True) -> tuple[bytes, Encoder]:
        """The value as it is, unchecked."""
        encoder = Encoder(self.roster)
        try:
            return encoder.encode(value), encoder
        except UnstorableError as error:
            if not (may_drain and keeping.is_lazy(error.part)):
                raise error.refusal(value, what) from None
        self.converter.drain(value, what)
        return self.store(value, what, may_drain=False)

    def _check_return(self, value: Any, data: bytes, encoder: Encoder, what: str) -> None:
        """Reads the value back, where its return rests on code that is not tarry's."""
        if not encoder.strangers:
            restored = Restorer(self.roster).read(data)
            back = self._convert(restored, what, by_alias=False)
            if back is restored or self._is(back, self.store(restored, what)[0]):
                return
            raise SerializationError(
                f"{what} would come back changed: a validator alters it each time it runs."
            )
        if not self._gives(data, data):
            stranger, unresolved = encoder.strangers[0], self.converter.survey.unresolved
            advice = "Name that exact class in the annotation, or make it @serializable"
            if unresolved:
                advice = f"Its annotation cannot be read when the program runs: {unresolved[0]}"
            raise SerializationError(
                f"{what}{encoding.path_to(stranger, value)} holds a {type(stranger).__qualname__}, "
                f"which would come back as another type. {advice}."
            )

    def _gives(self, data: bytes, wanted: bytes) -> bool:
        try:
            return self._is(self.decode(data), wanted)
        except (SerializationError, TypeValidationError):
            return False

    def _is(self, value: Any, data: bytes) -> bool:
        return self.store(value, "value")[0] == data

    def _convert(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        try:
            return self.converter.convert(value, what, by_alias=by_alias)
        except TypeValidationError:
            if self._is_binding:
                raise
            return value

    def decode(self, data: bytes, what: str = "value", *, by_alias: bool = False) -> Any:
        if self.scalar or not self.roster.has_classes:
            value = decoding.decode(data)
            if type(value) is self.scalar or (
                self._items and type(value) is list and self._items.issuperset(map(type, value))
            ):
                return value
            return self._convert(value, what, by_alias=by_alias)
        adapter = adapting.Adapter(self.roster, what, by_alias)
        value = adapter.read(data)
        if self.converter.matches([value]):
            return value
        # What was an instance must be one again, even if the annotation is not binding.
        converting = self.converter.convert if adapter.bare else self._convert
        convert = partial(converting, what=what, by_alias=by_alias)
        try:
            return adapter.validated(value, convert)
        except TypeValidationError:
            # A restored class may be in a place that now has another.
            if self.roster.has_rivals or not (adapter.bare or adapter.has_adapted):
                raise
            return self.validate_contents(data, what, by_alias=by_alias)

    def validate_contents(
        self, data: bytes, what: str, *, by_alias: bool, drops_defaults: bool = False
    ) -> Any:
        """The value as today's classes make it anew from its bare contents."""
        restorer = Restorer(encoding.NO_CLASSES)
        convert = partial(self.converter.convert, what=what, by_alias=by_alias)
        return adapting.validated(
            restorer.read(data), convert, restorer.bare_rows, drops_defaults=drops_defaults
        )


def _is_storable(kind: Any) -> bool:
    return (
        not isinstance(kind, type)
        or kind.__module__.partition(".")[0] in _HOMES_OF_VALUES
        or issubclass(kind, dict | BaseException)
        or hasattr(kind, "__get_pydantic_core_schema__")
        or bool(form_of(kind) or custom.for_class(kind))
        or any(issubclass(each, kind) for each in (*texts.BY_TYPE, *custom.BY_CLASS))
    )


ANY = Codec(Any)


def codec_for(annotation: Any) -> Codec:
    """For a `type=` argument, where None asks for no check."""
    if annotation is None:
        return ANY
    try:
        # Equal annotations can differ, as `int | str` and `str | int` do.
        return _cached_codec(annotation, "" if isinstance(annotation, type) else repr(annotation))
    except TypeError:  # not hashable
        return Codec(annotation)


@lru_cache(maxsize=1024)
def _cached_codec(annotation: Any, spelling: str) -> Codec:
    return Codec(annotation)
