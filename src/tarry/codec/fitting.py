"""Checks a value against a payload class's stored schema. The run has the last word."""

import json
import operator
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import IntEnum
from itertools import pairwise
from typing import Any, Literal, NamedTuple
from uuid import UUID

from tarry.codec import decoding, shapes
from tarry.codec.typed import codec_for
from tarry.errors import SerializationError, TypeValidationError

_FORMATS = {
    "date-time": datetime,
    "date": date,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}
_TYPES = {"boolean": bool, "integer": int, "number": float, "string": str, "null": type(None)}
_ROOT = ("payload",)
_MOMENTS = {datetime: "2030-01-31T09:00:00Z", date: "2030-01-31", time: "09:00"}
BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    **dict.fromkeys(("minLength", "minItems"), lambda value, least: len(value) >= least),
    **dict.fromkeys(("maxLength", "maxItems"), lambda value, most: len(value) <= most),
    "multipleOf": lambda value, unit: Decimal(str(value)) % Decimal(str(unit)) == 0,
    "pattern": lambda value, pattern: re.search(pattern, value) is not None,
    "enum": lambda value, options: value in options,
    "const": operator.eq,
}
_IN_WORDS = {
    "minimum": "must be at least {}",
    "maximum": "must be at most {}",
    "exclusiveMinimum": "must be more than {}",
    "exclusiveMaximum": "must be less than {}",
    **dict.fromkeys(("minLength", "minItems"), "must have a length of at least {}"),
    **dict.fromkeys(("maxLength", "maxItems"), "must have a length of at most {}"),
    "multipleOf": "must be a multiple of {}",
    "pattern": "must match {}",
    "enum": "is not one of {}",
    "const": "must be {}",
}


class Rigour(IntEnum):
    SURE = 0  # only what any class with that schema refuses
    EXACT = 1  # its bounds and formats too
    TYPED_IN = 2  # and no field that it lacks


Path = tuple[str | int, ...]


class Slip(NamedTuple):
    path: Path
    problem: str
    # doubt: only the class can judge. tag and type: it is meant for another member of a union.
    kind: Literal["doubt", "ambiguous", "tag", "type", "other"] = "other"

    def __str__(self) -> str:
        return f"{spelt(self.path)} {self.problem}"


def spelt(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".")


def check(value: Any, schema: dict[str, Any]) -> None:
    """Raises if the value is sure not to fit."""
    if not schema.get(shapes.OPAQUE):
        for slip in Checker(schema.get("$defs", {}), Rigour.SURE).slips(value, schema, _ROOT):
            raise TypeValidationError(f"The hook takes {schema.get('title')}, but {slip}.")


def is_newly_refused(payload: bytes, registered: str, today: str) -> bool:
    """Whether the schema that a hook was created with accepts the payload, and today's does not."""

    def slips(schema: dict[str, Any], value: Any) -> set[Slip]:
        return {*Checker(schema.get("$defs", {}), Rigour.EXACT).slips(value, schema, _ROOT)}

    then, now = json.loads(registered), json.loads(today)
    # A default need not be valid, so the payload is also tried without its sender's.
    for read in (decoding.decode_without_classes, decoding.decode_without_defaults):
        with suppress(SerializationError):
            old = slips(then, value := read(payload))
            if then.get(shapes.OPAQUE) or all(each.kind == "doubt" for each in old):
                return bool(slips(now, value) - old)
    return False


def check_stored(payload: bytes, schema_text: str) -> None:
    schema = json.loads(schema_text)
    try:
        check(decoding.decode_without_classes(payload), schema)
    except TypeValidationError as misfit:
        try:  # the sender's class may have gained a field, and a default need not be valid
            check(decoding.decode_without_defaults(payload), schema)
        except TypeValidationError:
            raise misfit from None


def check_stored_generic(payload: bytes, schema_text: str) -> None:
    if (schema := json.loads(schema_text)).get(shapes.OPEN):
        title = schema.get("title")
        raise TypeValidationError(
            f"The hook takes the generic {title} with no type arguments, so the payload would "
            f"lose the classes in it. Wait for it as {title}[YourClass].wait()."
        )
    check_stored(payload, schema_text)


