"""A payload class as JSON Schema, for senders that do not have the class."""

import json
from enum import Enum
from functools import cache, lru_cache
from typing import Any

from tarry.codec.signature import Signature
from tarry.codec.typed import codec_for
from tarry.errors import TarryError
from tarry.model.ids import short_hash

OPAQUE = "x-custom-validation"
CONVERTS = "x-converts"  # it is opaque for a validator of the application's own
OPEN = "x-generic"  # of a class without its type arguments
NEEDS_TYPE_ARGUMENTS = "?"  # stands for the shape of a payload that no such class can take
ALIASES = "x-aliases"  # of a property
NAMES = "x-names"  # of an enum's members
_PLAIN = {
    Any: {},
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
}
# Kinds of pydantic validator, and options on one, that accept more than their JSON Schema says.
_LENIENT_KINDS = {"function-before", "function-wrap", "function-plain", "complex"}
_LENIENT_OPTIONS = {"coerce_numbers_to_str", "on_error", "pydantic_js_annotation_functions"}
SCHEMAS: dict[str, str] = {}  # by id, for a worker to store beside its hooks


@lru_cache(maxsize=1024)
def shape_of(payload_type: Any) -> str:
    """The id of the class's schema."""
    schema = _schema_of(payload_type) or {"title": payload_type.__name__, OPAQUE: True}
    if getattr(payload_type, "__parameters__", ()):
        schema[OPEN] = True
    text = json.dumps(schema)
    shape_id = short_hash(text)
    SCHEMAS[shape_id] = text
    return shape_id


def of_parameters(signature: Signature) -> str:
    """As the fields of one object. Their defaults are left out, as one may be a secret."""
    fields: dict[str, Any] = {}
    whole = {"title": signature.name, "type": "object", "properties": fields}
    try:
        hints = signature.hints()
    except TarryError:  # starting it will say why
        return json.dumps({"title": signature.name})
    if all(hint in [*_PLAIN] for hint in hints.values()):  # pydantic is slow to import
        fields |= {name: _PLAIN[hint] for name, hint in hints.items()}
    else:
        found = _schema_of(tuple.__class_getitem__((*hints.values(),)))
        fields |= zip(hints, found.pop("prefixItems", [{}] * len(hints)), strict=True)
        whole |= {key: found[key] for key in ("$defs", OPAQUE) if key in found}
    return json.dumps(whole | {"required": signature.required()})


def _schema_of(annotation: Any) -> dict[str, Any]:
    try:
        adapter = codec_for(annotation).converter.adapter
        wrapped = adapter.json_schema(by_alias=False, schema_generator=_schema_generator())
    except Exception:  # some field's type has no JSON form
        return {}
    definitions = wrapped.get("$defs", {})
    schema = dict(resolve(wrapped["prefixItems"][0], definitions), **{"$defs": definitions})
    if _is_lenient(adapter.core_schema):
        schema[OPAQUE] = True
        if _converts(adapter.core_schema):
            schema[CONVERTS] = True
    return schema


@cache
def _schema_generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema  # slow to import

    class Generator(GenerateJsonSchema):
        def emit_warning(self, kind: Any, detail: str) -> None:
            """The user asked for no schema, so is not told of what this one leaves out."""

        def generate_inner(self, schema: Any) -> dict[str, Any]:
            found = super().generate_inner(schema)
            names = [path[0] for path in _alias_paths(schema) if len(path) == 1]
            return found | {ALIASES: names} if names else found

        def enum_schema(self, schema: Any) -> dict[str, Any]:
            return super().enum_schema(schema) | {NAMES: [each.name for each in schema["members"]]}

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            """Marked, as it would otherwise pass for any text."""
            found = super().decimal_schema(schema)
            for option in found.get("anyOf", ()):
                if option["type"] == "string":
                    option.pop("pattern", None)
                    option["format"] = "decimal"
            return found

    return Generator


def _alias_paths(field: dict[str, Any]) -> list[list[Any]]:
    """pydantic-core has an alias as a name, a path, or a list of paths."""
    alias = field.get("validation_alias") or []
    if isinstance(alias, str):
        return [[alias]]
    return [alias] if alias and not isinstance(alias[0], list) else alias


def resolve(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    if "$ref" not in schema:
        return schema
    target: dict[str, Any] = definitions[schema["$ref"].rpartition("/")[2]]
    return target | {key: value for key, value in schema.items() if key != "$ref"}


def _converts(core: Any) -> bool:
    if isinstance(core, dict):
        kind, function = core.get("type"), core.get("function")
        if isinstance(kind, str) and kind in _LENIENT_KINDS and isinstance(function, dict):
            home = str(getattr(function["function"], "__module__", ""))
            if not home.startswith("pydantic"):
                return True
        core = list(core.values())
    return isinstance(core, list | tuple) and any(map(_converts, core))


def _is_lenient(core: Any) -> bool:
    """Whether the class may accept what its schema does not."""
    if isinstance(core, type) and issubclass(core, Enum):
        return any("_missing_" in vars(base) for base in core.__mro__ if base is not Enum)
    if isinstance(core, dict):
        kind = core.get("type")
        if (isinstance(kind, str) and kind in _LENIENT_KINDS) or _LENIENT_OPTIONS & core.keys():
            return True
        if isinstance(kind, str) and any(len(path) > 1 for path in _alias_paths(core)):
            return True
        core = list(core.values())
    return isinstance(core, list | tuple) and any(map(_is_lenient, core))
