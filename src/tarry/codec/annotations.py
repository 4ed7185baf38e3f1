"""Reading annotations: resolving them, taking them apart, and finding the classes in them."""

import collections.abc
import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

import typing_extensions
from typing_extensions import Format, get_annotations, is_typeddict

T = TypeVar("T")
# Linters move these under TYPE_CHECKING. With type arguments, they can hardly mean anything else.
_WELL_KNOWN = {
    name: getattr(module, name) for module in (typing, collections.abc) for name in module.__all__
}
_QUALIFIERS = (typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)
_UNION_DEPTH = 4  # as an alias may hold itself
_CHECKING_PACKAGES = ("pydantic", "annotated_types")


def by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers a function's answer for each class."""
    return lru_cache(maxsize=4096)(function)


class Unresolved(NamedTuple):
    """Marks an `Any` that stands for an annotation which only a type checker can read."""

    cause: str


def resolve(annotation: Any, module: dict[str, Any], scope: Mapping[str, Any]) -> Any:
    holder, names = types.SimpleNamespace(__annotations__={"it": annotation}), dict(scope)
    while True:
        try:
            hint = typing.get_type_hints(holder, module, names, include_extras=True)["it"]
        except NameError as error:
            name = error.name or ""
            is_standard = name in _WELL_KNOWN and (name == "Any" or f"{name}[" in str(annotation))
            if name in names or not is_standard:
                return Annotated[Any, Unresolved(str(error))]
            names[name] = _WELL_KNOWN[name]
        except (AttributeError, TypeError, SyntaxError) as error:
            return Annotated[Any, Unresolved(str(error))]
        else:
            return Any if hint in (typing.NoReturn, typing.Never) else hint


class Parts(NamedTuple):
    origin: Any  # a class, Any, Union or Literal; or something that only pydantic can read
    args: tuple[Any, ...]
    notes: tuple[Any, ...]  # from Annotated

    @property
    def is_constrained(self) -> bool:
        return any(map(_constrains, self.notes))


def parts(annotation: Any) -> Parts:
    """With aliases, type variables and qualifiers seen through."""
    notes: tuple[Any, ...] = ()
    while True:
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            annotation, notes = args[0], (*notes, *args[1:])
        elif any(origin is each for each in _QUALIFIERS) and args:
            annotation = args[0]
        elif isinstance(origin, typing.NewType):
            annotation = origin.__supertype__
        elif isinstance(origin, TypeVar):
            options = origin.__constraints__ or (origin.__bound__ or Any,)
            annotation = typing.Union[options]  # noqa: UP007
        elif _is_alias(origin):
            module = vars(sys.modules.get(origin.__module__, typing))
            value = resolve(origin.__value__, module, {origin.__name__: origin})
            annotation = fill_in(value, dict(zip(origin.__type_params__, args, strict=False)))
        else:
            if origin is typing.Self or typing_extensions.is_protocol(origin):
                return Parts(Any, (), notes)  # neither names the value's class
            same: dict[Any, Any] = {types.UnionType: typing.Union, None: type(None), object: Any}
            is_plain = origin is None or isinstance(origin, type)
            origin = typing.Literal if origin is typing_extensions.Literal else origin
            return Parts(same.get(origin, origin) if is_plain else origin, args, notes)


def _is_alias(annotation: Any) -> bool:
    return type(annotation).__name__ == "TypeAliasType"


