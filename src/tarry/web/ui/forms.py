"""A payload's JSON Schema as the fields of a form, and a filled form as that payload."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tarry.codec import json_input, shapes
from tarry.errors import UsageError
from tarry.operating.values import as_text

Schema = dict[str, Any]
Kind = Literal["text", "date", "integer", "number", "choice", "json"]

_DEEPEST = 3  # an object below this is typed as JSON, as a class may hold itself
_EXAMPLES = {
    "date-time": "2030-01-31T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H30M",
    "uuid": "a UUID",
    "array": "[…]",
    "object": "{…}",
}


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    kind: Kind
    # What leaving it blank does: use the class's default, send null, or neither.
    blank: Literal["default", "null", "required"]
    choices: list[tuple[str, str]]  # the JSON of each, and its label
    hint: str
    description: str

    @property
    def name(self) -> str:
        return as_text(self.path)

    @property
    def label(self) -> str:
        return ".".join(self.path)


def fields(schema: Schema | None) -> list[Field] | None:
    """None if the payload is no object with known fields, and so can only be typed as JSON."""
    if schema is None or "properties" not in schema:
        return None
    return list(_fields(schema, schema.get("$defs", {}), ()))


def _fields(schema: Schema, definitions: Schema, parent: tuple[str, ...]) -> Iterator[Field]:
    for name, declared in schema["properties"].items():
        path, is_required = (*parent, name), name in schema.get("required", ())
        declared = shapes.resolve(declared, definitions)
        if is_required and declared.get("properties") and len(path) < _DEEPEST:
            yield from _fields(declared, definitions, path)
        else:
            yield _field(path, declared, definitions, is_required)


def _field(
    path: tuple[str, ...], declared: Schema, definitions: Schema, is_required: bool
) -> Field:
    options = [shapes.resolve(each, definitions) for each in declared.get("anyOf", [declared])]
    values = [each for each in options if each.get("type") != "null"]
    may_be_null = len(values) < len(options)
    only = values[0] if len(values) == 1 else {}
    choices = _choices(only)
    hint = _EXAMPLES.get(str(only.get("format", only.get("type"))), "")
    if (default := declared.get("default")) is not None:
        hint = dict(choices).get(as_text(default), _label(default))
    return Field(
        path,
        "choice" if choices else _kind(values),
        "default" if not is_required else "null" if may_be_null else "required",
        choices,
        hint,
        # A class's docstring would come along with its definition, and says nothing of the field.
        "" if "enum" in declared or "properties" in declared else declared.get("description", ""),
    )


def _choices(schema: Schema) -> list[tuple[str, str]]:
    if schema.get("type") == "boolean" and "const" not in schema:
        return [("true", "Yes"), ("false", "No")]
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    return [(as_text(value), _label(value)) for value in values]


def _label(value: Any) -> str:
    return value if isinstance(value, str) else as_text(value)


def _kind(options: list[Schema]) -> Kind:
    match [each.get("type") for each in options]:
        case ["string"]:
            return "date" if options[0].get("format") == "date" else "text"
        case ["number", "string"]:  # a Decimal, whose digits only text keeps
            return "text"
        case ["integer"]:
            return "integer"
        case ["number"]:
            return "number"
        case _:
            return "json"


def payload(form_fields: list[Field], filled: Mapping[str, str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in form_fields:
        parent = found
        for name in field.path[:-1]:
            parent = parent.setdefault(name, {})
        text = filled.get(field.name, "")
        if text or field.blank != "default":
            parent[field.path[-1]] = _value(field, text)
    return found


def _value(field: Field, text: str) -> Any:
    if not text and field.blank == "null":
        return None
    if not text and field.kind != "text":
        raise UsageError(f"{field.label} needs a value.")
    if field.kind in ("text", "date"):
        return text
    try:
        return json_input.parse(text)
    except UsageError as error:
        if field.kind in ("integer", "number"):
            raise UsageError(
                f"{field.label} takes a number such as 12 or -0.5, of up to 17 digits if it has "
                f"a fraction, not {text!r:.40}."
            ) from None
        raise UsageError(f"{field.label}: {error}") from None
