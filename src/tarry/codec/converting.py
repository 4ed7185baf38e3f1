"""Validation by pydantic, with what it would lose put back."""

import copy
import dataclasses
import sys
import types
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import typing_extensions

from tarry.codec import annotations, custom, forms, matching, wire
from tarry.errors import SerializationError, TarryError, TypeValidationError
from tarry.model import limits

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_SEQUENCES = (list, tuple, deque)
_SPECIAL_DICTS = (defaultdict, OrderedDict, Counter)


class Converter:
    """Brings values to one annotation. An instance of the right class is left as it is."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @cached_property
    def survey(self) -> annotations.Survey:
        return annotations.survey(self.annotation)

    @cached_property
    def matches(self) -> matching.Test:
        return matching.test_for(self.annotation)

    @cached_property
    def _typed_dicts(self) -> list[type]:
        return [*filter(typing_extensions.is_typeddict, self.survey.classes)]

    @cached_property
    def adapter(self) -> "TypeAdapter[tuple[Any]]":
        from pydantic import ConfigDict, TypeAdapter  # slow to import, and most values skip it

        for cls in self._typed_dicts:
            _let_pydantic_read(cls)
        # Inside a tuple, as pydantic takes no settings for a dataclass or a model itself.
        wrapped: Any = tuple.__class_getitem__((self.annotation,))
        settings = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="utf8")
        return TypeAdapter(wrapped, config=settings)

    def convert(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        if self.matches([value]):
            return value
        return self._checking(what, lambda: self._kept(value, self._valid(value, by_alias), what))

    def validate(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        """Just as pydantic gives it."""
        return self._checking(what, lambda: self._valid(value, by_alias))

    def drain(self, value: Any, what: str) -> None:
        """Puts a list in the place of each `Iterable` that pydantic has yet to validate."""
        self._checking(what, lambda: _drain_inside(value, set()))

    def _valid(self, value: Any, by_alias: bool) -> Any:
        validate = self.adapter.validator.validate_python
        return validate((value,), strict=False, by_name=True, by_alias=by_alias)[0]

    def _checking(self, what: str, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except TarryError:
            raise
        except Exception as error:  # a user's validator may raise anything
            raise TypeValidationError(self._misfit(what, error)) from None

    def _misfit(self, what: str, error: Exception) -> str:
        from pydantic import PydanticUserError, ValidationError

        annotation = self.annotation
        name = annotation.__name__ if isinstance(annotation, type) else annotation
        if not isinstance(error, ValidationError):
            cause = error.message if isinstance(error, PydanticUserError) else repr(error)
            return f"{what} cannot be checked against {name}: {cause}"
        # pydantic's own text quotes the values, which must stay out of logs.
        first = 0 if error.title == "ValidatorIterator" else 1
        problems = [
            ".".join([what, *map(str, problem["loc"][first:])]) + f": {problem['msg']}"
            for problem in error.errors(include_input=False, include_url=False)[:3]
        ]
        return f"{what} does not fit {name} ({'; '.join(problems)})."

    def _kept(self, given: Any, valid: Any, what: str) -> Any:
        """`valid`, with whatever of `given` validation dropped and did not convert."""
        if valid is given:
            return _with_converted_fields(given, what) if _is_plain_dataclass(given) else given
        if is_lazy(valid):
            valid = _drained(valid)
            valid = type(given)(valid) if type(given) in (*_SEQUENCES, set, frozenset) else valid
        if isinstance(given, dict) and isinstance(valid, dict):
            return self._kept_dict(given, valid, what)
        are_sequences = isinstance(given, _SEQUENCES) and isinstance(valid, _SEQUENCES)
        if not are_sequences or len(given) != len(valid):
            return valid
        pairs = enumerate(zip(given, valid, strict=True))
        items = [self._kept(old, new, f"{what}.{place}") for place, (old, new) in pairs]
        if type(valid) is deque:
            return deque(items, (given if isinstance(given, deque) else valid).maxlen)
        if annotations.is_named_tuple(type(valid)):
            return valid._make(items)
        return type(valid)(items) if type(valid) in _SEQUENCES else valid

    def _kept_dict(self, given: dict[Any, Any], valid: dict[Any, Any], what: str) -> Any:
        # Under `dict`, pydantic makes a plain one of a defaultdict.
        keeps_kind = type(given) in _SPECIAL_DICTS and type(valid) in (dict, type(given))
        kept = copy.copy(given if keeps_kind else valid)
        kept.clear()
        declared = map(annotations.fields_of, self._typed_dicts)
        if any(valid.keys() <= each.keys() for each in declared):
            dict.update(kept, given)  # it drops the keys that a TypedDict does not declare
        in_order = [*given.values()] if len(given) == len(valid) else [*valid.values()]
        for (key, item), old in zip(valid.items(), in_order, strict=True):
            kept[key] = self._kept(given.get(key, old), item, f"{what}.{key!s:.40}")
        return kept


def _is_plain_dataclass(value: Any) -> bool:
    cls = type(value)
    is_checked = hasattr(cls, "__pydantic_validator__") or custom.for_class(cls)
    return dataclasses.is_dataclass(cls) and not is_checked


@annotations.by_class
def _field_converters(cls: type) -> dict[str, Converter]:
    return {name: Converter(hint) for name, hint in annotations.fields_of(cls).items()}


def _with_converted_fields(instance: Any, what: str) -> Any:
    """Nothing has checked a dataclass's fields. One may change its type here, but not its value."""
    kept = instance
    for name, converter in _field_converters(type(instance)).items():
        old = getattr(instance, name)
        if old is None and instance.__dataclass_fields__[name].default is None:
            continue
        new = converter.convert(old, f"{what}.{name}", by_alias=False)
        if new is old:
            continue
        if new != old:
            raise SerializationError(
                f"{what}.{name} would come back changed: it is not of the type that "
                f"{type(instance).__name__} declares, or a validator alters it."
            )
        kept = copy.copy(instance) if kept is instance else kept
        object.__setattr__(kept, name, new)
    return kept


