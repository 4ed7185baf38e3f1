"""Values checked against their annotations."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from tarry.codec import wire
from tarry.errors import SerializationError, TarryError, TypeValidationError
from tarry.model import limits

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_SCALARS = (type(None), bool, int, float, str, bytes)
_PLAIN_BASES = (str, int, float, bytes, dict, tuple)


class Codec:
    """Stores the values of one annotation, so that each comes back equal and of its own type."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = type(None) if annotation is None else annotation
        self._unchecked = annotation is Any or annotation is object
        self.scalar = self.annotation if self.annotation in _SCALARS else None

    @cached_property
    def adapter(self) -> "TypeAdapter[tuple[Any]]":
        from pydantic import ConfigDict, TypeAdapter  # slow to import, and plain values skip it

        # Inside a tuple, as pydantic takes no settings for a dataclass or a model itself.
        wrapped: Any = tuple.__class_getitem__((self.annotation,))
        settings = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="utf8")
        return TypeAdapter(wrapped, config=settings)

    @cached_property
    def _validate(self) -> Callable[..., tuple[Any]]:
        return self.adapter.validator.validate_python

    def encode(self, value: Any, what: str = "value") -> bytes:
        if type(value) is self.scalar:
            try:
                data = wire.pack(value)
                return data if len(data) <= limits.VALUE_BYTES else wire.check_size(data)
            except (OverflowError, UnicodeError):
                return wire.encode(value, what)[0]
        data, erased = wire.encode(value, what)
        if self._unchecked and not erased:
            return data
        back = self.decode(data, what)
        if back == value and not any(map(_equals_plain_values, erased)):
            # Defaults fill in for what a plain dict left out, so only equal values pass here.
            return data
        settled, restored = wire.encode(back, what)
        if (settled, restored) == (data, erased):
            return data
        if erased and not (_same_classes(erased, restored) and _equal_inside(value, back)):
            raise self._would_change(what, erased, restored)
        # Validation converted the value. Store the outcome, if it is then left alone.
        if wire.encode(self.decode(settled, what), what)[0] != settled:
            raise self._would_change(what, [], [])
        return settled

    def decode(self, data: bytes, what: str = "value") -> Any:
        value = wire.decode(data)
        if self._unchecked or type(value) is self.scalar:
            return value
        return self.validate(value, what, by_alias=False)

    def validate(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        try:
            return self._validate((value,), strict=False, by_name=True, by_alias=by_alias)[0]
        except TarryError:
            raise
        except Exception as error:  # a user's validator may raise anything
            raise TypeValidationError(self._misfit(what, error)) from None

    def _misfit(self, what: str, error: Exception) -> str:
        from pydantic import PydanticUserError, ValidationError

        name = self.annotation.__name__ if isinstance(self.annotation, type) else self.annotation
        if not isinstance(error, ValidationError):
            cause = error.message if isinstance(error, PydanticUserError) else repr(error)
            return f"{what} cannot be checked against {name}: {cause}"
        # pydantic's own text quotes the values, which must stay out of logs.
        problems = [
            ".".join([what, *map(str, problem["loc"][1:])]) + f": {problem['msg']}"
            for problem in error.errors(include_input=False, include_url=False)[:3]
        ]
        return f"{what} does not fit {name} ({'; '.join(problems)})."

    @staticmethod
    def _would_change(what: str, erased: list[Any], restored: list[Any]) -> SerializationError:
        for kind in erased:
            if isinstance(kind, type) and kind not in restored:
                return SerializationError(
                    f"{what} holds a {kind.__qualname__}, which would come back as another type. "
                    "Name that exact class in the annotation, or make it @serializable."
                )
        return SerializationError(
            f"{what} would come back changed: a field is not of its annotated type, a validator "
            "alters it each time it runs, or a private attribute is set."
        )


def _equals_plain_values(kind: Any) -> bool:
    """Whether `==` would overlook the loss of this class."""
    return not isinstance(kind, type) or _has_plain_base(kind)


@lru_cache(maxsize=1024)
def _has_plain_base(kind: type) -> bool:
    return issubclass(kind, _PLAIN_BASES)


def _same_classes(erased: list[Any], restored: list[Any]) -> bool:
    remaining = iter(restored)
    return all(kind in remaining for kind in erased)


def _equal_inside(value: Any, back: Any) -> bool:
    """Whether all that conversion changed lies outside the value's own dataclasses and models."""
    if isinstance(value, dict):
        fields = back if isinstance(back, dict) else getattr(back, "__dict__", {})
        return all(_equal_inside(item, fields.get(key, item)) for key, item in value.items())
    if isinstance(value, list | tuple) and isinstance(back, list | tuple):
        return all(map(_equal_inside, value, back))
    return bool(back == value) or not wire.encode(value)[1]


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
