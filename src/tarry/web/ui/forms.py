"""A JSON Schema as the fields of a form, and a filled form as a value."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tarry.codec import fitting, json_input, shapes, typed_in
from tarry.codec.fitting import Path
from tarry.errors import LimitError, UsageError
from tarry.operating.values import as_text
from tarry.web.ui.visit import RefusedFormError

Schema = dict[str, Any]
# spelt: text that stands for something else, such as a time, so spaces around it mean nothing.
Kind = Literal["text", "spelt", "date", "integer", "number", "choice", "json"]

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
    is_secret: bool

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
        only.get("format") == "password",
    )


def _choices(schema: Schema) -> list[tuple[str, str]]:
    if schema.get("type") == "boolean" and "const" not in schema:
        return [("true", "Yes"), ("false", "No")]
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    names = schema.get(shapes.NAMES) or values
    return [
        (as_text(value), _name(name, value)) for name, value in zip(names, values, strict=False)
    ]


def _name(name: Any, value: Any) -> str:
    """Of an enum's member, with its value if that says something else."""
    if _label(name).lower() == _label(value).lower():
        return _label(value)
    return f"{name} ({value})" if isinstance(value, str) else str(name)


def _label(value: Any) -> str:
    return value if isinstance(value, str) else as_text(value)


def _kind(options: list[Schema]) -> Kind:
    match [each.get("type") for each in options]:
        case ["string"]:
            kinds: dict[Any, Kind] = {None: "text", "password": "text", "date": "date"}
            return kinds.get(options[0].get("format"), "spelt")
        case ["number", "string"]:  # a Decimal, whose digits only text keeps
            return "spelt"
        case ["integer"]:
            return "integer"
        case ["number"]:
            return "number"
        case _:
            return "json"


def read(schema: Schema | None, filled: Mapping[str, str], root: str) -> Any:
    """The value that a filled form stands for. A refusal has a message for each wrong field."""
    known = [] if "json" in filled else fields(schema)
    if known is None:
        raise UsageError("The fields are not known here. Give it as JSON.")
    problems: list[tuple[Path, str]] = []
    if "json" in filled:
        value = json_input.parse(filled["json"], keeps_digits=True)
    else:
        value = _gathered(known, filled, problems)
    try:
        value = typed_in.checked(value, schema, root)
    except typed_in.MistypedError as error:
        if "json" in filled:
            raise
        wrong = {path for path, _ in problems}
        problems += [each for each in error.problems if each[0] not in wrong]
    if problems:
        listed = (f"{fitting.spelt((root, *path))} {text}." for path, text in problems)
        raise RefusedFormError(" ".join(listed), placed(known, problems))
    return value


def placed(known: list[Field], problems: Iterable[tuple[Path, str]]) -> dict[str, str]:
    """By the name of the field that each is about."""
    found: dict[str, str] = {}
    for path, text in problems:
        for field in (each for each in known if each.path == path[: len(each.path)]):
            within = f"{fitting.spelt(path)} " if path != field.path else ""
            found.setdefault(field.name, within + text)
    return found


def _gathered(
    known: list[Field], filled: Mapping[str, str], problems: list[tuple[Path, str]]
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in known:
        parent = found
        for name in field.path[:-1]:
            parent = parent.setdefault(name, {})
        text = filled.get(field.name, "")
        text = text if field.kind == "text" else text.strip()
        try:
            if text or field.blank != "default":
                parent[field.path[-1]] = _value(field, text)
        except (UsageError, LimitError) as error:
            problems.append((field.path, str(error).removesuffix(".")))
    return found


def _value(field: Field, text: str) -> Any:
    if not text and field.blank == "null":
        return None
    if not text and field.kind != "text":
        raise UsageError("needs a value")
    if field.kind in ("text", "spelt", "date"):
        return text
    try:
        return json_input.parse(text, keeps_digits=True)
    except UsageError as error:
        if field.kind == "integer":
            raise UsageError(f"takes a whole number such as 12, not {text!r:.40}") from None
        if field.kind == "number":
            raise UsageError(
                "takes a number such as 12 or -0.5, of up to 17 digits if it has a fraction, "
                f"not {text!r:.40}"
            ) from None
        raise UsageError(f"takes JSON. {error}") from None