def _is_instance(value: Any) -> bool:
    return annotations.is_model(type(value)) or dataclasses.is_dataclass(type(value))


def is_lazy(value: Any) -> bool:
    return type(value).__name__ == "ValidatorIterator"


def _drained(lazy: Any) -> list[Any]:
    items = [*islice(lazy, limits.VALUE_BYTES + 1)]
    if len(items) > limits.VALUE_BYTES:
        raise wire.too_large(len(items))
    return items


def _drain_inside(value: Any, seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    holder = getattr(value, "__dict__", None) if forms.form_of(type(value)) else value
    if isinstance(holder, dict | list | tuple):
        for place, item in [*(holder.items() if isinstance(holder, dict) else enumerate(holder))]:
            if is_lazy(item) and not isinstance(holder, tuple):
                item = holder[place] = _drained(item)
            _drain_inside(item, seen)


def mark_unset(bare: Any, valid: Any, unset: dict[int, list[str]]) -> None:
    """Validation takes every field that it is given to have been set."""
    if annotations.is_model(type(valid)) and valid.__pydantic_root_model__:
        return mark_unset(bare, valid.root, unset)
    if isinstance(bare, dict) and _is_instance(valid):
        if annotations.is_model(type(valid)):
            valid.__pydantic_fields_set__.difference_update(unset.get(id(bare), ()))
        for name in bare.keys() & annotations.fields_of(type(valid)).keys():
            mark_unset(bare[name], getattr(valid, name, None), unset)
    elif isinstance(bare, dict) and isinstance(valid, dict):
        for (key, item), in_place in zip(bare.items(), valid.values(), strict=False):
            mark_unset(item, valid.get(key, in_place), unset)
    elif isinstance(bare, _SEQUENCES) and isinstance(valid, _SEQUENCES):
        for pair in zip(bare, valid, strict=False):
            mark_unset(*pair, unset)


@cache
def _let_pydantic_read(cls: Any) -> None:
    """Before Python 3.12, pydantic refuses `typing.TypedDict`. It is shown a twin instead."""
    if sys.version_info >= (3, 12) or type(cls).__module__ != "typing":
        return
    required = annotations.required_keys(cls)
    hints = {
        name: (typing.Required if name in required else typing.NotRequired)[_unqualified(hint)]
        for name, hint in annotations.fields_of(cls).items()
    }
    variables = getattr(cls, "__parameters__", ())
    generic: Any = typing.Generic
    bases = (typing_extensions.TypedDict, *([generic[variables]] if variables else ()))
    names = {"__annotations__": hints, "__module__": cls.__module__}
    twin: Any = types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(names))
    if hasattr(cls, "__pydantic_config__"):
        twin.__pydantic_config__ = cls.__pydantic_config__

    def schema(source: Any, handler: Any) -> Any:
        args = typing.get_args(source)
        return handler.generate_schema(twin[args] if args else twin)

    cls.__get_pydantic_core_schema__ = schema


def _unqualified(hint: Any) -> Any:
    is_qualified = typing.get_origin(hint) in (typing.Required, typing.NotRequired)
    return typing.get_args(hint)[0] if is_qualified else hint
