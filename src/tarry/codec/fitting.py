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
from typing import Any, NamedTuple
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


class Rigour(IntEnum):
    SURE = 0  # only what any class with that schema refuses
    EXACT = 1  # its bounds and formats too
    TYPED_IN = 2  # and no field that it lacks


class _Doubt(str):
    """Of a value that only the class can judge."""


def check(value: Any, schema: dict[str, Any], path: str = "payload", *, typed_in: bool) -> None:
    """Raises if the value is sure not to fit.

    What a person has typed in is held to more: a class would drop a misspelt field in silence, and
    a run would skip a value that breaks a bound.
    """
    if not schema.get(shapes.OPAQUE):
        checker = Checker(schema.get("$defs", {}), Rigour.TYPED_IN if typed_in else Rigour.SURE)
        for problem in checker.slips(value, schema, path):
            raise TypeValidationError(f"The hook takes {schema.get('title')}, but {problem}.")


def is_newly_refused(payload: bytes, registered: str, today: str) -> bool:
    """Whether the schema that a hook was created with accepts the payload, and today's does not."""

    def slips(schema: dict[str, Any], value: Any) -> set[str]:
        return {*Checker(schema.get("$defs", {}), Rigour.EXACT).slips(value, schema, "payload")}

    then, now = json.loads(registered), json.loads(today)
    # A default need not be valid, so the payload is also tried without its sender's.
    for read in (decoding.decode_without_classes, decoding.decode_without_defaults):
        with suppress(SerializationError):
            old = slips(then, value := read(payload))
            if then.get(shapes.OPAQUE) or all(isinstance(each, _Doubt) for each in old):
                return bool(slips(now, value) - old)
    return False


def check_stored(payload: bytes, schema_text: str) -> None:
    schema = json.loads(schema_text)
    try:
        check(decoding.decode_without_classes(payload), schema, typed_in=False)
    except TypeValidationError as misfit:
        try:  # the sender's class may have gained a field, and a default need not be valid
            check(decoding.decode_without_defaults(payload), schema, typed_in=False)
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

    def slips(self, value: Any, schema: dict[str, Any], path: str) -> Iterator[str]:
        schema = shapes.resolve(schema, self.definitions)
        if isinstance(value, decoding.Unrestored) or ("format" in schema and not self.rigour):
            return
        if self.rigour is Rigour.EXACT and schema.get("format") not in (None, *_FORMATS):
            yield _Doubt(f"{path} may not be a valid {schema['format']}")
            return
        if options := options_of(schema):
            found = [next(self.slips(value, each, path), "") for each in options]
            if all(found):
                yield found[0]
            return
        name = schema["format"] if schema.get("format") in _FORMATS else schema.get("type", "")
        if name == "object":
            yield from self._field_slips(value, schema, path)
        elif name == "array":
            yield from self._item_slips(value, schema, path)
        elif kind := _FORMATS.get(name) or _TYPES.get(name):
            try:
                value = codec_for(kind).converter.validate(value, path)
            except TypeValidationError:
                # Dates and their like are strings in a schema, so only JSON's own types can tell.
                if isinstance(value, str | int | float | list | dict | None):
                    hint = " (ISO 8601)" if kind in (datetime, date, time, timedelta) else ""
                    yield f"{path} is not a valid {name}{hint}"
                elif self.rigour is Rigour.EXACT:
                    yield _Doubt(f"{path} may not be a valid {name}")
                return
        sure_bounds = ("enum",) if name in _TYPES else ()
        for bound in BOUNDS if self.rigour >= Rigour.EXACT else sure_bounds:
            with suppress(TypeError, ArithmeticError, re.error):  # then only the class can tell
                if bound in schema and not BOUNDS[bound](value, schema[bound]):
                    problem = "is not one of" if bound == "enum" else f"breaks its {bound},"
                    yield f"{path} {problem} {schema[bound]!r}"

    def _item_slips(self, value: Any, schema: dict[str, Any], path: str) -> Iterator[str]:
        if not isinstance(value, list | tuple | set | frozenset | deque):
            if (
                self.rigour is Rigour.TYPED_IN or "items" in schema
            ):  # a named tuple takes a dict too
                yield f"{path} is not a list"
            return
        first = schema.get("prefixItems", [])
        for place, item in enumerate(value):
            expected = first[place] if place < len(first) else schema.get("items", {})
            yield from self.slips(item, expected, f"{path}[{place}]")

    def _field_slips(self, value: Any, schema: dict[str, Any], path: str) -> Iterator[str]:
        if not isinstance(value, dict):
            yield f"{path} is not an object"
            return
        fields = schema.get("properties", {})
        others = schema.get(
            "additionalProperties", not (self.rigour is Rigour.TYPED_IN and "properties" in schema)
        )
        names = field_names(fields)
        for name, item in value.items():
            if isinstance(field := fields.get(names.get(name), others), dict):
                yield from self.slips(item, field, f"{path}.{name}")
            elif not field:
                yield f"{path} has no field {name!r:.80}; it has {', '.join(fields) or 'none'}"
        for name in schema.get("required", ()):
            if name not in map(names.get, value):
                yield f"{path}.{name} is missing"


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


def with_secrets(value: Any, schema: dict[str, Any]) -> Any:
    """Parsed JSON, with each text that the schema calls a secret marked as one."""
    from pydantic import SecretStr  # slow to import

    def marked(value: Any, schemas: list[Any]) -> Any:
        options = [each for each in schemas if isinstance(each, dict)]
        for place, option in enumerate(options):
            options[place] = option = shapes.resolve(option, schema.get("$defs", {}))
            options += [*option.get("anyOf", ()), *option.get("oneOf", ())]
        if isinstance(value, str) and any(each.get("format") == "password" for each in options):
            return SecretStr(value)
        if isinstance(value, list) and options:
            return [marked(item, _item_schemas(options, place)) for place, item in enumerate(value)]
        if isinstance(value, dict) and options:
            return {key: marked(item, _field_schemas(options, key)) for key, item in value.items()}
        return value

    return marked(value, [schema]) if '"password"' in json.dumps(schema) else value


def _item_schemas(options: list[dict[str, Any]], place: int) -> list[Any]:
    firsts = [(each.get("prefixItems", []), each.get("items")) for each in options]
    return [first[place] if place < len(first) else others for first, others in firsts]


def _field_schemas(options: list[dict[str, Any]], key: str) -> list[Any]:
    fields = [(each.get("properties", {}), each.get("additionalProperties")) for each in options]
    return [each.get(field_names(each).get(key), others) for each, others in fields]
