"""Validation by pydantic, for the values that are not already what their annotation asks for."""

import copy
import sys
import types
import typing
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import typing_extensions

from tarry.codec import annotations, custom, forms, keeping, matching
from tarry.codec.encoding import UnstorableError
from tarry.errors import TarryError, TypeValidationError

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import SchemaValidator

_MOST_PROBLEMS, _LONGEST_PROBLEM = 20, 500
_LONGEST_NAME = 120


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
    def adapter(self) -> "TypeAdapter[tuple[Any]]":
        from pydantic import ConfigDict, TypeAdapter  # slow to import, and most values skip it

        for cls in filter(typing_extensions.is_typeddict, self.survey.classes):
            _let_pydantic_read(cls)
        # Inside a tuple, as pydantic takes no settings for a dataclass or a model itself.
        wrapped: Any = tuple.__class_getitem__((self.annotation,))
        settings = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="utf8")
        return TypeAdapter(wrapped, config=settings)

    @cached_property
    def _validator(self) -> Any:
        from pydantic_core import SchemaValidator

        return SchemaValidator(keeping.keeping(self._schema, _with_converted_fields))

    @cached_property
    def _lossy_validator(self) -> Any:
        from pydantic_core import SchemaValidator

        return SchemaValidator(self._schema)

    @property
    def _schema(self) -> Any:
        whole: Any = dict(self.adapter.core_schema)
        if whole["type"] == "definitions":
            return whole | {"schema": whole["schema"]["items_schema"][0]}
        return whole["items_schema"][0]

    @cached_property
    def _has_clash(self) -> bool:
        """Whether one field's alias is another's name, so that the key would fill both."""
        return any(
            key in annotations.fields_of(cls) and name != key
            for cls in self.survey.classes
            for key, name in annotations.fields_by_input_key(cls).items()
        )

    def convert(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        return self._checking(what, value, lambda: self._converted(value, by_alias))

    def _converted(self, value: Any, by_alias: bool = False) -> Any:
        return value if self.matches([value]) else self._valid(self._validator, value, by_alias)

    def validate(self, value: Any, what: str, *, by_alias: bool = True) -> Any:
        """Just as pydantic gives it."""
        return self._checking(
            what, value, lambda: self._valid(self._lossy_validator, value, by_alias)
        )

    def drain(self, value: Any, what: str) -> None:
        """Puts a list in the place of each `Iterable` that a model has yet to validate."""
        self._checking(what, value, lambda: _drain_inside(value, set()))

    def _valid(self, validator: Any, value: Any, by_alias: bool) -> Any:
        validate = partial(validator.validate_python, value, strict=False)
        if not (by_alias and self._has_clash):
            return validate(by_name=True, by_alias=by_alias)
        try:
            return validate()
        except ValueError as misfit:
            try:
                return validate(by_name=True, by_alias=False)
            except ValueError:
                raise misfit from None

    def _checking(self, what: str, value: Any, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except TarryError:
            raise
        except UnstorableError as error:
            raise error.refusal(value, what) from None
        except Exception as error:  # a user's validator may raise anything
            raise TypeValidationError(self._misfit(what, error)) from None

    def _misfit(self, what: str, error: Exception) -> str:
        from pydantic import PydanticUserError, ValidationError

        annotation = self.annotation
        name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}…"
        if not isinstance(error, ValidationError):
            cause = error.message if isinstance(error, PydanticUserError) else repr(error)
            return f"{what} cannot be checked against {name}: {cause}"
        # pydantic's own text quotes the values, which must stay out of logs.
        problems = dict.fromkeys(f"{'.'.join([what, *at])}: {text}" for at, text in _listed(error))
        return f"{what} does not fit {name} ({'; '.join([*problems][:3])})."


converter_for = annotations.by_class(Converter)


def problems_in(error: Exception) -> dict[str, str]:
    """What a class has against a value, by the path of each field."""
    found: dict[str, str] = {}
    if hasattr(cause := error.__context__, "error_count"):  # pydantic's
        for path, text in _listed(cause)[:_MOST_PROBLEMS]:
            found.setdefault(".".join(path)[:_LONGEST_PROBLEM], text[:_LONGEST_PROBLEM])
    return found or {"": str(error)[:_LONGEST_PROBLEM]}


def _listed(error: Any) -> list[tuple[list[str], str]]:
    problems = _likeliest(error.errors(include_input=False, include_url=False))
    return [(_steps(each["loc"]), each["msg"]) for each in problems]


def _likeliest(problems: list[Any]) -> list[Any]:
    """A union reports every member. One whose tag is wrong is not the one that was meant."""
    tags = [each["loc"][:-1] for each in problems if each["type"] == "literal_error"]
    wrong = {place for place in tags if place and _is_member(place[-1])}
    meant = [
        each
        for each in problems
        if not any(each["loc"][:length] in wrong for length in range(len(each["loc"])))
    ]
    return sorted(meant or problems, key=lambda each: -len(each["loc"]))


def _is_member(step: object) -> bool:
    """A path names a union's member by its place or, inside a model, by its class."""
    return isinstance(step, str) and (step[:1].isupper() or step.startswith(keeping.MEMBER))


def _steps(path: tuple[Any, ...]) -> list[str]:
    return [step for step in map(str, path) if not step.startswith(keeping.MEMBER)]


@annotations.by_class
def _fields_validator(cls: Any) -> "SchemaValidator":
    from pydantic_core import SchemaValidator, core_schema

    def checking(hint: Any) -> Any:
        convert = Converter(hint)._converted
        return core_schema.typed_dict_field(core_schema.no_info_plain_validator_function(convert))

    fields = {name: checking(hint) for name, hint in annotations.fields_of(cls).items()}
    return SchemaValidator(core_schema.typed_dict_schema(fields, total=False))


def _with_converted_fields(instance: Any) -> Any:
    """Nothing has checked a dataclass's fields. One may change its type here, but not its value."""
    cls, kept = type(instance), instance
    if custom.for_class(cls):
        return instance
    declared = cls.__dataclass_fields__
    given = {name: getattr(instance, name) for name in annotations.fields_of(cls)}
    # A default need not be of the field's type, unless its own type cannot be stored.
    given = {
        name: each
        for name, each in given.items()
        if forms.form_of(type(each)) or not forms.equal(each, declared[name].default)
    }
    for name, new in _fields_validator(cls).validate_python(given).items():
        if new is given[name]:
            continue
        if new != given[name]:
            raise UnstorableError(
                instance,
                f"would come back changed: its field {name} is not of the type that "
                f"{cls.__name__} declares, or a validator alters it",
            )
        kept = copy.copy(instance) if kept is instance else kept
        object.__setattr__(kept, name, new)
    return kept


def _drain_inside(value: Any, seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    holder = getattr(value, "__dict__", None) if forms.form_of(type(value)) else value
    if isinstance(holder, dict | list | tuple):
        for place, item in [*(holder.items() if isinstance(holder, dict) else enumerate(holder))]:
            if keeping.is_lazy(item) and not isinstance(holder, tuple):
                item = holder[place] = keeping.drained(item)
            _drain_inside(item, seen)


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
