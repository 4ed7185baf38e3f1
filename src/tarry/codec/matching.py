"""Whether values already are what an annotation asks for, so that validation has nothing to do.

A test takes a whole column of values, and runs little Python for each. False only means that
pydantic must be asked.
"""

import dataclasses
import enum
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import cache
from itertools import chain
from operator import attrgetter, countOf, itemgetter
from pathlib import Path, PosixPath
from typing import Any

from typing_extensions import is_typeddict

from tarry.codec import annotations, custom, texts

Test = Callable[[list[Any]], bool]

_LEAVES = (Any, type(None), bool, int, float, str, bytes, Decimal, *texts.BY_TYPE)
_DICTS = {dict, defaultdict, OrderedDict, Counter}
_MAPPINGS: dict[Any, set[Any]] = {kind: {kind} for kind in _DICTS}
_MAPPINGS |= dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), _DICTS)
_COLLECTIONS: dict[Any, set[Any]] = {kind: {kind} for kind in (list, tuple, set, frozenset, deque)}
_COLLECTIONS |= {
    abc.Sequence: {list, tuple, deque},
    abc.MutableSequence: {list, deque},
    abc.Set: {set, frozenset},
    abc.MutableSet: {set},
    **dict.fromkeys(
        (abc.Iterable, abc.Collection), {list, tuple, deque, set, frozenset, str, bytes} | _DICTS
    ),
}
# Settings of a model that change nothing about a value of the right type.
_IDLE_SETTINGS = {
    *("alias_generator", "arbitrary_types_allowed", "defer_build", "frozen", "from_attributes"),
    *("json_schema_extra", "populate_by_name", "protected_namespaces", "strict", "title"),
    *("validate_assignment", "validate_by_alias", "validate_by_name", "serialize_by_alias"),
    "extra",
}


def _anything(values: list[Any]) -> bool:
    return True


def _unsure(values: list[Any]) -> bool:
    return not values


def _all_of(kinds: Iterable[Any]) -> Test:
    has_all = frozenset(kinds).issuperset
    return lambda values: has_all(map(type, values))


class _Exactly:
    __slots__ = ("kind",)

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __call__(self, values: list[Any]) -> bool:
        if len(values) == 1:
            return type(values[0]) is self.kind
        return countOf(map(type, values), self.kind) == len(values)


class Doubt(enum.Enum):
    TYPES = enum.auto()  # only: the values have passed their validators once
    UNCHECKED = enum.auto()  # all but instances of a class that validates itself
    ALL = enum.auto()


def test_for(annotation: Any, doubt: Doubt = Doubt.UNCHECKED) -> Test:
    origin, args, _ = parts = annotations.parts(annotation)

    def inner(annotation: Any) -> Test:
        inside = annotations.parts(annotation)
        if inside.origin in _LEAVES and not inside.is_constrained:
            return test_for(inside.origin)
        made: list[Test] = []  # at first use, as an annotation may hold itself

        def test(values: list[Any]) -> bool:
            if not made:
                made.append(test_for(annotation, doubt))
            return not values or made[0](values)

        return test

    if parts.is_constrained and doubt is not Doubt.TYPES:
        if origin not in (*_LEAVES[1:], list) or any(map(annotations.runs_code, parts.notes)):
            return _unsure
        return _within_bounds(annotation, inner(origin[args] if args else origin))
    if origin is Any:
        return _anything
    if origin is typing.Union:
        members = [(annotations.parts(each).origin, inner(each)) for each in args]
        shapes = [annotations.fields_of(cls) for cls, _ in members if is_typeddict(cls)]
        keys = {key for shape in shapes for key in shape}
        return _union(
            [
                _without_keys(keys - annotations.fields_of(cls).keys(), test)
                if is_typeddict(cls) and doubt is not Doubt.TYPES
                else test
                for cls, test in members
            ]
        )
    if origin is typing.Literal:
        options = [(type(each), each) for each in args]
        return lambda values: all((type(each), each) in options for each in values)
    if not isinstance(origin, type):
        return _unsure
    if origin in _MAPPINGS:
        return _mapping(_MAPPINGS[origin], *map(inner, (*args, Any, Any)[:2]))
    if origin is tuple and args and args[1:] != (...,):
        return _positions([*map(inner, args)])
    if origin in _COLLECTIONS:
        return _collection(_COLLECTIONS[origin], inner(args[0] if args else Any))
    if doubt is Doubt.TYPES and not (args or is_typeddict(origin)):
        return _Exactly(PosixPath if origin is Path else origin)
    variables = dict(zip(getattr(origin, "__parameters__", ()), args, strict=False))
    fields = {
        name: inner(annotations.fill_in(hint, variables))
        for name, hint in annotations.fields_of(origin).items()
    }
    return _instances(origin, fields, doubt is Doubt.ALL)