class Checker(NamedTuple):
    definitions: dict[str, Any]
    rigour: Rigour

    def slips(self, value: Any, schema: dict[str, Any], path: Path) -> Iterator[Slip]:
        schema = shapes.resolve(schema, self.definitions)
        if isinstance(value, decoding.Unrestored) or ("format" in schema and not self.rigour):
            return
        if self.rigour is Rigour.EXACT and schema.get("format") not in (None, *_FORMATS):
            yield Slip(path, f"may not be a valid {schema['format']}", "doubt")
            return
        if options := options_of(schema):
            yield from self._union_slips(value, options, path)
            return
        name = schema["format"] if schema.get("format") in _FORMATS else schema.get("type", "")
        if name == "object":
            yield from self._field_slips(value, schema, path)
        elif name == "array":
            yield from self._item_slips(value, schema, path)
        elif kind := _FORMATS.get(name) or _TYPES.get(name):
            if self.rigour is Rigour.TYPED_IN and kind in _MOMENTS and _is_bare_number(value, kind):
                advice = f"is a number that has several readings. Write it as {_MOMENTS[kind]}"
                yield Slip(path, advice, "ambiguous")
                return
            try:
                value = codec_for(kind).converter.validate(value, "value")
            except TypeValidationError:
                # Dates and their like are strings in a schema, so only JSON's own types can tell.
                if isinstance(value, str | int | float | list | dict | None):
                    hint = " (ISO 8601)" if kind in (datetime, date, time, timedelta) else ""
                    yield Slip(path, f"is not a valid {name}{hint}", "type")
                elif self.rigour is Rigour.EXACT:
                    yield Slip(path, f"may not be a valid {name}", "doubt")
                return
        sure_bounds = ("enum",) if name in _TYPES else ()
        for bound in BOUNDS if self.rigour >= Rigour.EXACT else sure_bounds:
            with suppress(TypeError, ArithmeticError, re.error):  # then only the class can tell
                if bound in schema and not BOUNDS[bound](value, schema[bound]):
                    problem = _IN_WORDS[bound].format(repr(schema[bound]))
                    is_tag = bound in ("enum", "const")
                    yield Slip(path, problem, "tag" if is_tag else "other")

    def _union_slips(self, value: Any, options: list[dict[str, Any]], path: Path) -> list[Slip]:
        """Those of the member that was most likely meant."""

        def distance(slips: list[Slip]) -> tuple[int, ...]:
            is_other_type = any(each.kind == "type" and each.path == path for each in slips)
            has_other_tag = any(e.kind == "tag" and len(e.path) == len(path) + 1 for e in slips)
            return is_other_type, has_other_tag, sum(each.kind == "other" for each in slips)

        found = []
        for option in options:
            if not (slips := [*self.slips(value, option, path)]):
                return []
            found.append(slips)
        return found[0][:1] if self.rigour is Rigour.EXACT else min(found, key=distance)

    def _item_slips(self, value: Any, schema: dict[str, Any], path: Path) -> Iterator[Slip]:
        if not isinstance(value, list | tuple | set | frozenset | deque):
            # A named tuple takes a dict too.
            if self.rigour is Rigour.TYPED_IN or "items" in schema:
                yield Slip(path, "is not a list", "type")
            return
        first = schema.get("prefixItems", [])
        for place, item in enumerate(value):
            expected = first[place] if place < len(first) else schema.get("items", {})
            yield from self.slips(item, expected, (*path, place))

    def _field_slips(self, value: Any, schema: dict[str, Any], path: Path) -> Iterator[Slip]:
        if not isinstance(value, dict):
            yield Slip(path, "is not an object", "type")
            return
        fields = schema.get("properties", {})
        others = schema.get(
            "additionalProperties", not (self.rigour is Rigour.TYPED_IN and "properties" in schema)
        )
        names = field_names(fields)
        for name, item in value.items():
            if isinstance(field := fields.get(names.get(name), others), dict):
                yield from self.slips(item, field, (*path, str(name)))
            elif not field:
                yield Slip(path, f"has no field {name!r:.80}; it has {', '.join(fields) or 'none'}")
        for name in schema.get("required", ()):
            if name not in map(names.get, value):
                yield Slip((*path, name), "is missing")


def _is_bare_number(value: Any, kind: type) -> bool:
    """pydantic would take 20300131 for seconds. A JSON number may be a Unix time of our era."""
    if isinstance(value, str):
        return re.fullmatch(r"\s*[-+]?[0-9.]+\s*", value) is not None and value.count(".") < 2
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return kind is time or not (10**9 <= value < 2 * 10**9 or 10**12 <= value < 2 * 10**12)


def options_of(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """The members of a union. pydantic puts a decimal's bounds only on its form as a number."""
    options: list[dict[str, Any]] = schema.get("anyOf") or schema.get("oneOf") or []
    for place, (number, text) in enumerate(pairwise(options), 1):
        if text.get("format") == "decimal" and number.get("type") == "number":
            options = [*options[:place], number | text, *options[place + 1 :]]
    return options


def field_names(fields: dict[str, Any]) -> dict[str, str]:
    """The field that each key stands for."""
    aliases = {alias: name for name in fields for alias in fields[name].get(shapes.ALIASES, ())}
    return {name: name for name in fields} | aliases
