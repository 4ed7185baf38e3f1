"""Checks typed-in JSON against a schema, more strictly than the store checks a program's payload.

A class would drop a misspelt field in silence, and a run would skip a value that breaks a bound.
"""

import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from tarry.codec import shapes
from tarry.codec.typed import codec_for
from tarry.errors import TypeValidationError

_FORMATS = {
    "date-time": datetime,
    "date": date,
    "time": time,
    "duration": timedelta,
    "uuid": UUID,
    "decimal": Decimal,
}
_TYPES = {"boolean": bool, "integer": int, "number": float, "string": str, "null": type(None)}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    **dict.fromkeys(("minLength", "minItems"), lambda value, least: len(value) >= least),
    **dict.fromkeys(("maxLength", "maxItems"), lambda value, most: len(value) <= most),
    "pattern": lambda value, pattern: re.search(pattern, value) is not None,
    "enum": lambda value, options: value in options,
    "const": operator.eq,
}


def slips(value: Any, schema: dict[str, Any], defs: dict[str, Any], path: str) -> Iterator[str]:
    schema = shapes.resolve(schema, defs)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        found = [next(slips(value, each, defs, path), "") for each in options]
        if all(found):
            yield found[0]
        return
    name = schema["format"] if schema.get("format") in _FORMATS else schema.get("type", "")
    if name == "object":
        yield from _field_slips(value, schema, defs, path)
    elif name == "array":
        yield from _item_slips(value, schema, defs, path)
    elif kind := _FORMATS.get(name) or _TYPES.get(name):
        try:
            value = codec_for(kind).validate(value, path)
        except TypeValidationError:
            hint = " (ISO 8601)" if name in ("date-time", "date", "time", "duration") else ""
            yield f"{path} is not a valid {name}{hint}"
    for bound, holds in _BOUNDS.items():
        with suppress(TypeError, re.error):  # then only the class can tell
            if bound in schema and not holds(value, schema[bound]):
                yield f"{path} breaks its {bound}, {schema[bound]!r}"


def _item_slips(
    value: Any, schema: dict[str, Any], defs: dict[str, Any], path: str
) -> Iterator[str]:
    if not isinstance(value, list):
        yield f"{path} is not a list"
        return
    first = schema.get("prefixItems", [])
    for place, item in enumerate(value):
        expected = first[place] if place < len(first) else schema.get("items", {})
        yield from slips(item, expected, defs, f"{path}[{place}]")


def _field_slips(
    value: Any, schema: dict[str, Any], defs: dict[str, Any], path: str
) -> Iterator[str]:
    if not isinstance(value, dict):
        yield f"{path} is not an object"
        return
    fields = schema.get("properties", {})
    others = schema.get("additionalProperties", "properties" not in schema)
    for name, item in value.items():
        if isinstance(field := fields.get(name, others), dict):
            yield from slips(item, field, defs, f"{path}.{name}")
        elif not field:
            yield f"{path} has no field {name!r:.80}; it has {', '.join(fields) or 'none'}"
    yield from (
        f"{path}.{key} is missing" for key in schema.get("required", ()) if key not in value
    )
