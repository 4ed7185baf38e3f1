"""Checks a value against a payload class's stored schema. The run has the last word."""

import json
import operator
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from tarry.codec import decoding, shapes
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


def check(value: Any, schema: dict[str, Any], path: str = "payload", *, typed_in: bool) -> None:
    """Raises if the value is sure not to fit.

    What a person has typed in is held to more: a class would drop a misspelt field in silence, and
    a run would skip a value that breaks a bound.
    """
    if not schema.get(shapes.OPAQUE):
        for problem in _Checker(schema.get("$defs", {}), typed_in).slips(value, schema, path):
            raise TypeValidationError(f"The hook takes {schema.get('title')}, but {problem}.")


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


class _Checker(NamedTuple):
    definitions: dict[str, Any]
    typed_in: bool

    def slips(self, value: Any, schema: dict[str, Any], path: str) -> Iterator[str]:
        schema = shapes.resolve(schema, self.definitions)
        if isinstance(value, decoding.Unrestored) or ("format" in schema and not self.typed_in):
            return
        if options := schema.get("anyOf") or schema.get("oneOf"):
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
                return
        sure_bounds = ("enum",) if name in _TYPES else ()
        for bound in _BOUNDS if self.typed_in else sure_bounds:
            with suppress(TypeError, re.error):  # then only the class can tell
                if bound in schema and not _BOUNDS[bound](value, schema[bound]):
                    problem = "is not one of" if bound == "enum" else f"breaks its {bound},"
                    yield f"{path} {problem} {schema[bound]!r}"

    def _item_slips(self, value: Any, schema: dict[str, Any], path: str) -> Iterator[str]:
        if not isinstance(value, list | tuple | set | frozenset | deque):
            if self.typed_in or "items" in schema:  # a named tuple takes a dict too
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
        others = schema.get("additionalProperties", not (self.typed_in and "properties" in schema))
        names = _field_names(fields)
        for name, item in value.items():
            if isinstance(field := fields.get(names.get(name), others), dict):
                yield from self.slips(item, field, f"{path}.{name}")
            elif not field:
                yield f"{path} has no field {name!r:.80}; it has {', '.join(fields) or 'none'}"
        for name in schema.get("required", ()):
            if name not in map(names.get, value):
                yield f"{path}.{name} is missing"


def _field_names(fields: dict[str, Any]) -> dict[str, str]:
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
    return [each.get(_field_names(each).get(key), others) for each, others in fields]