def fill_in(annotation: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return variables.get(annotation, annotation)
    free = getattr(annotation, "__parameters__", ()) if get_origin(annotation) else ()
    if not (variables and free):
        return annotation
    return annotation[tuple(variables.get(each, each) for each in free)]


def _constrains(note: Any) -> bool:
    """Whether pydantic acts on a note. It ignores those of other libraries."""
    if is_field_info(note):
        return bool(note.metadata)
    return hasattr(note, "__get_pydantic_core_schema__") or any(
        base.__module__.startswith(_CHECKING_PACKAGES) for base in type(note).__mro__
    )


def runs_code(note: Any) -> bool:
    """Whether a note is a validator, and not just a bound."""
    if is_field_info(note):
        return any(map(runs_code, note.metadata))
    return hasattr(note, "__get_pydantic_core_schema__")


def is_field_info(value: Any) -> bool:
    return type(value).__name__ == "FieldInfo"


def is_model(cls: Any) -> bool:
    """False of `BaseModel` itself."""
    return hasattr(cls, "__pydantic_root_model__") and cls.__base__ is not object


def is_named_tuple(cls: Any) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


@by_class
def fields_of(cls: Any) -> dict[str, Any]:
    """The annotations of a model, dataclass, TypedDict or named tuple, in order."""
    if is_model(cls):
        if not cls.__pydantic_fields_complete__:
            cls.model_rebuild(raise_errors=False)
        return {
            name: Annotated[field.annotation, field]
            for name, field in cls.__pydantic_fields__.items()
        }
    if dataclasses.is_dataclass(cls):
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        hints = {name: _hint(cls, name) for name in defaults}
        for name in (name for name, default in defaults.items() if is_field_info(default)):
            hints[name] = Annotated[hints[name], defaults[name]]
        return hints
    if is_typeddict(cls):
        return {name: _hint(cls, name) for name in _own_annotations(cls)}
    return {name: _hint(cls, name) for name in cls._fields} if is_named_tuple(cls) else {}


def fields_by_input_key(cls: Any) -> dict[str, str | None]:
    """The keys that a class reads from a dict. One that only leads to a field has None."""
    keys: dict[str, str | None] = {name: name for name in fields_of(cls)}
    for name, hint in fields_of(cls).items():
        for field in filter(is_field_info, parts(hint).notes):
            for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
                if alias is not None:
                    first, *rest = getattr(alias, "path", [alias])
                    keys[first] = None if rest else name
    return keys


def required_keys(cls: Any) -> set[str]:
    """Of a TypedDict. Its own count overlooks a `Required` that is written as text."""
    required = set(cls.__required_keys__)
    for name, hint in fields_of(cls).items():
        while get_origin(hint) in (Annotated, typing_extensions.ReadOnly):
            hint = get_args(hint)[0]
        if get_origin(hint) is typing.Required:
            required.add(name)
        elif get_origin(hint) is typing.NotRequired:
            required.discard(name)
    return required


def _own_annotations(cls: type) -> dict[str, Any]:
    return get_annotations(cls, format=Format.FORWARDREF)


def _hint(cls: Any, name: str) -> Any:
    for base in inspect.getmro(cls):
        if name in (declared := _own_annotations(base)):
            # A TypedDict has its bases' annotations too, which remember their own modules.
            home = getattr(declared[name], "__forward_module__", None) or base.__module__
            scope = {each.__name__: each for each in getattr(base, "__type_params__", ())}
            scope |= {key: each for key, each in vars(base).items() if isinstance(each, type)}
            module = vars(sys.modules.get(home, typing))
            return resolve(declared[name], module, scope | {base.__name__: base})
    return Any


class Survey(NamedTuple):
    classes: list[type]
    unresolved: list[str]
    unions: list[set[Any]]  # the classes that can stand in one place


def survey(annotation: Any) -> Survey:
    """Every class that an annotation names, directly or by way of their fields."""
    classes: dict[type, None] = {}
    unresolved: list[str] = []
    unions: list[set[Any]] = []
    pending, seen = [annotation], set()
    for each in pending:
        if (key := id(each)) in seen:
            continue
        seen.add(key)
        origin, args, notes = parts(each)
        unresolved += [note.cause for note in notes if isinstance(note, Unresolved)]
        if origin is typing.Literal:
            pending += map(type, args)
            continue
        if origin is typing.Union:
            unions.append({*_members(each)})
        # An alias may hold itself, and gives new but equal arguments each time.
        pending += [arg for arg in args if not (get_args(arg) and arg in pending)]
        if isinstance(origin, type) and origin not in classes:
            classes[origin] = None
            pending += fields_of(origin).values()
            pending += [
                arg for base in getattr(origin, "__orig_bases__", ()) for arg in get_args(base)
            ]
            if is_model(origin):
                pending.append(_hint(origin, "__pydantic_extra__"))
    return Survey([*classes], unresolved, unions)


def _members(annotation: Any, depth: int = 0) -> Iterator[Any]:
    """What it can be at its top, and inside its containers, as in `list[A] | list[B]`."""
    origin, args, _ = parts(annotation)
    if isinstance(origin, type):
        yield origin
    for arg in args if origin is not typing.Literal and depth < _UNION_DEPTH else ():
        yield from _members(arg, depth + 1)


def outline(annotation: Any, seen: set[Any] | None = None) -> str:
    """Its types by name, alike in every process and however it is spelt.

    A TypedDict is spelt out, as its values do not say what it was like.
    """
    seen, named = set() if seen is None else seen, get_origin(annotation) or annotation
    if _is_alias(named):
        if named in seen:
            return str(named.__name__)
        seen = seen | {named}
    origin, args, _ = parts(annotation)
    if origin is typing.Literal:
        return "|".join(sorted(map(repr, args)))
    inner = [outline(each, seen) for each in args]
    if origin is typing.Union:
        return "|".join(sorted(inner))
    if is_typeddict(origin) and origin not in seen:
        seen.add(origin)
        required = required_keys(origin)
        for key, hint in sorted(fields_of(origin).items()):
            inner.append(f"{key}{'' if key in required else '?'}:{outline(hint, seen)}")
    name = getattr(origin, "__name__", type(origin).__name__)
    return f"{name}[{','.join(inner)}]" if inner else name
