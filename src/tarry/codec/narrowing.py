"""Where a payload class refuses what an earlier one accepted, as far as their schemas tell."""

import operator
from collections.abc import Iterator
from typing import Any

from tarry.codec import fitting, shapes

Schema = dict[str, Any]
_NO_STRICTER = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems"), operator.le),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems"), operator.ge),
}


def first_problem(old: Schema, new: Schema) -> str | None:
    if new.get(shapes.CONVERTS) and not old.get(shapes.CONVERTS):
        return None  # it has gained a validator, which may well convert the old form
    return next(_Comparison(old, new).problems(old, new, "payload"), None)


class _Comparison:
    def __init__(self, old: Schema, new: Schema) -> None:
        self._old, self._new = old.get("$defs", {}), new.get("$defs", {})
        self._inside: list[tuple[Any, Any]] = []  # as a class may hold itself

    def problems(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        classes = old.get("$ref"), new.get("$ref")
        if all(classes) and classes in self._inside:
            return
        self._inside.append(classes)
        old, new = shapes.resolve(old, self._old), shapes.resolve(new, self._new)
        found = [*self._of_resolved(old, new, path)]
        self._inside.pop()
        yield from found

    def _of_resolved(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        if options := fitting.options_of(old):
            for option in options:
                yield from self.problems(option, new, path)
        elif "enum" in old or "const" in old:
            checker = fitting.Checker(self._new, fitting.Rigour.EXACT)
            for value in old.get("enum", [old.get("const")]):
                if any(checker.slips(value, new, ())):
                    yield f"{path} can no longer be {value!r}"
        elif options := fitting.options_of(new):
            found = [next(self.problems(old, each, path), "") for each in options]
            if all(found):
                yield found[0]
        elif (kind := _kind(new)) not in (None, *_wider_kinds(_kind(old))):
            yield f"{path} was {_kind(old) or 'anything'}, and is now {kind}"
        else:
            yield from _new_bounds(old, new, path)
            if kind == "object":
                yield from self._of_fields(old, new, path)
            elif kind == "array":
                yield from self._of_items(old, new, path)

    def _of_fields(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        old_fields, fields = old.get("properties", {}), new.get("properties", {})
        names = fitting.field_names(fields)
        always_given = {names.get(name) for name in old.get("required", ())}
        for name in new.get("required", ()):
            if name not in always_given:
                yield f"{path}.{name} is now required"
        old_others, others = (each.get("additionalProperties", True) for each in (old, new))
        if others is False and old_others is not False:
            yield f"{path} now refuses other fields"
        elif isinstance(others, dict) and old_others is not False:
            yield from self.problems({} if old_others is True else old_others, others, f"{path}[…]")
        for name, old_field in old_fields.items():
            if isinstance(field := fields.get(names.get(name), others), dict):
                yield from self.problems(old_field, field, f"{path}.{name}")
            elif not field:
                yield f"{path}.{name} is now refused"

    def _of_items(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        def item(schema: Schema, place: int) -> Schema:
            first: list[Schema] = schema.get("prefixItems", [])
            return first[place] if place < len(first) else schema.get("items", {})

        fixed = max(len(each.get("prefixItems", ())) for each in (old, new))
        for place in range(min(fixed + 1, old.get("maxItems", fixed + 1))):
            yield from self.problems(item(old, place), item(new, place), f"{path}[{place}]")


def _kind(schema: Schema) -> str | None:
    return schema.get("format") or schema.get("type")


def _wider_kinds(kind: str | None) -> tuple[str | None, ...]:
    if kind in ("string", "password", "email", "uri"):  # text, whether it is a secret or not
        return kind, "string", "password"
    return (kind, "number") if kind == "integer" else (kind,)


def _new_bounds(old: Schema, new: Schema, path: str) -> Iterator[str]:
    for bound in filter(new.__contains__, fitting.BOUNDS):
        if bound not in old or not _NO_STRICTER.get(bound, operator.eq)(new[bound], old[bound]):
            yield f"{path} now has the {bound} {new[bound]!r}"
