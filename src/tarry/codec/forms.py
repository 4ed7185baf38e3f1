"""How the instances of each kind of class are taken apart, and put together again.

An instance is put together from its state, and not by calling its class. So no validator or
`__post_init__` acts on it twice, and what `==` overlooks is kept along with the rest.
"""

import builtins
import copy
import dataclasses
import enum
import pickle
import types
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import date, timedelta
from functools import cached_property, partial
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any

from msgspec.structs import replace

from tarry.codec import annotations, wire
from tarry.errors import SerializationError

NO_DEFAULT: Any = object()
# Of one instance: its variant and its defaulted fields, as in a `wire.Table`.
Marks = tuple[frozenset[str], tuple[str, ...]]
NO_MARKS: Marks = (frozenset(), ())
_set = object.__setattr__
_VARS = attrgetter("__dict__")
_PLAIN_BASES = (str, bytes, int, float, tuple, frozenset, list, dict, set)


def checksum(words: Iterable[str]) -> int:
    return zlib.crc32(" ".join(words).encode(errors="replace"))


def _types_of(cls: type, fields: Sequence[str]) -> int:
    hints = annotations.fields_of(cls)
    return checksum(annotations.outline(hints[name]) for name in fields)


class Form:
    """A class whose instances are each one value, from which `make` gives them back."""

    style = wire.VALUE
    fields: tuple[str, ...] = ("value",)
    setup = 0

    def __init__(
        self, cls: Any, value_of: Callable[[Any], Any], make: Callable[[Any], Any] | None = None
    ) -> None:
        self.cls, self._value_of, self._make = cls, value_of, make or cls

    def types(self, fields: Sequence[str]) -> int:
        return checksum(annotations.fields_of(self.cls))

    def take_apart(self, rows: list[Any]) -> wire.Table:
        return wire.Table(b"", [[*map(self._value_of, rows)]], [0] * len(rows))

    def as_row(self, instance: Any) -> tuple[Marks, list[Any]] | None:
        """A short way for one instance, unless it has more state than its fields."""
        return None

    def from_row(self, heading: wire.Heading, values: list[Any]) -> Any:
        return self.put_together(heading, wire.as_table(heading, values))[0]

    def can_add(self, field: str) -> bool:
        """Whether it can do without a stored value for this field."""
        return False

    def put_together(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        return [*map(self._make, table.columns[0])]

    def makes_anew(self, row: Any, name: str) -> bool:
        """Whether `put_together` would give the row an equal attribute, if that were not stored."""
        return False


class _Enum(Form):
    def as_row(self, instance: Any) -> tuple[Marks, list[Any]] | None:
        return NO_MARKS, [instance.value]

    def from_row(self, heading: wire.Heading, values: list[Any]) -> Any:
        return self.cls(*values)


class _Secret(Form):
    style = wire.SECRET


class _Parsed(Form):
    """A class that is made from its own text, such as a URL."""

    def take_apart(self, rows: list[Any]) -> wire.Table:
        table = super().take_apart(rows)
        if [*map(self._make, table.columns[0])] != rows:
            raise ValueError("its class reads its text as another value")
        return table


class _Stateful(Form):
    """Instances that may have attributes besides their contents."""

    @cached_property
    def _slots(self) -> list[str]:
        return [
            name
            for base in self.cls.__mro__
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType and self._is_hidden(name)
        ]

    def _is_hidden(self, name: str) -> bool:
        if name.startswith("__") or (self.style == wire.FIELDS and name in self.fields):
            return False
        return not isinstance(getattr(self.cls, name, None), cached_property)

    def _hidden(self, row: Any) -> dict[str, Any]:
        state = getattr(row, "__dict__", {})
        hidden = {name: each for name, each in state.items() if self._is_hidden(name)}
        return hidden | {name: getattr(row, name) for name in self._slots if hasattr(row, name)}

    def _all_hidden(self, rows: list[Any]) -> list[dict[str, Any]]:
        hidden = [*map(self._hidden, rows)]
        return hidden if any(hidden) else []

    def _give_hidden(self, rows: list[Any], hidden: list[dict[str, Any]]) -> None:
        for row, attributes in zip(rows, hidden, strict=bool(hidden)):
            for name, value in attributes.items():
                _set(row, name, value)


class _Subclass(_Stateful):
    """A subclass of a built-in type, such as a named tuple."""

    def __init__(self, cls: Any, base: Any) -> None:
        def make(value: Any) -> Any:
            row = base.__new__(cls, value)
            if base in (list, dict, set):
                base.__init__(row, value)
            return row

        make(base())  # a class that is written in C refuses this
        plain: Any = {str: str.__str__, bytes: bytes.__bytes__, int: int.__int__}.get(base, base)
        super().__init__(cls, plain, make)

    def take_apart(self, rows: list[Any]) -> wire.Table:
        table = super().take_apart(rows)
        table.hidden = self._all_hidden(rows)
        return table

    def put_together(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        rows = super().put_together(heading, table)
        self._give_hidden(rows, table.hidden)
        return rows


class _NamedTuple(_Subclass):
    """Stored as a tuple. Its heading has the names, for when their order has changed."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, tuple)
        self.fields = cls._fields

    def types(self, fields: Sequence[str]) -> int:
        return _types_of(self.cls, fields)

    def can_add(self, field: str) -> bool:
        return field in getattr(self.cls, "_field_defaults", ())

    def put_together(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        if heading.fields != self.fields:
            defaults = self.cls._field_defaults
            named = (
                defaults | dict(zip(heading.fields, row, strict=True)) for row in table.columns[0]
            )
            table = replace(
                table, columns=[[[each[name] for name in self.fields] for each in named]]
            )
        return super().put_together(heading, table)


class _Dataclass(_Stateful):
    style = wire.FIELDS

    def __init__(self, cls: Any) -> None:
        object.__new__(cls)  # refuses one that also has a built-in type's contents
        self.cls = cls
        self.fields = tuple(annotations.fields_of(cls))
        self.setup = checksum(self._names_in_setup())
        self._getters = [attrgetter(name) for name in self.fields]
        self._names = frozenset(self.fields)

    def _names_in_setup(self) -> list[str]:
        setups = (vars(base).get("__post_init__") for base in self.cls.__mro__)
        return [name for each in setups for name in _names_in(each)]

    def types(self, fields: Sequence[str]) -> int:
        return _types_of(self.cls, fields)

    def _default(self, name: str) -> tuple[Any, Any]:
        """The field's default and its factory. It has at most one."""
        field = self.cls.__dataclass_fields__[name]
        if annotations.is_field_info(field.default):
            return _default_in(field.default)
        return (
            NO_DEFAULT if field.default is dataclasses.MISSING else field.default,
            None if field.default_factory is dataclasses.MISSING else field.default_factory,
        )

    @cached_property
    def constants(self) -> list[tuple[int, Any]]:
        """The place and the default of each field whose default is always the same."""
        defaults = (self._default(name) for name in self.fields)
        made = [factory() if _is_constant(factory) else default for default, factory in defaults]
        return [(place, each) for place, each in enumerate(made) if each is not NO_DEFAULT]

    @cached_property
    def has_varying_default(self) -> bool:
        factories = (self._default(name)[1] for name in self.fields)
        return any(each is not None and not _is_constant(each) for each in factories)

    def can_add(self, field: str) -> bool:
        default, factory = self._default(field)
        return default is not NO_DEFAULT or factory is not None

    def take_apart(self, rows: list[Any]) -> wire.Table:
        columns = [[*map(get, rows)] for get in self._getters]
        table = wire.Table(b"", columns, [0] * len(rows))
        has_dict = self.cls.__dictoffset__
        if self._slots or (has_dict and not all(map(self._names.issuperset, map(_VARS, rows)))):
            table.hidden = self._all_hidden(rows)
        self._note_defaults(table)
        return table

    def as_row(self, instance: Any) -> tuple[Marks, list[Any]] | None:
        state = getattr(instance, "__dict__", ())
        if self._slots or (*state,) != self.fields:
            return None
        values = [*state.values()]  # type: ignore[union-attr]
        defaulted: tuple[str, ...] = ()
        for place, default in self.constants:
            value = values[place]
            if value is default or (value is not None and _alike(value, default)):
                defaulted += (self.fields[place],)
        were_set = getattr(instance, "__pydantic_fields_set__", self._names)
        return (self._names ^ were_set, defaulted), values

    def from_row(self, heading: wire.Heading, values: list[Any]) -> Any:
        if heading.fields != self.fields or heading.setup != self.setup:
            return super().from_row(heading, values)
        return self._from_state(dict(zip(self.fields, values)), heading.variant)  # noqa: B905

    def _note_defaults(self, table: wire.Table) -> None:
        for place, default in self.constants:
            column = table.columns[place]
            if all(each is default or _alike(each, default) for each in column):
                table.defaulted.append(self.fields[place])

    def put_together(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        states = wire.as_dicts(heading.fields, table.columns, len(table.rows))
        variants = table.variants or [[]]
        made: list[Any] = []
        has_changed = heading.fields != self.fields or heading.setup != self.setup
        if has_changed or table.remade:
            # The class has changed, or some state was not stored. It fills in what is missing.
            made = [self._made_by_class(state) if self.setup else None for state in states]
            if self.setup and has_changed:
                for state, instance in zip(states, made, strict=True):
                    self._check_derived(state, instance)
            states = [*map(self._completed, states, made)]
            added = self._names.difference(heading.fields)
            variants = [[*added.symmetric_difference(each)] for each in variants]
        rows = self._from_states(states, variants, table.rows)
        if made:
            self._give_hidden(rows, [*map(self._hidden, made)])
        if table.hidden:
            self._give_hidden(rows, table.hidden)
        return rows

    def _from_states(
        self, states: list[dict[str, Any]], variants: list[list[str]], places: list[int]
    ) -> list[Any]:
        return [self._from_state(state, ()) for state in states]

    def _from_state(self, state: dict[str, Any], variant: Sequence[str]) -> Any:
        row = object.__new__(self.cls)
        for name, value in state.items():
            _set(row, name, value)
        return row

    def _completed(self, state: dict[str, Any], made: Any) -> dict[str, Any]:
        completed: dict[str, Any] = {}
        for name in self.fields:
            default, factory = self._default(name)
            if name in state or made is not None:
                completed[name] = state[name] if name in state else getattr(made, name)
            else:
                completed[name] = copy.deepcopy(default) if factory is None else factory()
        return completed

    def _check_derived(self, state: dict[str, Any], made: Any) -> None:
        """What the class adds must not rest on a field that its code has now altered twice."""
        altered = {name: getattr(made, name) for name in state}
        if all(_same_state(altered[name], state[name]) for name in state):
            return
        again = self._made_by_class(altered)
        first, second = (
            {name: getattr(each, name) for name in self.fields if name not in state}
            | self._hidden(each)
            for each in (made, again)
        )
        for name, value in first.items():
            is_random = name in self.fields and self._default(name)[1] is not None
            if not (is_random or _same_state(value, second.get(name))):
                raise SerializationError(
                    f"A stored {self.cls.__name__} cannot be given its {name}: the class "
                    "makes that from a field which it alters each time."
                )

    def _made_by_class(self, state: dict[str, Any]) -> Any:
        declared = self.cls.__dataclass_fields__
        given = {name: each for name, each in state.items() if declared[name].init}
        return self.cls(**copy.deepcopy(given))

    def makes_anew(self, row: Any, name: str) -> bool:
        try:
            made = self._made_by_class({field: getattr(row, field) for field in self.fields})
            return bool(self.setup) and _same_state(
                self._hidden(made)[name], self._hidden(row)[name]
            )
        except Exception:
            return False


class _Model(_Dataclass):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        if cls.__pydantic_root_model__:
            self.style = wire.VALUE
        self._getters = [itemgetter(name) for name in self.fields]  # type: ignore[misc]
        self._has_private = bool(cls.__private_attributes__)
        self._allows_extras = cls.model_config.get("extra") == "allow"
        # A root model shadows these slots.
        slots = next(vars(base) for base in cls.__mro__[::-1] if base.__name__ == "BaseModel")
        self._set_state = slots["__dict__"].__set__
        self._setters = [
            slots[f"__pydantic_{name}__"].__set__ for name in ("fields_set", "extra", "private")
        ]

    def _names_in_setup(self) -> list[str]:
        cls = self.cls
        setups = [each.func for each in cls.__pydantic_decorators__.model_validators.values()]
        setups += [cls.model_post_init] if cls.__pydantic_post_init__ else []
        setups += [cls.__init__] if cls.__pydantic_custom_init__ else []
        return [*cls.__private_attributes__, *(name for each in setups for name in _names_in(each))]

    def _default(self, name: str) -> tuple[Any, Any]:
        return _default_in(self.cls.__pydantic_fields__[name])

    def can_add(self, field: str) -> bool:
        return super().can_add(field) and field not in self._with_validated_default

    @cached_property
    def _with_validated_default(self) -> list[str]:
        all_are = self.cls.model_config.get("validate_default")
        fields = self.cls.__pydantic_fields__
        return [name for name in fields if all_are or fields[name].validate_default]

    def _note_defaults(self, table: wire.Table) -> None:
        super()._note_defaults(table)
        for place, _ in self.constants:
            name = self.fields[place]
            # Such a field is still what validation made of its default, if it cannot change.
            if (
                name in self._with_validated_default
                and name not in table.defaulted
                and all(name in each for each in table.variants or [[]])
                and all(isinstance(each, Hashable) for each in table.columns[place])
            ):
                table.defaulted.append(name)

    def _is_hidden(self, name: str) -> bool:
        return name not in self.fields and super()._is_hidden(name)

    def _hidden(self, row: Any) -> dict[str, Any]:
        return super()._hidden(row) | (getattr(row, "__pydantic_private__", None) or {})

    def _give_hidden(self, rows: list[Any], hidden: list[dict[str, Any]]) -> None:
        declared = self.cls.__private_attributes__
        for row, attributes in zip(rows, hidden, strict=True):
            if declared:
                private = {name: each for name, each in attributes.items() if name in declared}
                _set(row, "__pydantic_private__", (row.__pydantic_private__ or {}) | private)
            others = {name: each for name, each in attributes.items() if name not in declared}
            super()._give_hidden([row], [others])

    def take_apart(self, rows: list[Any]) -> wire.Table:
        states = [*map(_VARS, rows)]
        table = wire.Table(b"", [[*map(get, states)] for get in self._getters], [0] * len(rows))
        if self._has_private:
            table.hidden = [*map(self._hidden, rows)]
        elif self._slots or sum(map(len, states)) != len(rows) * len(self.fields):
            table.hidden = self._all_hidden(rows)
        if any(map(_EXTRAS, rows)):
            table.extras = [_EXTRAS(row) or {} for row in rows]
        were_set = [*map(_FIELDS_SET, rows)]
        if were_set.count(self._names) != len(rows):
            places: dict[frozenset[str], int] = {}
            table.rows = [places.setdefault(each, len(places)) for each in map(frozenset, were_set)]
            table.variants = [sorted(each ^ self._names) for each in places]
        self._note_defaults(table)
        return table

    def put_together(self, heading: wire.Heading, table: wire.Table) -> list[Any]:
        if table.extras and not (
            self._allows_extras and all(map(self._names.isdisjoint, table.extras))
        ):
            raise ValueError("the class now has other rules for its extra fields")
        rows = super().put_together(heading, table)
        for row, extras in zip(rows, table.extras, strict=False):
            row.__pydantic_extra__.update(extras)
        return rows

    def as_row(self, instance: Any) -> tuple[Marks, list[Any]] | None:
        has_more = instance.__pydantic_extra__ or self._has_private or self._with_validated_default
        return None if has_more else _Dataclass.as_row(self, instance)

    def _from_state(self, state: dict[str, Any], variant: Sequence[str]) -> Any:
        row = object.__new__(self.cls)
        set_fields_set, set_extras, set_private = self._setters
        self._set_state(row, state)
        set_fields_set(
            row, {*self._names.symmetric_difference(variant)} if variant else {*self._names}
        )
        set_extras(row, {} if self._allows_extras else None)
        set_private(row, None)
        return row

    def _from_states(
        self, states: list[dict[str, Any]], variants: list[list[str]], places: list[int]
    ) -> list[Any]:
        """As `_from_state` does, with no Python code for each row."""
        rows = [*map(object.__new__, repeat(self.cls, len(states)))]
        were_set = [{*self._names}.symmetric_difference(each) for each in variants]
        columns: tuple[Iterable[Any], ...] = (
            map(set.copy, map(were_set.__getitem__, places)),
            map(dict.copy, repeat({})) if self._allows_extras else repeat(None),
            repeat(None),
        )
        any(map(self._set_state, rows, states))
        for setter, column in zip(self._setters, columns):  # noqa: B905
            any(map(setter, rows, column))
        return rows

    def _made_by_class(self, state: dict[str, Any]) -> Any:
        state = copy.deepcopy(state)
        given = state["root"] if self.style == wire.VALUE else state
        try:
            return self.cls.model_validate(given, strict=False, by_name=True, by_alias=False)
        except ValueError:  # its validators do not take what they have made
            return self.cls.model_construct(**state)


_EXTRAS, _FIELDS_SET = attrgetter("__pydantic_extra__"), attrgetter("__pydantic_fields_set__")


def _default_in(field: Any) -> tuple[Any, Any]:
    has_default = not field.is_required() and field.default_factory is None
    return field.default if has_default else NO_DEFAULT, field.default_factory


def _names_in(function: Any) -> list[str]:
    """Those that its code uses, which include the attributes that it sets."""
    if function is None:
        return []
    function = getattr(function, "__wrapped__", function)
    return ["()", *getattr(getattr(function, "__code__", None), "co_names", ())]


def _is_constant(factory: Any) -> bool:
    """Whether a factory gives equal values each time, and calling it disturbs nothing."""
    if isinstance(factory, types.FunctionType):
        code = factory.__code__
        known = vars(builtins) | factory.__globals__
        used = [known[name] for name in code.co_names if name in known]
        members = {
            name for each in used if isinstance(each, enum.EnumType) for name in each.__members__
        }
        return (
            not (code.co_freevars or code.co_argcount)
            and all(name in known or name in members for name in code.co_names)
            and all(isinstance(each, type) and _makes_constants(each) for each in used)
        )
    form = form_of(factory) if isinstance(factory, type) else None
    if isinstance(form, _Dataclass):
        return not form.setup and len(form.constants) == len(form.fields)
    return factory is not None and factory in wire.FACTORIES.values()


def _makes_constants(cls: type) -> bool:
    return cls in (date, timedelta) or issubclass(cls, enum.Enum) or _is_constant(cls)


def _alike(value: Any, default: Any) -> bool:
    """A default may have been converted to its field's type, as 0 to a Decimal."""
    try:
        return (value == default) is True and isinstance(value, bool) == isinstance(default, bool)
    except Exception:
        return False


def _same_state(one: Any, other: Any) -> bool:
    """For objects whose `==` does not tell. What is pickled here is never read."""
    try:
        return equal(one, other) or pickle.dumps(one) == pickle.dumps(other)
    except Exception:
        return False


def equal(one: Any, other: Any) -> bool:
    """False also where `==` gives no plain answer, as for arrays."""
    try:
        return type(one) is type(other) and (one == other) is True
    except Exception:
        return False


def _is_from_pydantic(cls: type, *names: str) -> bool:
    return any(
        base.__module__.startswith("pydantic") and any(name in vars(base) for name in names)
        for base in cls.__mro__
    )


@annotations.by_class
def form_of(cls: Any) -> Form | None:
    """None for a class whose instances cannot be stored, or are stored as themselves."""
    if issubclass(cls, enum.Enum):
        return _Enum(cls, attrgetter("value"))
    if _is_from_pydantic(cls, "get_secret_value"):
        return _Secret(cls, cls.get_secret_value)
    if _is_from_pydantic(cls, "unicode_string"):
        return _Parsed(cls, str)
    if cls.__name__ == "NameEmail" and cls.__module__.startswith("pydantic"):
        return _Parsed(cls, str, partial(_name_and_email, cls))
    try:
        if annotations.is_model(cls):
            return _Model(cls)
        if dataclasses.is_dataclass(cls):
            return _Dataclass(cls)
        if annotations.is_named_tuple(cls):
            return _NamedTuple(cls)
        base = next((each for each in _PLAIN_BASES if issubclass(cls, each)), cls)
        if cls in (base, bool, *wire.COLLECTIONS) or issubclass(
            cls, defaultdict | OrderedDict | deque
        ):
            return None
        return _Subclass(cls, base)
    except TypeError:
        return None


def _name_and_email(cls: Any, text: str) -> Any:
    name, _, email = text.removesuffix(">").rpartition(" <")
    return cls(name.strip('"') if "@" in name else name, email)


def has_varying_default(cls: type) -> bool:
    form = form_of(cls)
    return isinstance(form, _Dataclass) and form.has_varying_default
