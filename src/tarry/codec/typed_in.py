"""JSON that a person has typed, read as the class behind a stored schema would have it meant."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from tarry.codec import fitting, shapes
from tarry.codec.fitting import Path
from tarry.codec.json_input import Written
from tarry.errors import TypeValidationError

Schema = dict[str, Any]


class MistypedError(TypeValidationError):
    """It has each problem, by the path of its field."""

    def __init__(self, message: str, problems: Iterable[tuple[Path, str]]) -> None:
        super().__init__(message)
        self.problems = [*problems]


def checked(value: Any, schema: Schema | None, root: str = "payload", *, fully: bool = True) -> Any:
    """It is held to more than a program's value: a class would drop a misspelt field in silence,
    and a run would skip a value that breaks a bound.

    What has two readings is refused, even if only the class can judge the rest.
    """
    schema = schema or {}
    checker = fitting.Checker(schema.get("$defs", {}), fitting.Rigour.TYPED_IN)
    slips = [*checker.slips(value := _meant(value, [schema], schema), schema, (root,))]
    if schema.get(shapes.OPAQUE) or not fully:
        slips = [each for each in slips if each.kind == "ambiguous"]
    if slips:
        who = "The hook takes" if root == "payload" else "The JSON is for"
        listed = "; ".join(map(str, slips[:5])) + ("; and more" if slips[5:] else "")
        problems = [(each.path[1:], each.problem) for each in slips]
        raise MistypedError(f"{who} {schema.get('title')}, but {listed}.", problems)
    return value


def _meant(value: Any, schemas: list[Any], whole: Schema) -> Any:
    """A secret is marked as one, and a decimal keeps its digits."""
    options = [each for each in schemas if isinstance(each, dict)]
    for place, option in enumerate(options):
        options[place] = option = shapes.resolve(option, whole.get("$defs", {}))
        options += [*option.get("anyOf", ()), *option.get("oneOf", ())]
    formats = [each.get("format") for each in options]
    if isinstance(value, Written):
        numbers = sum(each.get("type") == "number" for each in options)  # a decimal has one too
        is_decimal = 0 < formats.count("decimal") >= numbers
        return Decimal(value.text) if is_decimal else float(value)
    if isinstance(value, str) and "password" in formats:
        from pydantic import SecretStr  # slow to import

        return SecretStr(value)
    if isinstance(value, list):
        return [_meant(item, _of_item(options, at), whole) for at, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: _meant(item, _of_field(options, key), whole) for key, item in value.items()}
    return value


def _of_item(options: list[Schema], place: int) -> list[Any]:
    firsts = [(each.get("prefixItems", []), each.get("items")) for each in options]
    return [first[place] if place < len(first) else others for first, others in firsts]


def _of_field(options: list[Schema], key: str) -> list[Any]:
    fields = [(each.get("properties", {}), each.get("additionalProperties")) for each in options]
    return [each.get(fitting.field_names(each).get(key), others) for each, others in fields]