def _within_bounds(annotation: Any, are_exact: Test) -> Test:
    @cache
    def validator() -> Callable[[list[Any]], list[Any]]:
        from pydantic import TypeAdapter  # slow to import

        column: Any = list.__class_getitem__(annotation)
        return TypeAdapter(column).validator.validate_python

    def test(values: list[Any]) -> bool:
        try:
            return are_exact(values) and validator()(values) == values
        except Exception:
            return False

    return test


def _instances(cls: Any, fields: dict[str, Test], doubts_classes: bool) -> Test:
    are_exact = _Exactly(PosixPath if cls is Path else cls)
    if cls is Decimal:
        return lambda values: are_exact(values) and all(map(Decimal.is_finite, values))
    validates_itself = hasattr(cls, "__pydantic_validator__")
    if custom.for_class(cls):
        return _unsure if hasattr(cls, "__get_pydantic_core_schema__") else are_exact
    if validates_itself and not doubts_classes:
        return are_exact
    has_fields = is_typeddict(cls) or validates_itself or dataclasses.is_dataclass(cls)
    if has_fields and _has_rules(cls, doubts_classes):
        return _unsure
    if is_typeddict(cls):
        return _typed_dict(cls, fields)
    columns = [(attrgetter(name), test) for name, test in fields.items() if test is not _anything]

    if not columns:
        return are_exact
    # For one instance, the fields that just need a certain type are checked together.
    simple = {name: test.kind for name, test in fields.items() if isinstance(test, _Exactly)}
    get_simple = attrgetter("__class__", "__class__", *simple)  # so that it gives a tuple
    kinds = (type(cls), type(cls), *simple.values())
    others = [(attrgetter(name), test) for name, test in fields.items() if name not in simple]

    def test(values: list[Any]) -> bool:
        if len(values) != 1:
            return are_exact(values) and all(test([*map(get, values)]) for get, test in columns)
        value = values[0]
        if type(value) is not cls or (*map(type, get_simple(value)),) != kinds:
            return False
        for get, test in others:  # noqa: SIM110 (a generator costs more)
            if not test([get(value)]):
                return False
        return True

    return test


def _has_rules(cls: Any, doubts_classes: bool) -> bool:
    """Whether validating an instance involves more than the types of its fields."""
    if annotations.is_model(cls):
        decorators, own_schema = cls.__pydantic_decorators__, cls.__get_pydantic_core_schema__
        return bool(
            decorators.field_validators
            or decorators.model_validators
            or decorators.validators
            or decorators.root_validators
            or cls.__pydantic_custom_init__
            or cls.__pydantic_post_init__
            or not own_schema.__module__.startswith("pydantic.")
            or not _IDLE_SETTINGS.issuperset(cls.model_config)
        )
    return (doubts_classes and hasattr(cls, "__post_init__")) or any(
        "pydantic" in name or type(member).__name__ == "PydanticDescriptorProxy"
        for base in cls.__mro__
        for name, member in vars(base).items()
    )


def _union(members: list[Test]) -> Test:
    simple = {test.kind for test in members if isinstance(test, _Exactly)}

    def fit_one(values: list[Any]) -> bool:
        return any(test(values) for test in members)

    def test(values: list[Any]) -> bool:
        if len(values) == 1:
            return type(values[0]) in simple or fit_one(values)
        groups: dict[type, list[Any]] = defaultdict(list)
        for value in values:
            groups[type(value)].append(value)
        return all(
            fit_one(group) or all(fit_one([each]) for each in group) for group in groups.values()
        )

    return test


def _without_keys(keys: set[str], test: Test) -> Test:
    """A dict with keys that another TypedDict of the union declares may be meant for that one."""
    return lambda values: test(values) and all(map(keys.isdisjoint, values))


def _collection(kinds: set[Any], items: Test) -> Test:
    are_exact = _all_of(kinds)
    if items is _anything:
        return are_exact
    return lambda values: are_exact(values) and items(_items_of(values))


def _items_of(values: list[Any]) -> list[Any]:
    is_one_list = len(values) == 1 and type(values[0]) is list
    return values[0] if is_one_list else [*chain.from_iterable(values)]


def _positions(items: list[Test]) -> Test:
    are_exact = _all_of([tuple])
    return lambda values: (
        are_exact(values)
        and {len(items)}.issuperset(map(len, values))
        and all(test([*map(itemgetter(place), values)]) for place, test in enumerate(items))
    )


def _mapping(kinds: set[Any], keys: Test, items: Test) -> Test:
    have_keys = _collection(kinds, keys)
    if items is _anything:
        return have_keys
    return lambda values: (
        have_keys(values) and items([*chain.from_iterable(map(dict.values, values))])
    )


def _typed_dict(cls: Any, fields: dict[str, Test]) -> Test:
    are_dicts, required = _all_of(_DICTS), annotations.required_keys(cls)
    return lambda values: (
        are_dicts(values)
        and all(required <= each.keys() for each in values)
        and all(
            test([each[name] for each in values if name in each]) for name, test in fields.items()
        )
    )
