"""Stored instances under classes that have changed since, or that are not their writer's."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tarry.codec import annotations, matching, wire
from tarry.codec.converting import Converter, converter_for
from tarry.codec.decoding import BareRow, Restorer
from tarry.codec.forms import Form
from tarry.codec.roster import Roster
from tarry.errors import SerializationError, TypeValidationError

_SEQUENCES = (list, tuple, deque)
BareRows = dict[int, BareRow]


class Adapter(Restorer):
    """Also restores a record whose class has changed. A field that still fits keeps its value.

    So a validator that has acted on it once does not act on it again.
    """

    has_adapted = False

    def __init__(self, roster: Roster, what: str, by_alias: bool) -> None:
        self._roster, self._what, self._by_alias = roster, what, by_alias
        self.bare_rows = {}

    def _bare(self, heading: wire.Heading, table: wire.Table, bare_before: int) -> list[Any]:
        holds_bare = self.bare != bare_before
        rows = super()._bare(heading, table, bare_before)
        named, adapted = self._roster.named(heading), {}
        for form in named or self._roster.lookalikes(heading):
            # Only the annotation knows the type arguments of a generic class.
            is_open = holds_bare and bool(getattr(form.cls, "__parameters__", ()))
            if form.style == heading.style == wire.FIELDS and not is_open:
                try:
                    adapted[form.cls] = self._adapted(form, heading, table, rows)
                except TypeValidationError:
                    if len(named) == 1 and self._roster.rivals_of(form.cls):
                        raise
        if any(adapted.keys() & self._roster.rivals_of(cls) for cls in adapted):
            raise SerializationError(
                f"{self._what} holds a {heading.name}, which could now be any of "
                f"{', '.join(cls.__name__ for cls in adapted)}. Give that class its name back."
            )
        if len(adapted) != 1:
            return rows
        self.bare, self.has_adapted = bare_before, True
        return adapted.popitem()[1]

    def _adapted(
        self, form: Form, heading: wire.Heading, table: wire.Table, rows: list[Any]
    ) -> list[Any]:
        tests = _type_tests(form.cls)
        columns = zip(heading.fields, table.columns, strict=True)
        fitting = [name for name, column in columns if name in tests and tests[name](column)]
        added = (name for name in form.fields if name not in heading.fields)
        if len(fitting) == len(heading.fields) and all(map(form.can_add, added)):
            try:
                return form.put_together(heading, table)
            except SerializationError:
                raise
            except Exception:  # validation will say why
                pass
        return [self._validated(converter_for(form.cls), row, fitting) for row in rows]

    def _validated(self, converter: Converter, row: dict[str, Any], fitting: list[str]) -> Any:
        kept = {name: copy.deepcopy(row[name]) for name in fitting}
        # A field that was renamed may have its old name as an alias.
        has_lost = not row.keys() <= annotations.fields_of(converter.annotation).keys()
        convert = partial(converter.convert, what=self._what, by_alias=self._by_alias or has_lost)
        instance = self.validated(row, convert)
        for name, value in kept.items():
            object.__setattr__(instance, name, value)
        return instance

    def validated(self, bare: Any, convert: Callable[[Any], Any]) -> Any:
        """Refuses to pass off a record of a class that is gone as another member of a union."""
        value = validated(bare, convert, self.bare_rows)
        for row, instance in _instances(bare, value, self.bare_rows) if self.bare_rows else ():
            cls = type(instance)
            lost = row.row.keys() - annotations.fields_by_input_key(cls).keys()
            if lost and row.heading.class_name != cls.__name__ and self._roster.rivals_of(cls):
                raise SerializationError(
                    f"{self._what} holds a {row.heading.name}, which no member of the union now is."
                )
        return value


@annotations.by_class
def _type_tests(cls: type) -> dict[str, matching.Test]:
    hints = annotations.fields_of(cls)
    return {name: matching.test_for(hint, matching.Doubt.TYPES) for name, hint in hints.items()}


def validated(
    bare: Any, convert: Callable[[Any], Any], rows: BareRows, *, drops_defaults: bool = False
) -> Any:
    """What validation makes of bare contents, with the fields that were unset still so."""
    # A default need not be valid, and a validator may ask which fields were set.
    omissions = [_unset_or_defaulted] if drops_defaults else [_nothing, _unset, _unset_or_defaulted]
    misfits = []
    for omitted in omissions if rows else [_nothing]:
        try:
            value = convert(_without(bare, rows, omitted) if rows else bare)
        except TypeValidationError as misfit:
            misfits.append(misfit)
        else:
            for row, instance in _instances(bare, value, rows) if rows else ():
                if annotations.is_model(type(instance)):  # it takes every given field as set
                    instance.__pydantic_fields_set__.difference_update(row.unset)
            return value
    raise misfits[0]


def _nothing(bare: BareRow) -> set[str]:
    return set()


def _unset(bare: BareRow) -> set[str]:
    return {*bare.unset}


def _unset_or_defaulted(bare: BareRow) -> set[str]:
    return {*bare.unset, *bare.defaulted}


def _without(bare: Any, rows: BareRows, omitted: Callable[[BareRow], set[str]]) -> Any:
    if type(bare) is dict:
        names = omitted(rows[id(bare)]) if id(bare) in rows else ()
        return {key: _without(bare[key], rows, omitted) for key in bare if key not in names}
    if type(bare) in (list, tuple):
        return type(bare)(_without(each, rows, omitted) for each in bare)
    return bare


def _instances(bare: Any, valid: Any, rows: BareRows) -> Iterator[tuple[BareRow, Any]]:
    """Each bare row, and the instance that validation has made of it."""
    cls = type(valid)
    if annotations.is_model(cls) and valid.__pydantic_root_model__:
        yield from _instances(bare, valid.root, rows)
    elif isinstance(bare, dict) and isinstance(valid, dict):
        for (key, item), in_place in zip(bare.items(), valid.values(), strict=False):
            yield from _instances(item, valid.get(key, in_place), rows)
    elif isinstance(bare, dict):
        if id(bare) in rows:
            yield rows[id(bare)], valid
        for name in bare.keys() & annotations.fields_of(cls).keys():
            yield from _instances(bare[name], getattr(valid, name, None), rows)
    elif isinstance(bare, _SEQUENCES) and isinstance(valid, _SEQUENCES):
        for item, made in zip(bare, valid, strict=False):
            yield from _instances(item, made, rows)
